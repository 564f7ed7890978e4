"""The frozen GEMMs in FP8 (e4m3), with a scale for each row of Q and for each token.

The codes unpack straight to W8, where Q ≈ diag(r) · W8. Both directions multiply by the same W8:

    forward    x Qᵀ = (x W8ᵀ) · r
    backward   dy Q = (dy · r) W8
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from loftshard.format.codes import LARGEST_LEVEL
from loftshard.format.layout import MatrixSpec
from loftshard.kernels.launch import Launch, ceil_div, gdc_wait
from loftshard.kernels.linear.dequantize import DequantizeTileConfig
from loftshard.kernels.linear.unpack import OFFSETS, matrix_arguments, segment, weight_tile

FP8 = torch.float8_e4m3fn
_LARGEST = tl.constexpr(448.0)
_TINY = tl.constexpr(1e-30)
_TOP_LEVEL_SQUARED = tl.constexpr(float(LARGEST_LEVEL**2))

# Chosen as `dequantize`'s were.
UPRIGHT = DequantizeTileConfig(8, 4, 1, 1, 1)
TRANSPOSED = DequantizeTileConfig(128, 1, 1, 4, 1)


@triton.jit
def _largest_scales(packed, block_scales_at, row_scales_at, blocks, row, live, INT8_SCALES: tl.constexpr):
    """float32 [rows]: a bound on each row's |scale|."""
    if INT8_SCALES:
        row_scale = tl.load(segment(packed, row_scales_at) + row, live, other=0).to(tl.float32, bitcast=True)
        return tl.abs(row_scale) * _TOP_LEVEL_SQUARED
    else:
        largest = tl.zeros(row.shape, tl.float32)
        for first in range(0, blocks, 32):
            block = first + tl.arange(0, 32)[None, :]
            at = segment(packed, block_scales_at) + row[:, None].to(tl.int64) * blocks + block
            scale = tl.load(at, live[:, None] & (block < blocks), other=0).to(tl.float32, bitcast=True)
            largest = tl.maximum(largest, tl.max(tl.abs(scale), axis=1))
        return largest


