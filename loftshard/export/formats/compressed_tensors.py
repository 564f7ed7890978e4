"""`--format compressed-tensors`: W + ΔW as W4A16, in the `pack-quantized` layout that vLLM and SGLang load.

A linear layer's `weight` becomes `weight_packed`, with eight codes in each int32 from the low bits up,
`weight_scale` and `weight_shape`. MoE experts are stored one by one, as linear layers.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from loftshard.base.errors import UserError
from loftshard.export.formats.base import ExportFormat, refuse_replaced_modules, unquantized_warnings
from loftshard.export.hf_weights import model_pieces
from loftshard.export.low_bit import LowBitModel
from loftshard.export.model_files import write_model_files
from loftshard.export.settings import ExportSettings
from loftshard.export.source import hub_id
from loftshard.export.stream import Advance, Piece, total_bytes, write_model
from loftshard.export.weights import TrainedModel
from loftshard.format.codes import pack_codes
from loftshard.format.layout import MatrixSpec
from loftshard.format.safetensors_io import TensorEntry, dtype_name
from loftshard.hf.towers import tower_paths
from loftshard.hf.weights import SavedGroup, as_saved, saved_groups
from loftshard.quantize.grid import W4A16

_CODES_PER_WORD = 8

_USAGE = f"""\
This is a full model with 4-bit weights and 16-bit activations (W4A16), in compressed-tensors' `pack-quantized`
format, with symmetric groups of {W4A16.block_size}. With `DIR` as the path of this folder,
`pip install compressed-tensors` and load it:

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("DIR")
tokenizer = AutoTokenizer.from_pretrained("DIR")
```

{{serving}}
"""
_RESTACKED = (
    "Do not give this model to vLLM or SGLang, since its unquantized experts are not stored as they expect: "
    "export --format merged for those."
)


class CompressedTensorsFormat(ExportFormat):
    library_name = "transformers"
    low_bit: LowBitModel
    warnings: list[str]

    def __init__(self, model: TrainedModel, settings: ExportSettings) -> None:
        super().__init__(model, settings)
        refuse_replaced_modules(model, settings, "compressed-tensors")
        self._experts = _experts_saved_apart(model)
        reasons = {matrix.name: self._why_unquantized(matrix) for matrix in model.manifest.matrices}
        self._packed = [name for name, reason in reasons.items() if not reason]
        if not self._packed:
            name, reason = next(iter(reasons.items()))
            raise UserError(
                f"--format compressed-tensors can quantize none of this model's matrices, such as {name}, because "
                f"{reason}. Use --format merged."
            )
        self.warnings = unquantized_warnings({model.matrices[name].label: r for name, r in reasons.items()})
        packers: dict[str, Callable[[str], Piece]] = {
            name: partial(self._piece, model.matrices[name]) for name in self._packed
        }
        if restacked := [name for name in self._experts if name not in packers]:
            packers |= dict.fromkeys(restacked, self._whole_stack)
            self.warnings.append(_RESTACKED)
        self._weights = model_pieces(model, merged=model.matrices, packers=packers)
        self.size_bytes = total_bytes(self._weights)
        self.base_model = hub_id(model.manifest)
        self.low_bit = LowBitModel(model, settings, dict.fromkeys(self._packed, W4A16))

    def write(self, folder: Path, advance: Advance) -> None:
        self.files = write_model_files(self.model, self.settings, folder, self._quantization_config())
        write_model(folder, self._weights, self.settings.max_shard_size, advance)

    def usage(self) -> str:
        return _USAGE.format(
            serving="" if _RESTACKED in self.warnings else "Or serve it with `vllm serve DIR`."
        )

    def _why_unquantized(self, matrix: MatrixSpec) -> str | None:
        path = matrix.name.rpartition(".")[0]
        if matrix.experts is None and not isinstance(self.model.skeleton.get_submodule(path), nn.Linear):
            return "compressed-tensors quantizes only `nn.Linear` layers"
        # A server runs all the stacks of an MoE layer in one kernel.
        together = [m for m in self.model.matrices.values() if m.name.rpartition(".")[0] == path]
        if not all(map(W4A16.holds, together)):
            return f"their in_features is not a whole number of groups of {W4A16.block_size}"
        if matrix.experts and not all(m.name in self._experts for m in together):
            return "this model's checkpoints do not store experts as linear layers"
        return None

    def _piece(self, matrix: MatrixSpec, key: str) -> Piece:
        group = self._experts.get(matrix.name) or SavedGroup((matrix.name,), {key: matrix.shape})
        entries = []
        for saved, (rows, columns) in group.keys.items():
            entries += [
                TensorEntry(f"{saved}_packed", "I32", (rows, columns // _CODES_PER_WORD)),
                TensorEntry(
                    f"{saved}_scale", dtype_name(self.model.dtype), (rows, columns // W4A16.block_size)
                ),
                TensorEntry(f"{saved}_shape", "I64", (2,)),
            ]
        return Piece(tuple(entries), partial(self._values, group))

    def _whole_stack(self, name: str) -> Piece:
        """Experts that stay unquantized. One by one, transformers would expect them to be packed."""
        entry = TensorEntry(name, dtype_name(self.model.dtype), self.model.matrices[name].shape)
        return Piece((entry,), partial(map, partial(self.model.read, merged=True), [name]))

    def _values(self, group: SavedGroup) -> Iterator[Tensor]:
        (name,) = group.names
        matrix = self.low_bit.read(name)
        parts = (as_saved(self.model.skeleton, group, {name: part}) for part in (matrix.codes, matrix.scales))
        for codes, scales in zip(*parts, strict=True):
            yield pack_codes(codes, W4A16.bits).view(torch.int32)
            yield scales.reshape(len(codes), -1).to(self.model.dtype)  # transformers 5.17 squeezes one group
            yield torch.tensor(codes.shape)

    def _quantization_config(self) -> dict[str, Any]:
        weights = {
            "num_bits": W4A16.bits,
            "type": "int",
            "symmetric": True,
            "strategy": "group",
            "group_size": W4A16.block_size,
            "dynamic": False,
        }
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": self._ignored(),
        }

    def _ignored(self) -> list[str]:
        """All that a loader may take for a linear layer, such as a router: by our name, and by the checkpoint's."""
        modules = self.model.skeleton.named_modules()
        keys = {f"{name}.weight" for name, module in modules if isinstance(module, nn.Linear)} - {
            *self._packed
        }
        entries = (entry for piece in self._weights for entry in piece.entries)
        keys |= {entry.name for entry in entries if len(entry.shape) == 2 and entry.name.endswith(".weight")}
        return [*sorted(key.removesuffix(".weight") for key in keys), *dict.fromkeys(self._ignored_parts())]

    def _ignored_parts(self) -> Iterator[str]:
        """Servers give a model's parts other prefixes than transformers does, so these patterns take any."""
        for layer in self.model.manifest.layers:
            if any(matrix.experts and matrix.name not in self._packed for matrix in layer.matrices):
                # A server quantizes experts as it does `Linear`, unless `experts.0.gate_proj` and so on are ignored.
                yield rf"re:(.*\.)?{re.escape('.'.join(layer.name.split('.')[-2:]))}\.(.*\.)?experts($|\.)"
        taken = {part for name in self._packed for part in name.split(".")}
        for path in tower_paths(self.model.skeleton):
            leaf = path.rpartition(".")[2]
            own = path if leaf in taken or leaf.isdecimal() else leaf
            yield rf"re:(.*\.)?{re.escape(own.removeprefix('model.'))}($|\.)"


def _experts_saved_apart(model: TrainedModel) -> dict[str, SavedGroup]:
    """The stacks that a checkpoint holds as linear layers' weights: whole rows, which their scales can follow."""
    groups = (group for shapes in model.parts() for group in saved_groups(model.skeleton, shapes))
    return {
        matrix.name: group
        for group in groups
        if (matrix := model.matrices.get(group.names[0])) and matrix.experts and len(group.names) == 1
        if not matrix.transposed
        if all(
            key.endswith(".weight") and shape[1:] == (matrix.columns,) for key, shape in group.keys.items()
        )
    }
