"""The grids that inference engines compute on, and GPTQ on one of them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from loftshard.format.codebook import Codebook
from loftshard.format.layout import MatrixSpec
from loftshard.quantize.solver.gptq import ScaleSearch, gptq_codes
from loftshard.quantize.solver.hessian import Hessian

# The scales to try, as multiples of the one that puts a block's largest weight on an end of the grid.
# A signed scale can choose either end, and the longer one is usually better.
_ON_LONG_END = {4: (0.88, 0.94, 1.0, 1.06, 1.12), 8: (1.0, 1.01, 1.02, 1.03, 1.05)}
_ON_SHORT_END = {4: (0.85, 0.93, 1.0), 8: (1.0, 1.02, 1.04)}
_POSITIVE = (0.76, 0.81, 0.86, 0.9, 0.94, 0.98, 1.03, 1.08)


@dataclass(frozen=True)
class GridMatrix:
    """A matrix or a stack of experts, as [outputs, inputs]. A weight is `levels[code]` times its block's scale."""

    codes: Tensor  # uint8 [..., rows, columns], not bit-packed
    scales: Tensor  # [..., rows, columns / block size], in the grid's `scale_dtype`


@dataclass(frozen=True)
class Grid:
    name: str
    levels: tuple[int, ...]  # ascending, and reaching further below zero than above
    block_size: int
    scale_dtype: torch.dtype
    signed_scales: bool = True

    @property
    def bits(self) -> int:
        return len(self.levels).bit_length() - 1

    def holds(self, spec: MatrixSpec) -> bool:
        return spec.columns % self.block_size == 0

    def size_bytes(self, spec: MatrixSpec) -> int:
        blocks = spec.weight_count // self.block_size
        return spec.weight_count * self.bits // 8 + blocks * self.scale_dtype.itemsize

    def spec_of(self, spec: MatrixSpec) -> MatrixSpec:
        """The matrix as the solver sees it on this grid: with no adapter, and a codebook within ±1."""
        codebook = Codebook(self.name, tuple(level / -self.levels[0] for level in self.levels))
        return replace(spec, bits=self.bits, codebook=codebook, block_size=self.block_size, lora_rank=0)

    def quantize(self, weight: Tensor, spec: MatrixSpec, hessian: Hessian) -> GridMatrix:
        """GPTQ of float32 [batch, rows, columns]. Each scale is rounded before its error is fed back."""
        assert self.holds(spec), spec.name
        search = ScaleSearch(self._trials, lambda scales: self._stored(scales).float() * -self.levels[0])
        codes, scales = gptq_codes(weight, self.spec_of(spec), hessian, search)
        return GridMatrix(codes, self._stored(scales))

    def dequantize(self, matrix: GridMatrix) -> Tensor:
        """In float32, where every product is exact."""
        levels = torch.tensor(self.levels, dtype=torch.float32, device=matrix.codes.device)
        values = levels.index_select(0, matrix.codes.flatten().int()).view(*matrix.scales.shape, -1)
        return values.mul_(matrix.scales.unsqueeze(-1)).flatten(-2)

    def _trials(self, low: Tensor, high: Tensor) -> Tensor:
        short_end = self.levels[-1] / -self.levels[0]
        if not self.signed_scales:
            return torch.maximum(high / short_end, -low) * low.new_tensor(_POSITIVE)
        multiples = [-m for m in _ON_LONG_END[self.bits]] + [m / short_end for m in _ON_SHORT_END[self.bits]]
        return torch.where(high > -low, high, low) * low.new_tensor(multiples)

    def _stored(self, scales: Tensor) -> Tensor:
        """From the solver's scales to those of the integer levels."""
        return ((scales if self.signed_scales else scales.clamp(min=0)) / -self.levels[0]).to(
            self.scale_dtype
        )


_INT4 = tuple(range(-8, 8))

IQ4_NL = Grid(
    "IQ4_NL", (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113), 32, torch.float16
)
Q4_0 = Grid("Q4_0", _INT4, 32, torch.float16)
Q8_0 = Grid("Q8_0", tuple(range(-128, 128)), 32, torch.float16)
# 64 is the smallest group that both Marlin and Machete take. Some of vLLM's kernels misread a negative scale.
W4A16 = Grid("W4A16", _INT4, 64, torch.bfloat16, signed_scales=False)
