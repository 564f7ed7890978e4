"""Both directions of one matrix in INT8. H is a block-diagonal Hadamard matrix, and ⌊ ⌉ rounds each row:

    forward    x Qᵀ ≈ ⌊x H⌉ ⌊Q H⌉ᵀ
    backward   dy Q ≈ ⌊(dy · r) H⌉ ⌊(Q / r)ᵀ H⌉ᵀ

r is the size of each row of Q. Backward's rotation and scales mix the rows, and without r the small ones, such
as v's beside q's and k's, would be lost in the rounding of the large.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from loftshard.format.layout import MatrixSpec
from loftshard.kernels import hopper
from loftshard.kernels.linear.dequantize import Dequantize
from loftshard.kernels.linear.int8.gemm import Int8Gemm
from loftshard.kernels.linear.int8.quantize import (
    HADAMARD_WIDTH,
    LARGEST_CODE,
    SMALLEST_SCALE,
    QuantizeActivations,
    UnpackWeights,
    hadamard,
)
from loftshard.kernels.linear.operands import Expansion

_BAND_ROWS = 16 * HADAMARD_WIDTH  # measured at a time, in float32
_SMALLEST_ROW = 2.0**-12  # of the largest. Rows of zeros get this size.


def fits_int8(spec: MatrixSpec) -> bool:
    return spec.rows % HADAMARD_WIDTH == 0 and spec.columns % HADAMARD_WIDTH == 0


@dataclass(frozen=True)
class Scales:
    outputs: tuple[Tensor, Tensor]  # float32: forward's [rows], and backward's [columns]
    row_sizes: Tensor  # r, in powers of two, so that multiplying by it rounds nothing


def measure_scales(weight: Tensor) -> Scales:
    """The scales at which the largest entry of each rotated row gets the largest code."""
    h = hadamard(weight.device, torch.float32)

    def largest(band: Tensor) -> Tensor:
        return (band.float().unflatten(1, (-1, HADAMARD_WIDTH)) @ h).abs().amax((1, 2)).float()

    bands = weight.split(_BAND_ROWS)
    of_rows = torch.cat([largest(band) for band in bands]) / LARGEST_CODE + SMALLEST_SCALE
    sizes = (of_rows / of_rows.max()).clamp_min(_SMALLEST_ROW).log2().round().exp2().to(weight.dtype)
    levelled = (band / r[:, None] for band, r in zip(bands, sizes.split(_BAND_ROWS), strict=True))
    of_columns = torch.stack([largest(band.T) for band in levelled]).amax(0) / LARGEST_CODE + SMALLEST_SCALE
    return Scales((of_rows, of_columns), sizes)


class Int8Matrix:
    """One matrix, or the joined ones whose heights are `part_rows`."""

    def __init__(
        self, spec: MatrixSpec, part_rows: Sequence[int], device: torch.device, dtype: torch.dtype
    ) -> None:
        self._dtype, self._dequantize = dtype, Dequantize(spec, device)
        on_hopper = hopper.multiplies_integers(spec, device, dtype)

        def unpack(backward: bool) -> Any:
            if on_hopper and hopper.serves(spec, device, dtype):
                from loftshard.kernels.hopper.round import RoundWeights

                return RoundWeights(spec, device, backward)
            return UnpackWeights(spec, device, dtype, backward)

        def gemm(backward: bool) -> Any:
            if on_hopper:
                from loftshard.kernels.hopper.gemm import IntegerGemm

                return IntegerGemm(spec, part_rows, device, backward)
            return Int8Gemm(spec, part_rows, dtype, backward)

        self.directions = [
            (
                unpack(backward),
                QuantizeActivations(spec.rows if backward else spec.columns, device, dtype, backward),
                gemm(backward),
            )
            for backward in (False, True)
        ]
        self._scales = WeakIdKeyDictionary()

    def compile(self) -> list[object]:
        return [kernel.compile() for kernels in self.directions for kernel in kernels]

    def scales(self, packed: Tensor) -> Scales:
        """Measured once for each layer, which is known by its `packed` Parameter: Q never changes."""
        if packed not in self._scales:
            self._scales[packed] = measure_scales(self._dequantize(packed, self._dtype))
        return self._scales[packed]

    def __call__(self, x: Tensor, packed: Tensor, backward: bool, expansion: Expansion | None) -> Tensor:
        """Contiguous [tokens, depth] -> [tokens, outputs]."""
        (unpack, quantize, gemm), scales = self.directions[backward], self.scales(packed)
        output_scales = scales.outputs[backward]
        weights = unpack(packed, output_scales, scales.row_sizes)
        return gemm(*quantize(x, scales.row_sizes), weights, output_scales, expansion)
