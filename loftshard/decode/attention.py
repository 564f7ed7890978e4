"""Attention of one token in each row over that row's cache. A long row is split among programs (flash-decoding).

Within a block of the cache, a layer has [key heads, BLOCK, key width + value width].
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from loftshard.decode.places import BLOCK, Places, locate, strided
from loftshard.kernels.launch import Launch, ceil_div, gdc_wait, multiprocessors

_BLOCK = tl.constexpr(BLOCK)
_HEADS_AT_ONCE = 8
_MOST_SPLITS = 32
_PROGRAMS_PER_MULTIPROCESSOR = 4
_TILE_ELEMENTS = 8192  # of keys, and as many of values. Three stages fit the 99 KiB of a consumer GPU.


@triton.jit(do_not_specialize=["start", "k_token", "k_head", "v_token", "v_head"])
def _store_keys(
    anchor, rows, positions, start, key, k_token, k_head, value, v_token, v_head,
    KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, V_WIDTH: tl.constexpr,
    V_PADDED: tl.constexpr, BLOCK_UNITS: tl.constexpr, AT_ONCE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    position = tl.load(positions + token)
    block = locate(anchor, tl.load(rows + token) + start + position // _BLOCK * BLOCK_UNITS)
    at = block + (head * _BLOCK + position % _BLOCK) * (WIDTH + V_WIDTH)
    column = tl.arange(0, PADDED)[None, :]
    live = (head < KEY_HEADS) & (column < WIDTH)
    k = tl.load(key + token * k_token + head * k_head + column, live)
    tl.store(at + column, k.to(anchor.dtype.element_ty), live)
    v_column = tl.arange(0, V_PADDED)[None, :]
    v_live = (head < KEY_HEADS) & (v_column < V_WIDTH)
    v = tl.load(value + token * v_token + head * v_head + v_column, v_live)
    tl.store(at + WIDTH + v_column, v.to(anchor.dtype.element_ty), v_live)


@triton.jit(do_not_specialize=["start", "q_token", "q_head", "window"])
def _attend_to_cache(
    anchor, rows, positions, start, query, q_token, q_head, parts, logsumexps, window,
    KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, V_WIDTH: tl.constexpr,
    V_PADDED: tl.constexpr, BLOCK_UNITS: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, TILE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """The queries that share one key head, over one split of their row. A split may be empty."""
    if EARLY:
        gdc_wait()
    row, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    last = tl.load(positions + row).to(tl.int32)
    first = tl.maximum(last - window + 1, 0)
    share = tl.cdiv(last // TILE + 1 - first // TILE, splits)
    begin = first // TILE + split * share
    end = tl.minimum(begin + share, last // TILE + 1)

    member, within = tl.arange(0, PADDED_GROUP), tl.arange(0, TILE)
    column, v_column = tl.arange(0, PADDED)[None, :], tl.arange(0, V_PADDED)[None, :]
    head, wanted = key_head * GROUP + member, member < GROUP
    q = tl.load(
        query + row * q_token + head[:, None] * q_head + column, wanted[:, None] & (column < WIDTH), other=0.0
    ).to(anchor.dtype.element_ty)
    layer = tl.load(rows + row) + start
    largest, mass = tl.full((PADDED_GROUP,), -1e30, tl.float32), tl.zeros((PADDED_GROUP,), tl.float32)
    total = tl.zeros((PADDED_GROUP, V_PADDED), tl.float32)
    for tile in range(begin, end):
        opening = tl.cast(tile * TILE, tl.int32)
        seen = opening + within
        visible = (seen >= first) & (seen <= last)
        block = locate(anchor, layer + (opening // _BLOCK).to(tl.int64) * BLOCK_UNITS)
        at = block + (key_head * _BLOCK + opening % _BLOCK + within[:, None]) * (WIDTH + V_WIDTH)
        k = tl.load(at + column, visible[:, None] & (column < WIDTH), other=0.0)
        v = tl.load(at + WIDTH + v_column, visible[:, None] & (v_column < V_WIDTH), other=0.0)
        scores = tl.dot(q, tl.trans(k)) * SCALE
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        scores = tl.where(visible[None, :], scores, -2e30)
        larger = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - larger[:, None]), tl.exp(largest - larger)
        largest, mass = larger, mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None])
    mass = tl.maximum(mass, 1.0)  # It is less only in an empty split, whose logsumexp stays at -1e30.
    part = (row * (KEY_HEADS * GROUP) + head) * splits + split
    tl.store(logsumexps + part, largest + tl.log(mass), wanted)
    tl.store(
        parts + part[:, None] * V_WIDTH + v_column,
        total / mass[:, None],
        wanted[:, None] & (v_column < V_WIDTH),
    )


@triton.jit(do_not_specialize=["splits"])
def _join_splits(
    parts, logsumexps, sinks, out, splits,
    HEADS: tl.constexpr, V_WIDTH: tl.constexpr, V_PADDED: tl.constexpr, MOST_SPLITS: tl.constexpr,
    SINKS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    index, split, column = tl.program_id(0), tl.arange(0, MOST_SPLITS), tl.arange(0, V_PADDED)
    part, live = index * splits + split, split < splits
    own = tl.load(logsumexps + part, live, other=-1e30)
    largest = tl.max(own, 0)
    weights = tl.exp(own - largest)
    mass = tl.sum(weights, 0)
    if SINKS:
        mass += tl.exp(tl.load(sinks + index % HEADS).to(tl.float32) - largest)
    inside = live[:, None] & (column < V_WIDTH)[None, :]
    values = tl.load(parts + part[:, None] * V_WIDTH + column[None, :], inside, other=0.0)
    total = tl.sum(values * weights[:, None], 0) / mass
    tl.store(out + index * V_WIDTH + column, total.to(out.dtype.element_ty), column < V_WIDTH)


class CachedAttention:
    """For layers of one shape. Queries, keys and values are [tokens, heads, width]."""

    def __init__(
        self, qkv: Sequence[Tensor], scale: float, softcap: float | None, has_sinks: bool, block_units: int
    ) -> None:
        (heads, width), (key_heads, v_width) = qkv[0].shape[1:], qkv[2].shape[1:]
        group, self._key_heads, self._v_width = heads // key_heads, key_heads, v_width
        padded, v_padded, padded_group = (max(triton.next_power_of_2(n), 16) for n in (width, v_width, group))
        values = {"V_WIDTH": v_width, "V_PADDED": v_padded}
        shape = {
            "KEY_HEADS": key_heads,
            "WIDTH": width,
            "PADDED": padded,
            "BLOCK_UNITS": block_units,
            **values,
        }
        self._store = Launch(_store_keys, **shape, AT_ONCE=_HEADS_AT_ONCE)
        self._attend = Launch(
            _attend_to_cache, **shape, GROUP=group, PADDED_GROUP=padded_group, SCALE=float(scale),
            SOFTCAP=float(softcap or 0), TILE=min(_TILE_ELEMENTS // max(padded, v_padded), BLOCK), num_stages=3,
        )  # fmt: skip
        self._join = Launch(_join_splits, HEADS=heads, **values, MOST_SPLITS=_MOST_SPLITS, SINKS=has_sinks)
        self._programs = _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(qkv[0].device)

    def store(self, places: Places, key: Tensor, value: Tensor) -> None:
        grid = len(key), ceil_div(self._key_heads, _HEADS_AT_ONCE), 1
        self._store(grid, *places, *strided(key), *strided(value))

    def attend(self, places: Places, query: Tensor, window: int | None, sinks: Tensor | None) -> Tensor:
        """The rows' own keys and values are stored already."""
        rows, heads, _ = query.shape
        splits = min(ceil_div(self._programs, rows * self._key_heads), _MOST_SPLITS)
        parts = query.new_empty((rows, heads, splits, self._v_width), dtype=torch.float32)
        logsumexps, out = parts.new_empty(parts.shape[:3]), query.new_empty((rows, heads, self._v_width))
        grid = rows * self._key_heads, splits, 1
        self._attend(grid, *places, *strided(query), parts, logsumexps, window or 2**30)
        self._join((rows * heads, 1, 1), parts, logsumexps, out if sinks is None else sinks, out, splits)
        return out
