"""Sequences as a prefix tree: what several of them start with is there once.

The tokens lie in depth-first order. So a token comes after its ancestors, and its descendants follow it with no gap.
A node is a run of tokens with no fork inside. Its first token follows the last one of its parent node.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from loftshard.data.record import images_in
from loftshard.data.tokenize.pieces import shared_length

# A fork costs the kernels a part of a tile, which a BOS or a turn's header would not repay.
SHORTEST_PREFIX = 8
_Table = TypeVar("_Table")


@dataclass(frozen=True, eq=False)
class PrefixTree:
    """There may be several roots. Arrays are on the host, and have a value for each token unless they say otherwise."""

    bounds: np.ndarray  # [nodes + 1]: each node's first token, and then the total
    parents: np.ndarray  # [nodes]: -1 for a root
    _tables: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def depths(self) -> np.ndarray:
        """How many ancestors each token has."""
        lengths, starts = np.diff(self.bounds), np.zeros_like(self.parents)
        for node, parent in enumerate(self.parents.tolist()):
            starts[node] = starts[parent] + lengths[parent] if parent >= 0 else 0
        return np.arange(self.bounds[-1]) + np.repeat(starts - self.bounds[:-1], lengths)

    @cached_property
    def longest(self) -> int:
        return int(self.depths.max()) + 1

    @cached_property
    def lasts(self) -> np.ndarray:
        """Each token's last descendant, or itself."""
        lasts = self.bounds[1:] - 1
        for node in np.flatnonzero(self.parents >= 0)[::-1].tolist():
            lasts[self.parents[node]] = max(lasts[self.parents[node]], lasts[node])
        return np.repeat(lasts, np.diff(self.bounds))

    def paths(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Each node's tokens, and all from its root to its end. That array lasts only until the next node's."""
        path = np.empty(self.longest, dtype=np.int64)
        for start, end in pairwise(self.bounds.tolist()):
            depth = int(self.depths[start])
            path[depth : depth + end - start] = np.arange(start, end)
            yield slice(start, end), path[: depth + end - start]

    def ancestors(self, distances: Sequence[int]) -> np.ndarray:
        """[distances, tokens]: the token so far before each in its sequences, or -1."""
        wanted = self.depths - np.array(distances)[:, None]
        found = [path[wanted[:, own].clip(min=0)] for own, path in self.paths()]
        return np.where(wanted < 0, -1, np.concatenate(found, axis=1))

    def table(self, make: Callable[..., _Table], *details: Hashable) -> _Table:
        """`make(self, *details)`, which is called once: a kernel's table serves every layer, forward and backward."""
        if (key := (make, details)) not in self._tables:
            self._tables[key] = make(self, *details)
        return self._tables[key]


def keys_of(sequence: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """What sequences are compared by: their ids, but for an image's tokens, which have its digest."""
    if not (images := images_in(sequence)):
        return sequence[0]
    keys = sequence[0].astype(np.int64)
    for start, end, image in images:
        keys[start:end] = 1 << 62 | int(image.digest[:15], 16)
    return keys


def tree_order(sequences: Sequence[np.ndarray], longest: int) -> list[int]:
    """An order in which each sequence shares the most with the one before it. Those over `longest` come last."""
    keys = [(len(ids) > longest, ids.astype(">u8").tobytes()) for ids in sequences]
    return sorted(range(len(keys)), key=keys.__getitem__)


def shared_lengths(sequences: Sequence[np.ndarray], longest: int) -> np.ndarray:
    """How many tokens each sequence takes from the one before it. One of more than `longest` tokens shares none."""
    pairs = pairwise(sequences)
    lengths = np.array([0, *(shared_length(*pair) * (max(map(len, pair)) <= longest) for pair in pairs)])
    return np.where(lengths < SHORTEST_PREFIX, 0, lengths)


def build_tree(sequences: Sequence[np.ndarray], longest: int) -> tuple[PrefixTree, list[np.ndarray]]:
    """The tree, and where each sequence's tokens lie in it.

    The values are only compared, so a token that stands for more than its id may be given a value of its own.
    """
    order = tree_order(sequences, longest)
    places = [np.empty(0, dtype=np.int64)] * len(sequences)
    path, total = places[0], 0
    follows: dict[int, int] = {}  # by a node's first token, the token before it in its sequences
    for index, shared in zip(
        order, shared_lengths([sequences[i] for i in order], longest).tolist(), strict=True
    ):
        own = len(sequences[index]) - shared
        if own and not shared:
            follows[total] = -1
        elif own and (fork := int(path[shared - 1])) != total - 1:
            follows[total] = fork
            follows.setdefault(fork + 1, fork)
        places[index] = path = np.concatenate([path[:shared], np.arange(total, total + own)])
        total += own
    starts = sorted(follows)
    parents = np.searchsorted(starts, [follows[start] for start in starts], side="right") - 1
    return PrefixTree(np.array([*starts, total]), parents), places
