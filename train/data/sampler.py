"""A rank's micro-batches for each step: in rows or, where that is quicker, as prefix trees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from loftshard.data.batch import MicroBatch, Step, collate, collate_tree, filler
from loftshard.data.record import Tokens
from loftshard.data.tokenize.store import TokenizedData
from train.data.order import Order
from train.data.prefixes import Branches, Unit, side_labels, step_time


class _Row(NamedTuple):
    tokens: int
    examples: list[int]
    sequences: list[Tokens] | None = None  # where it has only some of its one example's


@dataclass
class Forecast:
    """What the surveyed steps come to, over all ranks."""

    tokens: int = 0
    computed: int = 0
    time: int = 0  # in tokens
    largest_tree: int = 0


class Sampler(Order):
    """A pass has `micro_batch_size` rows, or fewer long ones, to stay within `micro_batch_tokens`.

    A chat whose sequences do not fit one row still counts as one. They all go in its step, over several passes.
    Sequences of up to `shares_up_to` tokens may share prefixes, in passes that compute up to `tree_tokens`.
    `read_ahead` is shown the micro-batches of each step that is asked for, and of the step after it.
    """

    def __init__(
        self,
        data: TokenizedData,
        *,
        seq_len: int,
        batch_size: int,
        micro_batch_size: int,
        packing: bool,
        seed: int,
        process_rank: int,
        world_size: int,
        shuffle: bool = True,
        micro_batch_tokens: int | None = None,
        shares_up_to: int = 0,
        tree_tokens: int | None = None,
        read_ahead: Callable[[Sequence[MicroBatch]], None] | None = None,
    ) -> None:
        if min(batch_size, micro_batch_size) < 1 or not 0 <= process_rank < world_size:
            raise ValueError("Batch sizes must be positive, and process_rank below world_size.")
        super().__init__(
            data, seq_len=seq_len, batch_size=batch_size, packing=packing, seed=seed, shuffle=shuffle
        )
        self._micro_batch_size = micro_batch_size
        self._micro_batch_tokens = micro_batch_tokens
        self._process_rank = process_rank
        self._world_size = world_size
        self.shares_up_to = shares_up_to
        self.tree_tokens = tree_tokens or micro_batch_size * self._row_len
        self._read_ahead = read_ahead
        self._prepared: dict[int, Step] = {}

    def prepare(self, index: int) -> None:
        """Make a step ahead of its use, while the GPU is busy with the one before."""
        self._prepared = {index: self.step(index)}

    def step(self, index: int) -> Step:
        if step := self._prepared.pop(index, None):
            return step
        step = self._made(index)
        if self._read_ahead:
            self._read_ahead(step.micro_batches + self._made(index + 1).micro_batches)
        return step

    def _made(self, index: int) -> Step:
        planned = self.rows(index)
        examples, passes = np.concatenate(planned), self._passes(planned)
        own = slice(self._process_rank, None, self._world_size)
        branches = Branches(self.data, examples, self.shares_up_to) if self.shares_up_to else None
        # Every forward and backward all-gathers parameters, so all ranks must make equally many.
        if branches and (
            trees := branches.divided(self.tree_tokens, self._world_size, self._busiest(passes))
        ):
            batches = [self._as_tree(units) for units in trees.passes[own]]
            batches += [filler()] * (len(trees.passes[:: self._world_size]) - len(batches))
        else:
            batches = [self._collated(rows[own]) if rows[own] else filler() for rows in passes]
        return Step(
            micro_batches=tuple(batches),
            label_count=int(self.data.label_counts[examples].sum()),
            token_count=int(self.data.lengths[examples].sum()),
            example_count=len(examples),
        )

    def all_of(self, data: TokenizedData) -> Step:
        """One step of other data, within the same limits on a pass."""
        step = Sampler(
            data,
            seq_len=self._row_len // data.counts.sequences_per_example,
            batch_size=len(data),
            micro_batch_size=self._micro_batch_size,
            packing=self._packing,
            seed=0,
            process_rank=self._process_rank,
            world_size=self._world_size,
            shuffle=False,
            micro_batch_tokens=self._micro_batch_tokens,
            shares_up_to=self.shares_up_to,
            tree_tokens=self.tree_tokens,
        ).step(0)
        if self._read_ahead:
            self._read_ahead(step.micro_batches)
        return step

    def forecast(self, budgets: Sequence[int]) -> list[Forecast]:
        """For each of these values of `tree_tokens`."""
        forecasts = [Forecast() for _ in budgets]
        for planned in map(self.rows, self.surveyed()):
            branches = Branches(self.data, np.concatenate(planned), self.shares_up_to)
            row_sizes = self._busiest(self._passes(planned))
            for forecast, budget in zip(forecasts, budgets, strict=True):
                trees = branches.divided(budget, self._world_size, row_sizes)
                forecast.tokens += branches.tokens
                forecast.computed += trees.computed if trees else branches.tokens
                forecast.time += step_time(trees.sizes[:: self._world_size] if trees else row_sizes)
                forecast.largest_tree = max(forecast.largest_tree, trees.sizes[0] if trees else 0)
        return forecasts

    def _passes(self, planned: list[np.ndarray]) -> list[list[_Row]]:
        """Each pass's rows, over all ranks."""
        # Assigned round-robin in this order, ranks get equal work and a micro-batch gets similar lengths.
        rows = sorted((row for each in planned for row in self._laid_out(each)), key=lambda row: -row.tokens)
        passes, start = [], 0
        while start < len(rows):
            end = start + self._world_size * self._rows_in_a_pass(rows[start])
            passes.append(rows[start:end])
            start = end
        return passes

    def _busiest(self, passes: list[list[_Row]]) -> list[int]:
        return [sum(row.tokens for row in rows[:: self._world_size]) for rows in passes]

    def _rows_in_a_pass(self, longest: _Row) -> int:
        if not self._micro_batch_tokens:
            return self._micro_batch_size
        # Without packing, a pair's sides are padded to the longer.
        width = longest.tokens * (1 if self._packing else self.data.counts.sequences_per_example)
        return min(max(self._micro_batch_tokens // width, 1), self._micro_batch_size)

    def _laid_out(self, examples: np.ndarray) -> list[_Row]:
        """A planned row as it is, or a chat's sequences in as many rows as they need."""
        data, tokens = self.data, int(self.data.lengths[examples].sum())
        fits = tokens <= self._row_len if self._packing else data.sequence_counts[examples[0]] == 1
        if fits or data.counts.pairs or data.sequence_counts[examples[0]] == 1:
            return [_Row(tokens, examples.tolist())]
        rows: list[list[Tokens]] = []
        rooms: list[int] = []
        for sequence in sorted(data.sequences(examples[0]), key=lambda each: -len(each.ids)):
            fitting = (n for n, room in enumerate(rooms) if self._packing and room >= len(sequence.ids))
            if (row := next(fitting, len(rows))) == len(rows):
                rows.append([])
                rooms.append(self._row_len)
            rows[row].append(sequence)
            rooms[row] -= len(sequence.ids)
        return [
            _Row(self._row_len - room, examples.tolist(), row) for row, room in zip(rows, rooms, strict=True)
        ]

    def _collated(self, rows: list[_Row]) -> MicroBatch:
        sequences, labels = [], []
        for row in rows:
            examples = [] if row.sequences else list(map(self.data.example, row.examples))
            sequences.append(
                row.sequences or [s for each in examples for s in each.sequences + each.rejected]
            )
            if self.data.counts.pairs:
                labels += [count for each in examples for count in side_labels(each)]
        if not self._packing:  # Even a pair's sequences may not share a row.
            sequences = [[each] for row in sequences for each in row]
        return collate(sequences, [example for row in rows for example in row.examples], labels)

    def _as_tree(self, units: list[Unit]) -> MicroBatch:
        return collate_tree(
            [each for unit in units for each in unit.sequences],
            [unit.example for unit in units],
            [count for unit in units for count in unit.side_labels],
            self.shares_up_to,
        )
