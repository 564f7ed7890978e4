"""Split-K: divide a GEMM's inner dimension among programs, where its tiles alone are too few to fill a GPU.

The last program to arrive at a tile reduces the partial sums, always in the same order, so results repeat to the bit.
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from loftshard.kernels.launch import compile_target, current_stream

_MOST_SPLIT_TILES = 4096

_scratch: dict[tuple[torch.device, int], tuple[Tensor, Tensor]] = {}


def most_splits() -> int:
    """One program adds a tile's parts alone, and with more than eight that outweighs the gain."""
    return 8 if compile_target().splits_k else 1


@triton.jit
def _within(parts, total):
    return (
        parts + tl.arange(0, total.shape[0])[:, None] * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    )


@triton.jit
def store_partial(total, parts, arrival, split, splits):
    """Store this program's `total` among its tile's `parts`. True for the last program to do so."""
    tl.store(_within(parts, total) + split * (total.shape[0] * total.shape[1]), total)
    tl.debug_barrier()
    return tl.atomic_add(arrival, 1, sem="acq_rel") == splits - 1


@triton.jit
def reduce_partials(total, parts, arrival, splits, WARPS: tl.constexpr):
    """The sum of a tile's parts, shaped like `total`. It clears the tile's counter."""
    SIZE: tl.constexpr = total.shape[0] * total.shape[1]
    AT_ONCE: tl.constexpr = min(max(2048 * WARPS // SIZE, 1), 4)
    parts = _within(parts, total)
    whole = tl.zeros(total.shape, tl.float32)
    for first in range(0, splits, AT_ONCE):
        for more in tl.static_range(AT_ONCE):
            part = parts + (first + more) * SIZE
            whole += tl.load(part, first + more < splits, other=0.0, cache_modifier=".cg")
    tl.store(arrival, 0)
    return whole


@triton.jit
def reduce_and_store(at, live, total, partials, arrivals, splits, WARPS: tl.constexpr):
    """The grid is tiles by splits, and this tile has `splits` of them."""
    tile = tl.program_id(0)
    parts = partials + tile * tl.num_programs(1) * (total.shape[0] * total.shape[1])
    if splits == 1:
        tl.store(at, total.to(at.dtype.element_ty), live)
    elif store_partial(total, parts, arrivals + tile, tl.program_id(1), splits):
        tl.store(
            at, reduce_partials(total, parts, arrivals + tile, splits, WARPS).to(at.dtype.element_ty), live
        )


def scratch_on(device: torch.device, size: int) -> tuple[Tensor, Tensor]:
    """Room for `size` partial sums, and a counter at zero for each tile.

    A stream runs one kernel at a time, so all its kernels share these. They grow to some tens of megabytes.
    """
    key = (device, current_stream(device))
    scratch = _scratch.get(key)
    if scratch is None or scratch[0].numel() < size:
        counters = torch.zeros(_MOST_SPLIT_TILES, dtype=torch.int32, device=device)
        scratch = _scratch[key] = torch.empty(size, dtype=torch.float32, device=device), counters
    return scratch
