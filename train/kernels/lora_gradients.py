"""LoRA's gradients for up to three joined matrices, in two launches where cuBLAS takes up to eight.

    low = x Aᵀ     d_low = dy B     dA = s d_lowᵀ x     dB = s dyᵀ low

That matters when tokens are few, and a step waits for the host. With many, cuBLAS's kernels are quicker.
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from prep.format.layout import MatrixSpec
from train.kernels.launch import Launch, ceil_div

_TOKENS, _WIDTH = tl.constexpr(32), tl.constexpr(64)  # of a program's tile in `_lows` and in `_factors`


@triton.jit
def _product(left, left_live, left_step, right, right_live, right_step, depth, DEPTH: tl.constexpr):
    """float32 [M, N] from the pointers [M, 1] and [1, N], each of which moves by its step along the depth."""
    total = tl.zeros((left.shape[0], right.shape[1]), tl.float32)
    for first in range(0, depth, DEPTH):
        along = (first + tl.arange(0, DEPTH)).to(tl.int64)
        a = tl.load(left + along[None, :] * left_step, left_live & (along < depth)[None, :], other=0.0)
        b = tl.load(right + along[:, None] * right_step, right_live & (along < depth)[:, None], other=0.0)
        total = tl.dot(a, b, total)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _lows(
    x, dy, a, b, low, d_low, tokens, rows, columns, second_part, third_part,
    PARTS: tl.constexpr, LORA_RANK: tl.constexpr, PADDED_RANK: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)[:, None]).to(tl.int64)
    inner, part = tl.arange(0, PADDED_RANK)[None, :], tl.program_id(1)
    live, wanted = token < tokens, inner < LORA_RANK
    at = token * (PARTS * LORA_RANK) + part * LORA_RANK + inner
    if tl.program_id(2) == 0:
        a_rows = a + (part * LORA_RANK + inner) * columns
        total = _product(x + token * columns, live, 1, a_rows, wanted, 1, columns, 64)
        tl.store(low + at, total.to(low.dtype.element_ty), live & wanted)
    else:
        start = tl.where(part == 0, 0, tl.where(part == 1, second_part, third_part))
        stop = tl.where(part == 0, second_part, tl.where(part == 1, third_part, rows))
        b_columns = b + start * LORA_RANK + inner
        total = _product(dy + token * rows + start, live, 1, b_columns, wanted, LORA_RANK, stop - start, 64)
        tl.store(d_low + at, total.to(d_low.dtype.element_ty), live & wanted)


@triton.jit(do_not_specialize=["tokens"])
def _factors(
    x, dy, low, d_low, da, db, tokens, lora_scale, rows, columns, second_part, third_part,
    PARTS: tl.constexpr, LORA_RANK: tl.constexpr, PADDED_RANK: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0) - PARTS * tl.cdiv(columns, _WIDTH)  # dA's tiles come first, so they are negative
    within, inner = tl.arange(0, _WIDTH)[:, None], tl.arange(0, PADDED_RANK)[None, :]
    wanted = inner < LORA_RANK
    if tile < 0:
        a_row = tl.program_id(0) % PARTS * LORA_RANK + inner
        column = tl.program_id(0) // PARTS * _WIDTH + within
        total = _product(
            x + column, column < columns, columns, d_low + a_row, wanted, PARTS * LORA_RANK, tokens, 64
        )
        tl.store(
            da + a_row * columns + column,
            (total * lora_scale).to(da.dtype.element_ty),
            (column < columns) & wanted,
        )
    else:
        row = tile * _WIDTH + within
        part = (tile * _WIDTH >= second_part).to(tl.int32) + (tile * _WIDTH >= third_part).to(tl.int32)
        own = low + part * LORA_RANK + inner
        total = _product(dy + row, row < rows, rows, own, wanted, PARTS * LORA_RANK, tokens, 64)
        tl.store(
            db + row * LORA_RANK + inner, (total * lora_scale).to(db.dtype.element_ty), (row < rows) & wanted
        )


class LoraGradients:
    """Every tensor is contiguous, and shaped as in `Projection`."""

    def __init__(self, spec: MatrixSpec, part_rows: Sequence[int]) -> None:
        self._parts, self._low_width = len(part_rows), len(part_rows) * spec.lora_rank
        second_part, third_part = [*accumulate(part_rows), spec.rows][:2]
        fixed = {
            "rows": spec.rows,
            "columns": spec.columns,
            "second_part": second_part,
            "third_part": third_part,
            "PARTS": self._parts,
            "LORA_RANK": spec.lora_rank,
            "PADDED_RANK": max(triton.next_power_of_2(spec.lora_rank), 16),
            "num_stages": 4,
        }
        self._lows = Launch(_lows, **fixed)
        self._factors = Launch(_factors, lora_scale=float(spec.lora_scale), **fixed)
        self._tiles = self._parts * ceil_div(spec.columns, _WIDTH.value) + ceil_div(spec.rows, _WIDTH.value)

    def compile(self, dtype: torch.dtype) -> object:
        self._lows.compile(*[dtype] * 6, 1)
        return self._factors.compile(*[dtype] * 6, 1)

    def lows(self, x: Tensor, dy: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        tokens = x.shape[0]
        low, d_low = x.new_empty((tokens, self._low_width)), x.new_empty((tokens, self._low_width))
        self._lows((ceil_div(tokens, _TOKENS.value), self._parts, 2), x, dy, a, b, low, d_low, tokens)
        return low, d_low

    def write(self, x: Tensor, dy: Tensor, low: Tensor, d_low: Tensor, da: Tensor, db: Tensor) -> None:
        self._factors((self._tiles, 1, 1), x, dy, low, d_low, da, db, x.shape[0])
