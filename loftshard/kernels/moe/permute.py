"""Triton kernels that sort the pairs by expert, and that sum each token's rows back."""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from loftshard.kernels.launch import Launch, ceil_div

_PAIRS_AT_ONCE = 4096
_COLUMNS = 1024


@triton.jit(do_not_specialize=["pairs"])
def _sort_pairs(
    chosen, order, tokens, places, bounds, pairs, EXPERTS: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr
):
    """A stable counting sort, with one program for each expert."""
    expert = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        earlier += (tl.load(chosen + pair, pair < pairs, other=EXPERTS) < expert).to(tl.int32)
    end = tl.sum(earlier, 0)
    tl.store(bounds + expert, end)
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        own = tl.minimum(tl.load(chosen + pair, pair < pairs, other=-1), EXPERTS - 1) == expert
        place = end + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(order + place, pair, own)
        tl.store(tokens + place, pair // K, own)
        tl.store(places + pair, place, own)
        end += tl.sum(own.to(tl.int32), 0)
    if expert == 0:
        tl.store(bounds + EXPERTS, pairs)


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
    return Launch(_sort_pairs, EXPERTS=experts, K=k, BLOCK=_PAIRS_AT_ONCE, num_warps=16)


@cache
def _collector(width: int, k: int, device: torch.device, dtype: torch.dtype) -> Launch:
    return Launch(_collect_rows, WIDTH=width, K=k, COLUMNS=_COLUMNS)


def sort_pairs(chosen: Tensor, experts: int) -> list[Tensor]:
    """`Routing`'s order, tokens, places and bounds, from contiguous `chosen` [tokens, k]."""
    pairs = chosen.numel()
    found = [
        chosen.new_empty(shape, dtype=torch.int32) for shape in (pairs, pairs, chosen.shape, experts + 1)
    ]
    _sorter(experts, chosen.shape[1], chosen.device, chosen.dtype)((experts, 1, 1), chosen, *found, pairs)
    return found


def collect_rows(rows: Tensor, places: Tensor) -> Tensor:
    (tokens, k), width = places.shape, rows.shape[1]
    out = rows.new_empty((tokens, width))
    _collector(width, k, rows.device, rows.dtype)((tokens, ceil_div(width, _COLUMNS), 1), rows, places, out)
    return out