@triton.jit(do_not_specialize=OFFSETS)
def _unpack(
    packed, out, row_factors, largest_value,
    table, codes_at, block_scales_at, row_scales_at, rows, columns, blocks,
    BITS: tl.constexpr, INT8_SCALES: tl.constexpr, LOOKUP: tl.constexpr, TRANSPOSE: tl.constexpr,
    ROWS: tl.constexpr, BLOCKS: tl.constexpr, STEPS: tl.constexpr, STAGES: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    largest = _largest_scales(packed, block_scales_at, row_scales_at, blocks, row, live, INT8_SCALES)
    factor = tl.maximum(largest * (largest_value / _LARGEST), _TINY)
    # Rounded up to a bf16 value: backward reads it beside dy, twice as quickly if they are equally wide.
    factor = ((factor.to(tl.int32, bitcast=True) + 0xFFFF) >> 16 << 16).to(tl.float32, bitcast=True)
    tl.store(row_factors + row, factor.to(row_factors.dtype.element_ty), live & (tl.program_id(0) == 0))
    inverse = (1 / factor)[:, None]
    for step in tl.range(0, STEPS, num_stages=STAGES):
        first_block = (tl.program_id(0) * STEPS + step) * BLOCKS
        column = first_block * 64 + tl.arange(0, 64 * BLOCKS)[None, :]
        weights = weight_tile(
            packed, table, codes_at, block_scales_at, row_scales_at, blocks,
            row, live, first_block, BITS, INT8_SCALES, LOOKUP, BLOCKS,
        )  # fmt: skip
        tall, wide = row[:, None].to(tl.int64), column.to(tl.int64)
        at = wide * rows + tall if TRANSPOSE else tall * columns + wide
        tl.store(out + at, (weights * inverse).to(out.dtype.element_ty), live[:, None] & (column < columns))


@triton.jit
def _chunk(source, multipliers, column, width, MULTIPLY: tl.constexpr):
    values = tl.load(source + column, column < width, other=0.0).to(tl.float32)
    if MULTIPLY:
        values *= tl.load(multipliers + column, column < width, other=0.0).to(tl.float32)
    return values


@triton.jit
def _quantize_fp8(
    x, multipliers, out, token_factors, width,
    MULTIPLY: tl.constexpr, CHUNK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    start = tl.program_id(0).to(tl.int64) * width
    largest = tl.zeros((CHUNK,), tl.float32)
    for first in range(0, width, CHUNK):
        values = _chunk(x + start, multipliers, first + tl.arange(0, CHUNK), width, MULTIPLY)
        largest = tl.maximum(largest, tl.abs(values))
    factor = tl.maximum(tl.max(largest) / _LARGEST, _TINY)
    tl.store(token_factors + tl.program_id(0), factor)
    for first in range(0, width, CHUNK):
        column = first + tl.arange(0, CHUNK)
        values = _chunk(x + start, multipliers, column, width, MULTIPLY) * (1 / factor)
        tl.store(out + start + column, values.to(out.dtype.element_ty), column < width)


def fits_fp8(spec: MatrixSpec) -> bool:
    """The FP8 GEMMs of cuBLAS take only multiples of 16."""
    return spec.rows % 16 == 0 and spec.columns % 16 == 0


class Fp8Gemm:
    """One direction of one matrix."""

    def __init__(self, spec: MatrixSpec, device: torch.device, backward: bool) -> None:
        assert spec.codebook is not None
        config = TRANSPOSED if backward else UPRIGHT
        self._rows, self._factor_dtype = spec.rows, torch.bfloat16 if backward else torch.float32
        # cuBLAS wants the depth to run along the rows of both operands.
        self._shape = (spec.columns, spec.rows) if backward else (spec.rows, spec.columns)
        self._grid = (
            ceil_div(spec.blocks_per_row, config.blocks * config.steps),
            ceil_div(spec.rows, config.rows),
            1,
        )
        self._ones = torch.ones(1, spec.columns, dtype=torch.float32, device=device) if backward else None
        self._unpack = Launch(
            _unpack,
            largest_value=float(max(map(abs, spec.codebook.values))),
            **matrix_arguments(spec, device),
            TRANSPOSE=backward,
            ROWS=config.rows,
            BLOCKS=config.blocks,
            STEPS=config.steps,
            STAGES=config.stages,
            num_warps=config.warps,
        )
        chunk = 8192 if self._shape[1] > 8192 else 4096
        self._quantize_fp8 = Launch(
            _quantize_fp8, width=self._shape[1], MULTIPLY=backward, CHUNK=chunk, num_warps=chunk // 512
        )

    def compile(self, dtype: torch.dtype) -> object:
        self._quantize_fp8.compile(dtype, self._factor_dtype, FP8, torch.float32)
        return self._unpack.compile(torch.bfloat16, FP8, self._factor_dtype)

    def unpack(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        """W8, transposed for backward, and r [1, rows]."""
        weights = packed.new_empty(self._shape, dtype=FP8)
        row_factors = packed.new_empty((1, self._rows), dtype=self._factor_dtype)
        self._unpack(self._grid, packed, weights, row_factors)
        return weights, row_factors

    def quantize(self, x: Tensor, row_factors: Tensor) -> tuple[Tensor, Tensor]:
        """x, times r for backward, in FP8; and each token's scale [tokens, 1]."""
        x8 = torch.empty_like(x, dtype=FP8)
        token_factors = x.new_empty((x.shape[0], 1), dtype=torch.float32)
        self._quantize_fp8((x.shape[0], 1, 1), x, row_factors, x8, token_factors)
        return x8, token_factors

    def __call__(self, x: Tensor, packed: Tensor) -> Tensor:
        """Contiguous [tokens, depth] -> [tokens, outputs]."""
        weights, row_factors = self.unpack(packed)
        x8, token_factors = self.quantize(x, row_factors)
        output_factors = row_factors if self._ones is None else self._ones
        return torch._scaled_mm(
            x8, weights.T, token_factors, output_factors, out_dtype=x.dtype, use_fast_accum=True
        )
