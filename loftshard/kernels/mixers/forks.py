"""What the mixers' kernels need to know of a prefix tree: what passes between its nodes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from loftshard.data.prefix_tree import PrefixTree
from loftshard.kernels.upload import upload


@dataclass(frozen=True)
class Taps:
    """A convolution's. A crossing is a token's reading of one in another node."""

    sources: Tensor  # [taps, tokens]: each token itself, then the ancestors that it reads; or -1
    readers: Tensor  # [crossings]
    taps: Tensor  # [crossings]
    read: Tensor  # the distinct tokens that the crossings read
    sums: Tensor  # [read, crossings] of 0 and 1. A product adds in float32 and in a fixed order, as atomics do not.


def taps_of(tree: PrefixTree, taps: int, dilation: int, device: torch.device, dtype: torch.dtype) -> Taps:
    sources = tree.ancestors(range(0, taps * dilation, dilation))
    away, readers = np.nonzero((sources >= 0) & (sources < np.repeat(tree.bounds[:-1], np.diff(tree.bounds))))
    crossed = sources[away, readers]
    read = upload(np.unique(crossed), device)
    sums = (read[:, None] == upload(crossed, device)).to(dtype)
    return Taps(upload(sources, device), upload(readers, device), upload(taps - 1 - away, device), read, sums)


@dataclass(frozen=True)
class Levels:
    """A scan's launches in one direction, as `delta_rule_scan` takes them."""

    rows: tuple[Tensor, ...]  # for each launch, [nodes, 4]
    sources: Tensor
    slots: int


def levels_of(tree: PrefixTree, backward: bool, device: torch.device) -> Levels:
    """A level is the nodes of one height, so all the leaves, which have most of the tokens, run side by side."""
    count, children = len(tree.parents), np.flatnonzero(tree.parents >= 0)
    parents, heights = tree.parents[children], np.zeros(count, dtype=np.int64)
    for child, parent in zip(children[::-1].tolist(), parents[::-1].tolist(), strict=True):
        heights[parent] = max(heights[parent], heights[child] + 1)
    givers, takers, turns = (
        (children, parents, heights) if backward else (parents, children, heights.max() - heights)
    )
    giving, slots = np.unique(givers), np.full(count, -1)
    slots[giving] = np.arange(len(giving))
    by_taker = np.argsort(takers, kind="stable")
    edges = np.searchsorted(takers[by_taker], np.arange(count + 1))
    rows = np.stack([np.arange(count), slots, edges[:-1], edges[1:]], axis=1)
    levels = upload(rows[np.argsort(turns, kind="stable")], device).split(np.bincount(turns).tolist())
    return Levels(tuple(levels), upload(slots[givers[by_taker]], device), len(giving))
