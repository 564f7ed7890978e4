"""Sources by weight: which of their examples each epoch takes.

A source of weight 2.3 is there three times, and an epoch takes 30% of the third copy. It takes every so-manyth example
in order of length, one further on than the last epoch did. So all get their turn equally often, and every epoch has
nearly the same lengths, which lets one packing plan, and one number of steps, serve them all.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Share:
    """An epoch has `slots` places for these examples."""

    examples: np.ndarray  # shortest first, unless all are taken
    slots: int
    phase: int = 0

    def taken(self, epoch: int) -> np.ndarray:
        return self._at((self.phase + epoch * self.slots) % len(self.examples))

    def longest(self) -> np.ndarray:
        """That each place gets in any epoch."""
        return self._at(len(self.examples) - 1)

    def _at(self, phase: int) -> np.ndarray:
        return self.examples[(np.arange(self.slots) * len(self.examples) + phase) // self.slots]


@dataclass(frozen=True)
class Mix:
    shares: tuple[Share, ...]

    @classmethod
    def of(cls, lengths: np.ndarray, weight: float, seed: int) -> Self:
        """For the `copies` of one source, whose examples have these lengths."""
        if not (total := len(lengths)):
            return cls(())
        wholes, rest = divmod(_count(total, weight), total)
        # Unlike `Generator`, RandomState promises the same stream in every version of NumPy.
        random = np.random.RandomState(seed)
        drawn = random.permutation(total)
        drawn = drawn[np.argsort(lengths[drawn], kind="stable")]
        shares = (
            Share(np.arange(wholes * total), wholes * total),
            Share(wholes * total + drawn, rest, int(random.randint(total))),
        )
        return cls(tuple(share for share in shares if share.slots))

    @classmethod
    def joined(cls, parts: Iterable[tuple["Mix | None", int]]) -> Self:
        """Of data sets that follow each other, from each one's mix and number of examples."""
        shares, first = [], 0
        for mix, total in parts:
            own = mix.shares if mix else [Share(np.arange(total), total)] * bool(total)
            shares += [replace(share, examples=first + share.examples) for share in own]
            first += total
        return cls(tuple(shares))

    def epoch(self, number: int) -> np.ndarray:
        return _joined(share.taken(number) for share in self.shares)

    def longest(self) -> np.ndarray:
        return _joined(share.longest() for share in self.shares)

    @property
    def turns(self) -> int:
        """The epochs within which every example is taken."""
        return max((math.ceil(len(share.examples) / share.slots) for share in self.shares), default=1)


def copies(total: int, weight: float) -> int:
    """How often a source of so many examples has to be there."""
    return math.ceil(_count(total, weight) / total) if total else 0


def _count(total: int, weight: float) -> int:
    return max(round(weight * total), 1)


def _joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *parts])
