"""The INT8 GEMM, with its scales and LoRA's expand GEMM in the epilogue:

    y = diag(t) · (x8 W8ᵀ) · diag(o) + xa Fᵀ

F is B for forward, and Aᵀ for backward. `torch._int_mm` takes no scales, and reaches only three quarters of
a Triton kernel's rate on an H100. Hopper has a kernel of its own, `IntegerGemm`.
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from loftshard.format.layout import MatrixSpec
from loftshard.kernels.launch import Launch, ceil_div, gdc_wait
from loftshard.kernels.linear.operands import LARGEST_TILED_RANK, Expansion

_TOKENS, _OUTPUTS, _STEP = 128, 128, 64  # A tile of these fits any GPU's shared memory.


@triton.jit
def _place(tile, down, ACROSS: tl.constexpr, BAND: tl.constexpr = 32):
    """BAND tiles of tokens run side by side, and share the weights in the cache."""
    band, within = tile // (BAND * ACROSS), tile % (BAND * ACROSS)
    height = tl.minimum(down - band * BAND, BAND)
    return band * BAND + within % height, within // height


@triton.jit
def _load(source, first, count, start, WIDTH: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr):
    """[ROWS, STEP] of a [count, WIDTH] matrix. Rows past its end hold anything, and columns zeros."""
    row = tl.minimum(first + tl.arange(0, ROWS), count - 1).to(tl.int64)[:, None]
    column = start + tl.arange(0, STEP)[None, :]
    return tl.load(source + row * WIDTH + column, (column < WIDTH) | (WIDTH % STEP == 0), other=0)


@triton.jit(do_not_specialize=["tokens"])
def _int8_gemm(
    y, token_scales, output_scales, xa, factor, x, weights, tokens, second_part, third_part,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr, LORA_RANK: tl.constexpr,
    RANK_STEP: tl.constexpr, BACKWARD: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr,
    STEP: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    ACROSS: tl.constexpr = (WIDTH + OUTPUTS - 1) // OUTPUTS
    INNER: tl.constexpr = PARTS * LORA_RANK if BACKWARD else LORA_RANK
    m, n = _place(tl.program_id(0), tl.cdiv(tokens, TOKENS), ACROSS)
    m, n = m * TOKENS, n * OUTPUTS
    sums = tl.zeros((TOKENS, OUTPUTS), tl.int32)
    for start in range(0, DEPTH, STEP):
        left = _load(x, m, tokens, start, DEPTH, TOKENS, STEP)
        right = _load(weights, n, WIDTH, start, DEPTH, OUTPUTS, STEP)
        sums = tl.dot(left, right.T, sums, out_dtype=tl.int32)

    token, output = (m + tl.arange(0, TOKENS)[:, None]).to(tl.int64), n + tl.arange(0, OUTPUTS)[None, :]
    live, wanted = token < tokens, (output < WIDTH) | (WIDTH % OUTPUTS == 0)
    total = sums.to(tl.float32) * tl.load(token_scales + token, live, other=0.0)
    total *= tl.load(output_scales + output, wanted, other=0.0)
    part = 0 if BACKWARD else (n >= second_part).to(tl.int32) + (n >= third_part).to(tl.int32)
    for first in tl.range(0, INNER, RANK_STEP, num_stages=1):
        inner = first + tl.arange(0, RANK_STEP)
        inside = (inner < INNER) | (INNER % RANK_STEP == 0)
        xa_at = token * (PARTS * LORA_RANK) + part * LORA_RANK + inner[None, :]
        at = inner[:, None] * WIDTH + output if BACKWARD else output * LORA_RANK + inner[:, None]
        shrunk = tl.load(xa + xa_at, live & inside[None, :], other=0.0)
        total = tl.dot(shrunk, tl.load(factor + at, wanted & inside[:, None], other=0.0), total)
    tl.store(y + token * WIDTH + output, total.to(y.dtype.element_ty), live & wanted)


class Int8Gemm:
    """One direction of one matrix, or of the joined ones whose heights are `part_rows`.

    It takes an `Expansion` if the LoRA rank is from 1 to `LARGEST_TILED_RANK`.
    """

    def __init__(
        self,
        spec: MatrixSpec,
        part_rows: Sequence[int],
        dtype: torch.dtype,
        backward: bool,
    ) -> None:
        self._width, depth = (spec.columns, spec.rows) if backward else (spec.rows, spec.columns)
        assert not any(rows % _OUTPUTS for rows in part_rows[:-1]), "a tile must not straddle two parts"
        self._dtype = dtype
        self._lora_rank = spec.lora_rank if spec.lora_rank <= LARGEST_TILED_RANK else 0
        second_part, third_part = [*accumulate(part_rows), spec.rows][:2]
        self._launch = Launch(
            _int8_gemm, second_part=second_part, third_part=third_part,
            WIDTH=self._width, DEPTH=depth, PARTS=len(part_rows), LORA_RANK=self._lora_rank,
            RANK_STEP=min(max(triton.next_power_of_2(self._lora_rank), 16), 64), BACKWARD=backward,
            TOKENS=_TOKENS, OUTPUTS=_OUTPUTS, STEP=_STEP,
            num_warps=4, num_stages=3,
        )  # fmt: skip

    def compile(self) -> object:
        dtype = self._dtype
        return self._launch.compile(
            dtype, torch.float32, torch.float32, dtype, dtype, torch.int8, torch.int8, 1
        )

    def __call__(
        self,
        x: Tensor,
        token_scales: Tensor,
        weights: Tensor,
        output_scales: Tensor,
        expansion: Expansion | None,
    ) -> Tensor:
        assert (expansion is not None) == (self._lora_rank > 0)
        tokens = x.shape[0]
        y = x.new_empty((tokens, self._width), dtype=self._dtype)
        tiles = ceil_div(tokens, _TOKENS) * ceil_div(self._width, _OUTPUTS)
        self._launch(
            (tiles, 1, 1), y, token_scales, output_scales, *(expansion or (y, y)), x, weights, tokens
        )
        return y
