"""The trained model, read one tensor at a time under the names and shapes that transformers gives it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from prep.errors import UserError
from prep.format.layout import MatrixSpec
from prep.format.manifest import MODEL
from prep.format.matrix import PackedMatrix, as_in_model, dequantize, view_lora, view_matrix
from prep.format.reader import ModelFolder
from prep.hf.meta_model import build_meta_model, load_config
from prep.hf.weights import Shapes, all_finite
from train.run.adapter import TrainedWeights

# Dequantizing takes about 10 bytes of temporaries for each weight, so it works on a band of rows at a time.
_BAND_WEIGHTS = 2**22


class TrainedModel:
    """Keeps at most one layer's flat parameters in memory: those of the layer that was last read."""

    def __init__(self, shards: ModelFolder, run: Path | None, dtype: str, trust_remote_code: bool) -> None:
        for file in shards.manifest.files_with(MODEL):
            shards.check_file(file)
        self.shards, self.manifest = shards, shards.manifest
        self.weights = TrainedWeights(shards, run)
        self.dtype: torch.dtype = getattr(torch, dtype)
        config = load_config(shards.path, trust_remote_code)
        self.skeleton = build_meta_model(config, trust_remote_code=trust_remote_code)
        self.matrices = {matrix.name: matrix for matrix in self.manifest.matrices}
        self._layer_of = {m.name: layer for layer in self.manifest.layers for m in layer.matrices}
        self._cached: dict[str, Tensor] = {}
        state = self.skeleton.state_dict()
        own = {name: buffer for name, buffer in self.skeleton.named_buffers() if name in state}
        self._buffers = own | shards.buffers()
        self._shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
        self._check_names()

    def parts(self) -> list[Shapes]:
        """What to save: the tensors outside the layers, then each layer's. A tied one appears once."""
        aliases = {alias for parameter in self.manifest.parameters for alias in parameter.aliases}
        prefixes = tuple(f"{layer.name}." for layer in self.manifest.layers)
        shapes = {name: shape for name, shape in self._shapes.items() if name not in aliases}
        outer = {name: shape for name, shape in shapes.items() if not name.startswith(prefixes)}
        return [outer, *({n: s for n, s in shapes.items() if n.startswith(prefix)} for prefix in prefixes)]

    def dtype_of(self, name: str) -> torch.dtype:
        return self._buffers[name].dtype if name in self._buffers else self.dtype

    def read(self, name: str, merged: bool) -> Tensor:
        """A parameter or buffer. A matrix is Q + sBA if `merged`, else Q: float32 values, rounded once."""
        if name in self._buffers:
            return self._buffers[name]
        if name not in self.matrices:
            return self._check_finite(self.weights.read(name).to(self.dtype), name)
        spec = self.matrices[name]
        weight = torch.empty(spec.stacked_rows, spec.columns, dtype=self.dtype)
        for rows, band in self._bands(spec, merged):
            weight[rows] = band
        return as_in_model(self._check_finite(weight, name).view(spec.shape), spec)

    def packed(self, spec: MatrixSpec) -> PackedMatrix:
        return view_matrix(self._flat(self._layer_of[spec.name].packed_name), spec)

    def lora(self, spec: MatrixSpec) -> tuple[Tensor, Tensor]:
        """A and B, in float32."""
        a, b = view_lora(self._flat(self._layer_of[spec.name].lora_name), spec)
        return self._check_finite(a.float(), spec.name), self._check_finite(b.float(), spec.name)

    def _bands(self, spec: MatrixSpec, merged: bool) -> Iterator[tuple[slice, Tensor]]:
        """Float32 bands of the stacked rows. None crosses from one expert to the next."""
        pieces = vars(self.packed(spec)).values()
        factors = self.lora(spec) if merged and spec.lora_rank else None
        height = max(1, _BAND_WEIGHTS // spec.padded_columns)
        for expert in range(spec.experts or 1):
            first, end = expert * spec.rows, (expert + 1) * spec.rows
            for start in range(first, end, height):
                rows = slice(start, min(start + height, end))
                stored = PackedMatrix(*(None if piece is None else piece[rows] for piece in pieces))  # type: ignore[arg-type]
                band = dequantize(stored, replace(spec, rows=rows.stop - start, experts=None))
                if factors:
                    a = factors[0].view(-1, spec.lora_rank, spec.columns)[expert]
                    b = factors[1].view(-1, spec.lora_rank)[rows]
                    band = torch.addmm(band, b, a, alpha=spec.lora_scale)
                yield rows, band

    def _flat(self, name: str) -> Tensor:
        if name not in self._cached:
            layer = name.rpartition(".")[0]
            self._cached = {
                key: flat for key, flat in self._cached.items() if key.rpartition(".")[0] == layer
            }
            self._cached[name] = self.weights.read(name)
        return self._cached[name]

    def _check_finite(self, tensor: Tensor, name: str) -> Tensor:
        if not all_finite(tensor):
            raise UserError(
                f"{self.weights.run or self.shards.path} has NaN or infinite values in {name}, so the model "
                "would be useless. If training diverged, train again with a lower --lr."
            )
        return tensor

    def _check_names(self) -> None:
        ordinary = {name for p in self.manifest.ordinary_parameters for name in (p.name, *p.aliases)}
        if differing := sorted({*ordinary, *self.matrices, *self._buffers} ^ self._shapes.keys()):
            raise UserError(
                f"{self.shards.path} and the installed transformers disagree about {differing[0]}. "
                "Install the version of transformers that `prep loftq` ran with."
            )
