"""The arithmetic of y = x (Q + sBA)ᵀ and of its gradients, outside autograd, on any device."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from loftshard.format.layout import MatrixSpec
from loftshard.format.matrix import view_matrix
from loftshard.kernels import hopper
from loftshard.kernels.dispatch import (
    EightBit,
    cached_choice,
    require_eight_bit,
    tensor_cores_take,
    triton_reads,
    triton_runs_on,
)
from loftshard.kernels.linear.operands import LARGEST_TILED_RANK, Expansion, Held, LoraFactors, gathered
from loftshard.kernels.linear.torch_path import LoraGemms, dequantize_portable

if TYPE_CHECKING:
    from loftshard.kernels.linear.hopper_path import HopperGemms
    from loftshard.kernels.linear.triton_path import TritonGemms

_MOST_PARTS = 3
_PART_ALIGNMENT_ROWS = 128  # no tile of a kernel straddles two parts
_SEGMENTS = {
    "codes_offset": "codes_bytes",
    "block_scales_offset": "block_scales_bytes",
    "row_scales_offset": "row_scales_bytes",
    "lora_a_offset": "lora_a_elements",
    "lora_b_offset": "lora_b_elements",
}
_SHARED = ("columns", "bits", "codebook", "block_size", "scale_format", "lora_rank", "lora_scale", "experts")


def joinable(specs: Sequence[MatrixSpec]) -> bool:
    """Whether these matrices, in this order, lie in their layer exactly as one taller matrix would."""

    def adjoins(above: MatrixSpec, below: MatrixSpec) -> bool:
        return (
            above.rows % _PART_ALIGNMENT_ROWS == 0
            and all(getattr(above, name) == getattr(below, name) for name in _SHARED)
            and all(
                getattr(above, start) + getattr(above, size) == getattr(below, start)
                for start, size in _SEGMENTS.items()
            )
        )

    return len(specs) <= _MOST_PARTS and all(adjoins(*pair) for pair in pairwise(specs))


def lora_gemms_for(
    spec: MatrixSpec, part_rows: Sequence[int], device: torch.device, dtype: torch.dtype, dropout: float = 0.0
) -> LoraGemms:
    tiled = 0 < spec.lora_rank <= LARGEST_TILED_RANK and tensor_cores_take(dtype, device)
    if not (tiled and triton_reads(spec, device)):
        return LoraGemms(spec, part_rows, dropout)
    from loftshard.kernels.launch import compiling_together
    from loftshard.kernels.linear.lora import TritonLoraGemms

    gemms = TritonLoraGemms(spec, part_rows, device, dropout)
    with compiling_together():
        gemms.compile(dtype)
    return gemms


class Projection:
    """One matrix, or `joinable` ones that read the same input. Activations are contiguous [tokens, width].

    `xa` is s x Aᵀ and `dyb` is s dy B. A method that had to compute one returns it, so none is made twice.
    """

    def __init__(
        self,
        specs: Sequence[MatrixSpec],
        device: torch.device,
        dtype: torch.dtype,
        eight_bit: EightBit | None,
    ) -> None:
        assert joinable(specs) and specs[0].experts is None
        if eight_bit and not triton_runs_on(device):
            require_eight_bit(eight_bit, device)
        self.part_rows = [spec.rows for spec in specs]
        self.spec = replace(specs[0], rows=sum(self.part_rows))
        self._gemms: HopperGemms | TritonGemms | None = None
        if not eight_bit and hopper.serves(self.spec, device, dtype):
            from loftshard.kernels.linear import hopper_path

            self._gemms = hopper_path.HopperGemms(self.spec, self.part_rows, device)
        elif triton_reads(self.spec, device):
            from loftshard.kernels.linear import triton_path

            self._gemms = triton_path.TritonGemms(self.spec, self.part_rows, device, dtype, eight_bit)
        self._lora = lora_gemms_for(self.spec, self.part_rows, device, dtype)

    def view_factors(self, lora: Tensor) -> LoraFactors:
        """Views into a layer's flat `lora`, or into its gradient."""
        spec, start = self.spec, lora.storage_offset()
        a_shape = (len(self.part_rows) * spec.lora_rank, spec.columns)
        return (
            lora.as_strided(a_shape, (spec.columns, 1), start + spec.lora_a_offset),
            lora.as_strided((spec.rows, spec.lora_rank), (spec.lora_rank, 1), start + spec.lora_b_offset),
        )

    def forward(
        self, x: Tensor, packed: Tensor, factors: LoraFactors | None, held: Held | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """y and `xa`."""
        if factors is None or self._folds(x):
            return self._multiply(x, packed, False, held, factors), None
        xa = self._lora.xa(x, factors[0])
        if self._expands(x):
            return self._multiply(x, packed, False, held, expansion=(xa, factors[1])), xa
        y = self._multiply(x, packed, False, held)
        self._lora.add_to_output(y, xa, factors[1])
        return y, xa

    def input_gradient(
        self, dy: Tensor, packed: Tensor, factors: LoraFactors | None, held: Held | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """dx and `dyb`."""
        if factors is None or self._folds(dy):
            return self._multiply(dy, packed, True, held, factors), None
        dyb = self._lora.dyb(dy, factors[1])
        if self._expands(dy):
            return self._multiply(dy, packed, True, held, expansion=(dyb, factors[0])), dyb
        dx = self._multiply(dy, packed, True, held)
        self._lora.add_to_input_gradient(dx, dyb, factors[0])
        return dx, dyb

    def factor_gradients(
        self,
        x: Tensor,
        dy: Tensor,
        factors: LoraFactors,
        xa: Tensor | None,
        dyb: Tensor | None,
        out: LoraFactors,
    ) -> None:
        """Write dA and dB to `out`."""
        xa = self._lora.xa(x, factors[0]) if xa is None else xa
        dyb = self._lora.dyb(dy, factors[1]) if dyb is None else dyb
        self._lora.write_gradients(x, dy, xa, dyb, *out)

    def _folds(self, x: Tensor) -> bool:
        return self._gemms is not None and self._gemms.folds(x.shape[0])

    def _expands(self, x: Tensor) -> bool:
        return self._gemms is not None and self._gemms.expands(x.shape[0])

    def _multiply(
        self,
        x: Tensor,
        packed: Tensor,
        backward: bool,
        held: Held | None,
        factors: LoraFactors | None = None,
        expansion: Expansion | None = None,
    ) -> Tensor:
        packed = gathered(packed, self.spec)
        if self._gemms is not None:
            return self._gemms.multiply(x, packed, backward, factors, expansion, held)
        weight = dequantize_portable(view_matrix(packed, self.spec), self.spec, x.dtype)
        return torch.mm(x, weight) if backward else torch.nn.functional.linear(x, weight)


def projection_for(
    specs: Sequence[MatrixSpec], device: torch.device, dtype: torch.dtype, eight_bit: EightBit | None
) -> Projection:
    """Layers that are laid out alike share one."""
    return _shared_projection(tuple(replace(spec, name="") for spec in specs), device, dtype, eight_bit)


_shared_projection = cached_choice(Projection)
