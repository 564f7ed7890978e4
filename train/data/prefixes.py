"""Divide a step's sequences among passes, so that those with a prefix in common meet in one.

The sequences are put in the order of their prefix tree, and a pass is a run of them. Each cut repeats one prefix.
Every rank works this out for the whole step, so they agree with no message.
"""

import bisect
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from loftshard.data.prefix_tree import keys_of, shared_lengths, tree_order
from loftshard.data.record import Tokens
from loftshard.data.tokenize.encode import Encoded
from loftshard.data.tokenize.store import TokenizedData
from loftshard.format.layout import round_up

# These are rough estimates for Llama-3-8B. They decide only speed.
_PASS_TOKENS = 256  # what a pass costs besides its tokens
_EVEN_DEPTH = 7000  # where a token's attention costs as much as the rest of it
_TREE_ATTENTION = 1.5  # Triton's time over cuDNN's
_LEAST_SAVING = 0.03
# A branch takes the memory of so many tokens at least: a chunk of the gated delta rule.
_SHORTEST_BRANCH = 32


class Unit(NamedTuple):
    """What one pass must hold whole: a sequence, or all of a preference pair."""

    example: int
    sequences: list[Tokens]
    side_labels: list[int]


@dataclass(frozen=True)
class Division:
    passes: list[list[Unit]]  # of all ranks, the largest first
    sizes: list[int]  # of those, in tokens
    computed: int  # tokens


def step_time(sizes: Sequence[int]) -> int:
    """In tokens, of passes that have these sizes on the busiest rank."""
    return sum(sizes) + _PASS_TOKENS * len(sizes)


class Branches:
    """The sequences of some examples. Those of more than `longest` tokens share nothing."""

    def __init__(self, data: TokenizedData, examples: Iterable[int], longest: int) -> None:
        units = [unit for example in examples for unit in _units(data, int(example))]
        owners = [index for index, unit in enumerate(units) for _ in unit.sequences]
        sequences = [keys_of(each) for unit in units for each in unit.sequences]
        by_unit: dict[int, list[np.ndarray]] = {}
        for index in tree_order(sequences, longest):
            by_unit.setdefault(owners[index], []).append(sequences[index])
        self._units = [units[index] for index in by_unit]
        chain = [ids for own in by_unit.values() for ids in own]
        lengths, shared = np.array([len(ids) for ids in chain]), shared_lengths(chain, longest)
        starts = np.cumsum([0, *map(len, by_unit.values())])
        charged = np.clip(lengths - shared, np.minimum(lengths, _SHORTEST_BRANCH), None)
        # By unit: the size of all before it, and what it adds to that where it starts a pass.
        self._before: list[int] = np.concatenate([[0], np.cumsum(charged)])[starts].tolist()
        self._repeated: list[int] = (lengths - charged)[starts[:-1]].tolist()
        self._shared_at_start = shared[starts[:-1]]
        self.tokens, self._distinct = int(lengths.sum()), int((lengths - shared).sum())
        self._depths = _mean_depth(np.zeros_like(shared), lengths), _mean_depth(shared, lengths)

    def divided(self, budget: int, world_size: int, row_sizes: Sequence[int]) -> Division | None:
        """Passes of at most `budget` tokens; or None, if rows would do as well.

        Those would take passes of `row_sizes` on the busiest rank. The division never takes more passes than that.
        """
        if self._distinct > (1 - _LEAST_SAVING) * self.tokens:
            return None
        ways = [self._thriftiest(budget), *([self._evenest(budget, world_size)] if world_size > 1 else [])]
        divisions = [self._division(cuts) for cuts in ways if len(cuts) - 1 <= len(row_sizes) * world_size]
        if not divisions:
            return None
        best = min(divisions, key=lambda each: step_time(each.sizes[::world_size]))
        as_rows = step_time(row_sizes) * (1 + self._depths[0] / _EVEN_DEPTH)
        as_trees = step_time(best.sizes[::world_size]) * (1 + _TREE_ATTENTION * self._depths[1] / _EVEN_DEPTH)
        return best if as_trees < as_rows and best.computed <= (1 - _LEAST_SAVING) * self.tokens else None

    def _size(self, start: int, end: int) -> int:
        return self._repeated[start] + self._before[end] - self._before[start]

    def _division(self, cuts: list[int]) -> Division:
        runs = sorted(pairwise(cuts), key=lambda run: -self._size(*run))
        computed = self._distinct + int(self._shared_at_start[cuts[:-1]].sum())
        return Division(
            [self._units[slice(*run)] for run in runs], [self._size(*run) for run in runs], computed
        )

    def _thriftiest(self, budget: int) -> list[int]:
        """The cuts that cost the least in all: a shortest path, with a sliding minimum over each pass's start."""
        cost, came_from = 0, [0]
        starts: deque[tuple[int, int]] = deque()  # with their costs, which ascend
        for end in range(1, len(self._units) + 1):
            cost += self._repeated[end - 1] + _PASS_TOKENS
            while starts and starts[-1][1] >= cost:
                starts.pop()
            starts.append((end - 1, cost))
            while len(starts) > 1 and self._size(starts[0][0], end) > budget:
                starts.popleft()
            start, cost = starts[0]
            came_from.append(start)
        cuts = [len(self._units)]
        while cuts[-1]:
            cuts.append(came_from[cuts[-1]])
        return cuts[::-1]

    def _evenest(self, budget: int, world_size: int) -> list[int]:
        """The cuts that make the largest pass the smallest, with as few passes on each rank as can be."""
        count = round_up(len(self._filled(budget)) - 1, world_size)
        sizes = range(self._before[-1] // count, budget)
        least = bisect.bisect_left(sizes, True, key=lambda size: len(self._filled(size)) - 1 <= count)
        return self._filled(min(sizes.start + least, budget))

    def _filled(self, size: int) -> list[int]:
        cuts = [0]
        while (start := cuts[-1]) < len(self._units):
            end = bisect.bisect_right(self._before, self._before[start] + size - self._repeated[start]) - 1
            cuts.append(max(end, start + 1))
        return cuts


def side_labels(pair: Encoded) -> list[int]:
    return [sum(int(each.supervised.sum()) for each in side) for side in (pair.sequences, pair.rejected)]


def _units(data: TokenizedData, index: int) -> list[Unit]:
    example = data.example(index)
    if not data.counts.pairs:
        return [Unit(index, [each], []) for each in example.sequences]
    return [Unit(index, example.sequences + example.rejected, side_labels(example))]


def _mean_depth(starts: np.ndarray, ends: np.ndarray) -> float:
    return float(np.average((starts + ends) / 2, weights=ends - starts))
