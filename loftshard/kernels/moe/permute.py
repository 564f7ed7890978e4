"""Triton kernels that sort the pairs by expert, and that sum each token's rows back."""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from loftshard.kernels.launch import Launch, ceil_div

_PAIRS_AT_ONCE = 16384
_COLUMNS = 1024


@triton.jit
def _choices(chosen, token, count, EXPERTS: tl.constexpr, K: tl.constexpr, SLOTS: tl.constexpr):
    """[tokens, SLOTS]: their experts, and EXPERTS where there is none."""
    slot = tl.arange(0, SLOTS)[None, :]
    live = (token[:, None] < count) & ((slot < K) | (K == SLOTS))
    choices = tl.load(chosen + token[:, None] * K + slot, live, other=0).to(tl.int32)
    return tl.where(live, tl.minimum(choices, EXPERTS - 1), EXPERTS)


@triton.jit(do_not_specialize=["count"])
def _sort_pairs(
    chosen, order, tokens, places, bounds, count,
    EXPERTS: tl.constexpr, K: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A stable counting sort of the pairs of `count` tokens, with one program for each expert."""
    expert, slot = tl.program_id(0), tl.arange(0, SLOTS)[None, :]
    earlier = tl.zeros((BLOCK, SLOTS), tl.int32)
    for start in range(0, count, BLOCK):
        earlier += (_choices(chosen, start + tl.arange(0, BLOCK), count, EXPERTS, K, SLOTS) < expert).to(
            tl.int32
        )
    end = tl.sum(earlier)
    tl.store(bounds + expert, end)
    for start in range(0, count, BLOCK):
        token = start + tl.arange(0, BLOCK)
        own = _choices(chosen, token, count, EXPERTS, K, SLOTS) == expert
        times = tl.sum(own.to(tl.int32), 1)
        place = end + tl.cumsum(times, 0) - times
        end += tl.sum(times, 0)
        for turn in range(tl.max(times, 0)):  # once, unless a token names an expert twice
            first = tl.min(tl.where(own, slot, SLOTS), 1)
            tl.store(order + place + turn, token * K + first, turn < times)
            tl.store(tokens + place + turn, token, turn < times)
            tl.store(places + token * K + first, place + turn, turn < times)
            own = own & (slot != first[:, None])
    if expert == 0:
        tl.store(bounds + EXPERTS, count * K)


@triton.jit
def _collect_rows(rows, places, out, WIDTH: tl.constexpr, K: tl.constexpr, COLUMNS: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(K):
        place = tl.load(places + token * K + choice).to(tl.int64)
        total += tl.load(rows + place * WIDTH + column, column < WIDTH, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, total.to(out.dtype.element_ty), column < WIDTH)


@cache
def _sorter(experts: int, k: int, device: torch.device, dtype: torch.dtype) -> Launch:
    slots = triton.next_power_of_2(k)
    return Launch(_sort_pairs, EXPERTS=experts, K=k, SLOTS=slots, BLOCK=_PAIRS_AT_ONCE // slots, num_warps=16)


@cache
def _collector(width: int, k: int, device: torch.device, dtype: torch.dtype) -> Launch:
    return Launch(_collect_rows, WIDTH=width, K=k, COLUMNS=_COLUMNS)


def sort_pairs(chosen: Tensor, experts: int) -> list[Tensor]:
    """`Routing`'s order, tokens, places and bounds, from contiguous `chosen` [tokens, k]."""
    pairs = chosen.numel()
    found = [
        chosen.new_empty(shape, dtype=torch.int32) for shape in (pairs, pairs, chosen.shape, experts + 1)
    ]
    _sorter(experts, chosen.shape[1], chosen.device, chosen.dtype)(
        (experts, 1, 1), chosen, *found, len(chosen)
    )
    return found


def collect_rows(rows: Tensor, places: Tensor) -> Tensor:
    (tokens, k), width = places.shape, rows.shape[1]
    out = rows.new_empty((tokens, width))
    _collector(width, k, rows.device, rows.dtype)((tokens, ceil_div(width, _COLUMNS), 1), rows, places, out)
    return out
