"""The trained model, read one tensor at a time under the names and shapes that transformers gives it.

Training starts from Q + sB₀A₀, which stands for the source's W, and ends at Q + sBA. What it added is
ΔW = s(BA − B₀A₀), so the result can be had on either base: as Q + sBA, or as W + ΔW.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from loftshard.base.errors import UserError
from loftshard.format.layout import MatrixSpec
from loftshard.format.manifest import MODEL
from loftshard.format.matrix import PackedMatrix, as_in_model, dequantize, view_lora, view_matrix
from loftshard.format.reader import ModelFolder
from loftshard.hf.meta_model import build_meta_model, load_config
from loftshard.hf.weights import Checkpoint, Shapes, all_finite
from loftshard.run.adapter import TrainedWeights
from loftshard.run.folder import Run
from loftshard.run.settings import StepChoice

# Dequantizing takes about 10 bytes of temporaries for each weight, so it works on a band of rows at a time.
_BAND_WEIGHTS = 2**22


def dequantized_rows(matrix: PackedMatrix, spec: MatrixSpec, rows: slice) -> Tensor:
    """Some of Q's stacked rows, in float32."""
    stored = PackedMatrix(*(None if piece is None else piece[rows] for piece in vars(matrix).values()))  # type: ignore[arg-type]
    return dequantize(stored, replace(spec, rows=rows.stop - rows.start, experts=None))


class TrainedModel:
    """Keeps at most one layer's flat parameters in memory: those of the layer that was last read."""

    def __init__(
        self,
        shards: ModelFolder,
        run: Run | None,
        dtype: str,
        trust_remote_code: bool,
        step: StepChoice = None,
    ) -> None:
        for file in shards.manifest.files_with(MODEL):
            shards.check_file(file)
        self.shards, self.manifest = shards, shards.manifest
        self.run, self.record = run, run.record if run else None
        self.weights = TrainedWeights(shards, run, step)
        self.dtype: torch.dtype = getattr(torch, dtype)
        config = load_config(shards.path, trust_remote_code)
        self.skeleton = build_meta_model(config, trust_remote_code=trust_remote_code)
        self.matrices = {matrix.name: matrix for matrix in self.manifest.matrices}
        self._layer_of = {m.name: layer for layer in self.manifest.layers for m in layer.matrices}
        self.original: Checkpoint | None = None  # the source's weights, once they are the base
        self._cached: dict[tuple[str, bool], Tensor] = {}
        state = self.skeleton.state_dict()
        own = {name: buffer for name, buffer in self.skeleton.named_buffers() if name in state}
        self._buffers = own | shards.buffers()
        if self.dtype is torch.float32:
            # These are parameters to transformers, which may load them as stored.
            self._buffers |= {name: self._buffers[name].float() for name in self.skeleton.required_buffers}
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

    def read(self, name: str, merged: bool, dtype: torch.dtype | None = None) -> Tensor:
        """A parameter or buffer. A matrix is its base, with the run's result if `merged`: rounded only once."""
        dtype = dtype or self.dtype
        if name in self._buffers:
            return self._buffers[name]
        if name not in self.matrices:
            original = self._original(name, self.manifest.parameter_by_name[name].name)
            return self._check_finite(
                (self.weights.read(name) if original is None else original).to(dtype), name
            )
        spec = self.matrices[name]
        weight = torch.empty(spec.stacked_rows, spec.columns, dtype=dtype)
        for rows, band in self._bands(spec, merged):
            weight[rows] = band
        return as_in_model(self._check_finite(weight, name).view(spec.shape), spec)

    def packed(self, spec: MatrixSpec) -> PackedMatrix:
        return view_matrix(self._flat(self._layer_of[spec.name].packed_name, initial=False), spec)

    def lora(self, spec: MatrixSpec, initial: bool = False) -> tuple[Tensor, Tensor]:
        """A and B, or if `initial` A₀ and B₀, in float32."""
        a, b = view_lora(self._flat(self._layer_of[spec.name].lora_name, initial), spec)
        return self._check_finite(a.float(), spec.name), self._check_finite(b.float(), spec.name)

    def update(self, spec: MatrixSpec) -> tuple[Tensor, Tensor]:
        """An A and a B of twice the LoRA rank, for which sBA is ΔW.

        BA and B₀A₀ nearly cancel, so the factors are subtracted first: BA − B₀A₀ = (B − B₀)A + B₀(A − A₀).
        """
        (a, b), (a0, b0) = self.lora(spec), self.lora(spec, initial=True)
        return torch.cat([a, a - a0], dim=-2), torch.cat([b - b0, b0], dim=-1)

    def _original(self, name: str, stored_in: str) -> Tensor | None:
        """The source's tensor with any trained rows, if that is the base and the run did not train all of it."""
        if self.original is None or stored_in in self.weights.trained:
            return None
        tensor = self.original.read(name)
        if rows := self.weights.rows.get(stored_in):
            tensor = tensor.to(torch.float32, copy=True)
            tensor[rows] = self.weights.read(name)[rows]
        return tensor

    def _bands(self, spec: MatrixSpec, merged: bool) -> Iterator[tuple[slice, Tensor]]:
        """Float32 bands of the stacked rows. None crosses from one expert to the next."""
        original = self._original(spec.name, self._layer_of[spec.name].packed_name)
        factors = None
        if merged and spec.lora_rank:
            factors = self.lora(spec) if original is None else self.update(spec)
        height = max(1, _BAND_WEIGHTS // spec.padded_columns)
        for expert in range(spec.experts or 1):
            for start in range(0, spec.rows, height):
                own = slice(start, min(start + height, spec.rows))
                rows = slice(expert * spec.rows + own.start, expert * spec.rows + own.stop)
                if original is None:
                    band = dequantized_rows(self.packed(spec), spec, rows)
                else:
                    band = as_in_model(original[expert] if spec.experts else original, spec)[own].float()
                if factors:
                    a, b = (factor[expert] if spec.experts else factor for factor in factors)
                    band = torch.addmm(band, b[own], a, alpha=spec.lora_scale)
                yield rows, band

    def _flat(self, name: str, initial: bool) -> Tensor:
        key = name, initial or name not in self.weights.trained
        if key not in self._cached:
            layer = name.rpartition(".")[0]
            self._cached = {k: flat for k, flat in self._cached.items() if k[0].rpartition(".")[0] == layer}
            self._cached[key] = self.shards.read(name) if initial else self.weights.read(name)
        return self._cached[key]

    def _check_finite(self, tensor: Tensor, name: str) -> Tensor:
        if not all_finite(tensor):
            raise UserError(
                f"{self.run or self.shards.path} has NaN or infinite values in {name}, so the model "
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
