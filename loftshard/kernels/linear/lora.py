"""`LoraGemms` in Triton: one launch for all the joined matrices, for less host time than one cuBLAS call.

The GPU's memory is their limit, as it is cuBLAS's.
Parts that read the same x run side by side, and share it in the cache.
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from loftshard.format.layout import MatrixSpec
from loftshard.kernels.launch import Launch, ceil_div, gdc_launch_dependents, gdc_wait, multiprocessors
from loftshard.kernels.linear.torch_path import LoraGemms
from loftshard.kernels.split_k import most_splits, reduce_and_store, scratch_on


@dataclass(frozen=True)
class LoraTileConfig:
    """The tile of the activations that a program reads at a time."""

    tokens: int
    width: int  # at most 128, so that none straddles two parts
    warps: int
    stages: int


# Among six each, on Llama-3-8B's shapes on an H100, these are at or near the quickest from 256 to 4,096 tokens.
SHRINK, EXPAND, GRADIENTS = (
    LoraTileConfig(64, 64, 4, 4),
    LoraTileConfig(64, 64, 4, 1),
    LoraTileConfig(64, 64, 4, 4),
)
_PROGRAMS_PER_MULTIPROCESSOR = 2  # split-K in the shrink GEMMs goes on until there are this many
_FEWEST_TOKENS_IN_A_SPLIT = 1024  # of dA and dB, which are split only if they leave half the GPU idle


@triton.jit
def _scramble(value):
    """MurmurHash3's 32-bit finalizer."""
    value = (value ^ (value >> 16)) * 0x85EBCA6B
    value = (value ^ (value >> 13)) * 0xC2B2AE35
    return value ^ (value >> 16)


@triton.jit
def _survives(seed, part, token, column, DROP_BELOW: tl.constexpr):
    """Dropout's mask. It is a hash of the place, so that every kernel finds the same and none stores it.

    Most of the hashing is per token and per column. Philox for each element would outlast the GEMM.
    The upper half of `seed` is the number of the first token, where these tokens are a tile of a longer pass.
    """
    key = _scramble(seed.to(tl.uint32) + part.to(tl.uint32) * 0x9E3779B9)
    of_token = _scramble(key + (seed.to(tl.int64) >> 32).to(tl.uint32) + token.to(tl.uint32))
    of_column = _scramble(_scramble(key + 0x9E3779B9) + column.to(tl.uint32) * 0x9E3779B9)
    mixed = (of_token ^ of_column) * 0x85EBCA6B
    return (mixed ^ (mixed >> 15)) * 0xC2B2AE35 >= DROP_BELOW


@triton.jit
def _gemm_tile(
    left, left_live, left_step, right, right_live, right_step, first, last, depth, DEPTH: tl.constexpr,
    seed=0, part=0, across=0, DROP_BELOW: tl.constexpr = 0, TOKENS_ALONG: tl.constexpr = False,
):  # fmt: skip
    """float32 [M, N] from the pointers [M, 1] and [1, N], each of which moves by its step along the depth.

    It covers the stretches of DEPTH numbered from `first` up to `last`. Dropout applies to `left`, whose
    rows are the tokens numbered in `across`, or those columns if the tokens run along the depth.
    """
    within = tl.arange(0, DEPTH)
    along = (first * DEPTH + within).to(tl.int64)
    left, right = left + along[None, :] * left_step, right + along[:, None] * right_step
    total = tl.zeros((left.shape[0], right.shape[1]), tl.float32)
    for stretch in range(first, last):
        inside = stretch * DEPTH + within < depth
        a = tl.load(left, left_live & inside[None, :], other=0.0)
        b = tl.load(right, right_live & inside[:, None], other=0.0)
        if DROP_BELOW:
            deep = stretch * DEPTH + within[None, :]
            token, column = (deep, across) if TOKENS_ALONG else (across, deep)
            a = tl.where(_survives(seed, part, token, column, DROP_BELOW), a, tl.zeros_like(a))
        total = tl.dot(a, b, total)
        left, right = left + DEPTH * left_step, right + DEPTH * right_step
    return total


@triton.jit
def _part_of(row, second_part, third_part):
    return (row >= second_part).to(tl.int32) + (row >= third_part).to(tl.int32)


