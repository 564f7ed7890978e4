"""Kernels that rotate an operand by a 64-wide Hadamard matrix H, and round it to INT8.

The rotation runs along the depth of the GEMM, on the tensor cores. H is its own inverse.
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from functools import cache, reduce

import torch
import triton
import triton.language as tl
from torch import Tensor

from loftshard.format.layout import MatrixSpec
from loftshard.kernels.launch import Launch, ceil_div, gdc_wait
from loftshard.kernels.linear.unpack import OFFSETS, matrix_arguments, weight_tile

HADAMARD_WIDTH = 64
LARGEST_CODE = 127
SMALLEST_SCALE = 1e-30
_LARGEST_CODE, _SMALLEST_SCALE = tl.constexpr(LARGEST_CODE), tl.constexpr(SMALLEST_SCALE)
_UNPACK_STEPS = (4, 1)  # tiles of 64 × 128 in a program, for forward and for backward


@cache
def hadamard(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Its entries are ±1/8, which every dtype holds exactly."""
    signs = torch.tensor([[1.0, 1.0], [1.0, -1.0]], device="cpu")
    return (reduce(torch.kron, [signs] * 6) / 8).to(device, dtype)


@triton.jit
def _square(matrix):
    return tl.load(matrix + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :])


@triton.jit
def _codes(values, inverse_scale):
    """Adding 1.5 · 2²³ leaves the nearest integer in the low bits. A conversion is four times as slow."""
    return (values * inverse_scale + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _rotated(x, multipliers, column, h, WIDTH: tl.constexpr, MULTIPLY: tl.constexpr):
    values = tl.load(x + column, column < WIDTH, other=0.0)
    if MULTIPLY:
        values *= tl.load(multipliers + column, column < WIDTH, other=0.0)
    return tl.dot(values, h)


@triton.jit
def _magnitudes(values):
    """As integers, which sort as the floats do, but with NaN on top."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _quantize_int8(
    x, multipliers, out, token_scales, rotation,
    WIDTH: tl.constexpr, MULTIPLY: tl.constexpr, RUNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    start, h = tl.program_id(0).to(tl.int64) * WIDTH, _square(rotation)
    column = tl.arange(0, RUNS)[:, None] * 64 + tl.arange(0, 64)[None, :]
    CHUNKS: tl.constexpr = (WIDTH + RUNS * 64 - 1) // (RUNS * 64)
    largest = tl.zeros((RUNS,), tl.int32)
    for index in range(CHUNKS):
        values = _rotated(x + start, multipliers, index * RUNS * 64 + column, h, WIDTH, MULTIPLY)
        largest = tl.maximum(largest, tl.max(_magnitudes(values), axis=1))
    scale = tl.max(largest).to(tl.float32, bitcast=True) / _LARGEST_CODE + _SMALLEST_SCALE
    tl.store(token_scales + tl.program_id(0), scale)
    for index in range(CHUNKS):  # The last ones first, which are the likeliest to be still in the cache.
        at = (CHUNKS - 1 - index) * RUNS * 64 + column
        values = _rotated(x + start, multipliers, at, h, WIDTH, MULTIPLY)
        tl.store(out + start + at, _codes(values, 1 / scale), at < WIDTH)


@triton.jit(do_not_specialize=OFFSETS)
def _unpack_int8(
    packed, out, output_scales, row_sizes, rotation,
    table, codes_at, block_scales_at, row_scales_at, rows, columns, blocks,
    BITS: tl.constexpr, INT8_SCALES: tl.constexpr, LOOKUP: tl.constexpr, TRANSPOSE: tl.constexpr,
    STEPS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    row, h = tl.program_id(1) * 64 + tl.arange(0, 64), _square(rotation)
    inverse = 1 / tl.load((row_sizes if TRANSPOSE else output_scales) + row).to(tl.float32)[:, None]
    if TRANSPOSE:
        h = (h * inverse).to(h.dtype)
    for step in tl.range(0, STEPS, num_stages=min(STEPS, 3)):
        block = (tl.program_id(0) * STEPS + step) * 2
        column = block * 64 + tl.arange(0, 128)
        weights = weight_tile(
            packed, table, codes_at, block_scales_at, row_scales_at, blocks,
            row, row < rows, block, BITS, INT8_SCALES, LOOKUP, 2, FETCH_AHEAD=True,
        ).to(h.dtype)  # fmt: skip
        if TRANSPOSE:
            scale = tl.load(output_scales + column, column < columns, other=1.0)
            codes = _codes(tl.dot(weights.T, h), 1 / scale[:, None])
            at = column[:, None].to(tl.int64) * rows + row[None, :]
            tl.store(out + at, codes, column[:, None] < columns)
        else:
            rotated = tl.reshape(tl.dot(tl.reshape(weights, (128, 64)), h), (64, 128))
            at = row[:, None].to(tl.int64) * columns + column[None, :]
            tl.store(out + at, _codes(rotated, inverse), column[None, :] < columns)


class QuantizeActivations:
    """x H, or (x · r) H for backward, with a scale for each token."""

    def __init__(self, width: int, device: torch.device, dtype: torch.dtype, backward: bool) -> None:
        self._dtype = dtype
        # A chunk is RUNS runs of 64 columns. Few registers let several tokens share a multiprocessor.
        self._launch = Launch(
            _quantize_int8, rotation=hadamard(device, dtype),
            WIDTH=width, MULTIPLY=backward, RUNS=64, num_warps=4, num_stages=3, maxnreg=96,
        )  # fmt: skip

    def compile(self) -> object:
        return self._launch.compile(self._dtype, self._dtype, torch.int8, torch.float32)

    def __call__(self, x: Tensor, row_sizes: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(x.shape[0], dtype=torch.float32)
        self._launch((x.shape[0], 1, 1), x, row_sizes, codes, scales)
        return codes, scales


class UnpackWeights:
    """Q H, or (Q / r)ᵀ H for backward, with each row divided by its given scale."""

    def __init__(self, spec: MatrixSpec, device: torch.device, dtype: torch.dtype, backward: bool) -> None:
        self._dtype = dtype
        self._shape = (spec.columns, spec.rows) if backward else (spec.rows, spec.columns)
        steps = _UNPACK_STEPS[backward]
        self._grid = (ceil_div(spec.blocks_per_row, 2 * steps), spec.rows // HADAMARD_WIDTH, 1)
        self._launch = Launch(
            _unpack_int8, rotation=hadamard(device, dtype), **matrix_arguments(spec, device),
            TRANSPOSE=backward, STEPS=steps, num_warps=4,
        )  # fmt: skip

    def compile(self) -> object:
        return self._launch.compile(torch.bfloat16, torch.int8, torch.float32, self._dtype)

    def __call__(self, packed: Tensor, output_scales: Tensor, row_sizes: Tensor) -> Tensor:
        codes = packed.new_empty(self._shape, dtype=torch.int8)
        self._launch(self._grid, packed, codes, output_scales, row_sizes)
        return codes
