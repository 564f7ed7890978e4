"""Sequence packing by first-fit decreasing, computed on the histogram of lengths.

The plan says only how long each example in each row is. Its cost depends on the number of distinct
lengths, not of examples, and an epoch may fill a slot with any example of that length: the rows
change from epoch to epoch, but their number does not.
"""

import bisect
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class RowPlan:
    """Row r is the slots `starts[r]:starts[r + 1]`, and slot s takes an example of `slot_lengths[s]`."""

    slot_lengths: np.ndarray
    starts: np.ndarray

    @property
    def rows(self) -> int:
        return len(self.starts) - 1


def plan_rows(lengths: np.ndarray, seq_len: int) -> RowPlan:
    distinct, counts = np.unique(lengths, return_counts=True)
    available: list[int] = distinct.tolist()
    if available[-1] > seq_len:
        raise ValueError(f"An example of {available[-1]} tokens does not fit in {seq_len}.")
    left = dict(zip(available, counts.tolist(), strict=True))
    slots, sizes, repeats = [], [], []
    while available:
        row = _fullest_row(available, left, seq_len)
        times = min(left[length] // count for length, count in row.items())
        for length, count in row.items():
            left[length] -= count * times
            if not left[length]:
                del available[bisect.bisect_left(available, length)]
        pattern = np.repeat(np.array(list(row), dtype=lengths.dtype), list(row.values()))
        slots.append(np.tile(pattern, times))
        sizes.append(len(pattern))
        repeats.append(times)
    return RowPlan(np.concatenate(slots), np.concatenate([[0], np.cumsum(np.repeat(sizes, repeats))]))


def _fullest_row(available: list[int], left: dict[int, int], room: int) -> dict[int, int]:
    """How many examples of each length go in the next row: always the longest that still fits."""
    row = {}
    index = len(available)
    while (index := bisect.bisect_right(available, room, hi=index) - 1) >= 0:
        length = available[index]
        row[length] = min(left[length], room // length)
        room -= length * row[length]
    return row