@triton.jit(do_not_specialize=["tokens", "split_steps", "seed"])
def _lora_shrink(
    wide, factor, out, partials, arrivals, tokens, split_steps, seed: tl.int64,
    lora_scale, rows, columns, second_part, third_part,
    PARTS: tl.constexpr, LORA_RANK: tl.constexpr, PADDED_RANK: tl.constexpr, BACKWARD: tl.constexpr,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, WARPS: tl.constexpr, DROP_BELOW: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()  # The fused GEMM comes next, and has microseconds of work before it needs this.
    tile, split = tl.program_id(0), tl.program_id(1)
    part, inner = tile % PARTS, tl.arange(0, PADDED_RANK)[None, :]
    token = (tile // PARTS * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    live, wanted = token < tokens, inner < LORA_RANK
    if BACKWARD:
        start = tl.where(part == 0, 0, tl.where(part == 1, second_part, third_part))
        depth = tl.where(part == 0, second_part, tl.where(part == 1, third_part, rows)) - start
        left, right = wide + token * rows + start, factor + start * LORA_RANK + inner
    else:
        depth = columns
        left, right = wide + token * columns, factor + (part * LORA_RANK + inner) * columns
    steps = tl.cdiv(depth, WIDTH)
    splits = tl.cdiv(steps, split_steps)  # A shorter part has fewer.
    if split < splits:
        first, last = split * split_steps, tl.minimum((split + 1) * split_steps, steps)
        total = _gemm_tile(
            left, live, 1, right, wanted, LORA_RANK if BACKWARD else 1, first, last, depth, WIDTH,
            seed, part, token, 0 if BACKWARD else DROP_BELOW,
        )  # fmt: skip
        at = out + token * (PARTS * LORA_RANK) + part * LORA_RANK + inner
        reduce_and_store(at, live & wanted, total * lora_scale, partials, arrivals, splits, WARPS)


@triton.jit(do_not_specialize=["tokens", "seed"])
def _lora_expand(
    wide, xa, factor, tokens, seed: tl.int64, rows, columns, second_part, third_part,
    PARTS: tl.constexpr, LORA_RANK: tl.constexpr, PADDED_RANK: tl.constexpr, BACKWARD: tl.constexpr,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, DROP_BELOW: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    width = columns if BACKWARD else rows
    across = tl.cdiv(width, WIDTH)
    first = tl.program_id(0) % across * WIDTH
    token = (tl.program_id(0) // across * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    feature, inner = first + tl.arange(0, WIDTH)[None, :], tl.arange(0, PADDED_RANK)
    at, live = wide + token * width + feature, (token < tokens) & (feature < width)
    before = tl.load(at, live, other=0.0)
    total = tl.zeros((TOKENS, WIDTH), tl.float32)
    for index in tl.static_range(PARTS if BACKWARD else 1):
        if BACKWARD:
            own = index * LORA_RANK + inner
            factor_at = own[:, None] * columns + feature
        else:
            own = _part_of(first, second_part, third_part) * LORA_RANK + inner
            factor_at = feature * LORA_RANK + inner[:, None]
        xa_at = token * (PARTS * LORA_RANK) + own[None, :]
        left = tl.load(xa + xa_at, (token < tokens) & (inner < LORA_RANK)[None, :], other=0.0)
        right = tl.load(factor + factor_at, (feature < width) & (inner < LORA_RANK)[:, None], other=0.0)
        if BACKWARD and DROP_BELOW:
            survives = _survives(seed, tl.full((), index, tl.int32), token, feature, DROP_BELOW)
            total += tl.where(survives, tl.dot(left, right), 0.0)
        else:
            total = tl.dot(left, right, total)
    tl.store(at, (before.to(tl.float32) + total).to(wide.dtype.element_ty), live)


@triton.jit(do_not_specialize=["tokens", "a_tiles", "seed"])
def _lora_gradients(
    x, dy, xa, dyb, da, db, partials, arrivals, tokens, a_tiles, seed: tl.int64,
    rows, columns, second_part, third_part,
    PARTS: tl.constexpr, LORA_RANK: tl.constexpr, PADDED_RANK: tl.constexpr,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, WARPS: tl.constexpr, DROP_BELOW: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    tile = tl.program_id(0) - a_tiles  # dA's tiles come first, so they are negative
    within, inner = tl.arange(0, WIDTH)[:, None], tl.arange(0, PADDED_RANK)[None, :]
    wanted, steps, splits = inner < LORA_RANK, tl.cdiv(tokens, TOKENS), tl.num_programs(1)
    first, last = tl.program_id(1) * steps // splits, (tl.program_id(1) + 1) * steps // splits
    if tile < 0:
        a_row = tl.program_id(0) % PARTS * LORA_RANK + inner
        column = tl.program_id(0) // PARTS * WIDTH + within
        live, own = column < columns, dyb + a_row
        total = _gemm_tile(
            x + column, live, columns, own, wanted, PARTS * LORA_RANK, first, last, tokens, TOKENS,
            seed, tl.program_id(0) % PARTS, column, DROP_BELOW, True,
        )  # fmt: skip
        at = da + a_row * columns + column
        reduce_and_store(at, live & wanted, total, partials, arrivals, splits, WARPS)
    else:
        row = tile * WIDTH + within
        live, own = row < rows, xa + _part_of(tile * WIDTH, second_part, third_part) * LORA_RANK + inner
        total = _gemm_tile(dy + row, live, rows, own, wanted, PARTS * LORA_RANK, first, last, tokens, TOKENS)
        at = db + row * LORA_RANK + inner
        reduce_and_store(at, live & wanted, total, partials, arrivals, splits, WARPS)


class TritonLoraGemms(LoraGemms):
    def __init__(
        self, spec: MatrixSpec, part_rows: Sequence[int], device: torch.device, dropout: float = 0.0
    ) -> None:
        super().__init__(spec, part_rows, dropout)
        parts, padded_rank = len(part_rows), max(triton.next_power_of_2(spec.lora_rank), 16)
        second_part, third_part = [*accumulate(part_rows), spec.rows][:2]

        def launch(kernel: Any, config: LoraTileConfig, **more: Any) -> Launch:
            return Launch(
                kernel, rows=spec.rows, columns=spec.columns, second_part=second_part, third_part=third_part,
                PARTS=parts, LORA_RANK=spec.lora_rank, PADDED_RANK=padded_rank, TOKENS=config.tokens,
                WIDTH=config.width, DROP_BELOW=int(dropout * 2**32),
                num_warps=config.warps, num_stages=config.stages, **more,
            )  # fmt: skip

        scale, sides = float(self._scale), (False, True)
        self._shrinks = [
            launch(_lora_shrink, SHRINK, BACKWARD=side, lora_scale=scale, WARPS=SHRINK.warps)
            for side in sides
        ]
        self._expands = [launch(_lora_expand, EXPAND, BACKWARD=side) for side in sides]
        self._lora_gradients = launch(_lora_gradients, GRADIENTS, WARPS=GRADIENTS.warps)
        self._a_tiles = parts * ceil_div(spec.columns, GRADIENTS.width)
        self._b_tiles = ceil_div(spec.rows, GRADIENTS.width)
        # For x Aᵀ and for dy B: the steps along the depth of all parts together, and of the deepest.
        steps = [[ceil_div(d, SHRINK.width) for d in each] for each in ([spec.columns] * parts, part_rows)]
        self._steps = [(sum(each), max(each)) for each in steps]
        self._multiprocessors, self._most_splits = multiprocessors(device), most_splits()
        self._programs = _PROGRAMS_PER_MULTIPROCESSOR * self._multiprocessors
        self._device, self._part_count, self._padded_rank = device, parts, padded_rank

    def compile(self, dtype: torch.dtype) -> list[Any]:
        return [
            *(each.compile(*[dtype] * 3, torch.float32, torch.int32, 1, 1, 1) for each in self._shrinks),
            *(each.compile(*[dtype] * 3, 1, 1) for each in self._expands),
            self._lora_gradients.compile(*[dtype] * 6, torch.float32, torch.int32, 1, 1, 1),
        ]

    def xa(self, x: Tensor, a: Tensor, seed: int = 0) -> Tensor:
        return self._shrink(x, a, False, seed)

    def dyb(self, dy: Tensor, b: Tensor) -> Tensor:
        return self._shrink(dy, b, True, 0)

    def add_to_output(self, y: Tensor, xa: Tensor, b: Tensor) -> None:
        self._expand(y, xa, b, False, 0)

    def add_to_input_gradient(self, dx: Tensor, dyb: Tensor, a: Tensor, seed: int = 0) -> None:
        self._expand(dx, dyb, a, True, seed)

    def write_gradients(
        self, x: Tensor, dy: Tensor, xa: Tensor, dyb: Tensor, da: Tensor, db: Tensor, seed: int = 0
    ) -> None:
        tokens, tiles = x.shape[0], self._a_tiles + self._b_tiles
        splits = max(
            min(tokens // _FEWEST_TOKENS_IN_A_SPLIT, self._multiprocessors // tiles, self._most_splits), 1
        )
        size = tiles * splits * GRADIENTS.width * self._padded_rank if splits > 1 else 1
        scratch = scratch_on(self._device, size)
        self._lora_gradients(
            (tiles, splits, 1), x, dy, xa, dyb, da, db, *scratch, tokens, self._a_tiles, seed
        )

    def _shrink(self, wide: Tensor, factor: Tensor, backward: bool, seed: int) -> Tensor:
        tokens, (steps, deepest) = wide.shape[0], self._steps[backward]
        down = ceil_div(tokens, SHRINK.tokens)
        split_steps = max(ceil_div(down * steps, self._programs), ceil_div(deepest, self._most_splits))
        tiles, splits = down * self._part_count, ceil_div(deepest, split_steps)
        size = tiles * splits * SHRINK.tokens * self._padded_rank if splits > 1 else 1
        partials, arrivals = scratch_on(self._device, size)
        out = wide.new_empty((tokens, self._xa_width))
        self._shrinks[backward](
            (tiles, splits, 1), wide, factor, out, partials, arrivals, tokens, split_steps, seed
        )
        return out

    def _expand(self, wide: Tensor, xa: Tensor, factor: Tensor, backward: bool, seed: int) -> None:
        tokens, width = wide.shape
        programs = ceil_div(tokens, EXPAND.tokens) * ceil_div(width, EXPAND.width)
        self._expands[backward]((programs, 1, 1), wide, xa, factor, tokens, seed)
