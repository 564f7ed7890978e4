"""Which examples each step trains on. A step is a function of its index, so resuming needs no state."""

import math
from typing import NamedTuple

import numpy as np

from loftshard.data.batch import MicroBatch, Step, collate, filler
from loftshard.data.record import Tokens
from loftshard.data.tokenize.store import TokenizedData
from train.data.packing import RowPlan, plan_rows


class _Row(NamedTuple):
    tokens: int
    examples: list[int]
    sequences: list[Tokens] | None = None  # where it has only some of its one example's


class Sampler:
    """`batch_size` counts rows over all ranks. A step's rows depend on no rank, world size or micro-batch.

    `seq_len` is the length that rows are packed to. A longer example has a row to itself, and a pass of such rows
    has fewer than `micro_batch_size`, to stay within `micro_batch_tokens`.
    A preference pair is one example, so it is never parted. A row of pairs holds twice `seq_len` tokens.
    A chat whose sequences do not fit one row still counts as one. They all go in its step, over several passes.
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
    ) -> None:
        if min(batch_size, micro_batch_size) < 1 or not 0 <= process_rank < world_size:
            raise ValueError("Batch sizes must be positive, and process_rank below world_size.")
        self.data = data
        self._batch_size = batch_size
        self._micro_batch_size = micro_batch_size
        self._micro_batch_tokens = micro_batch_tokens
        self._packing = packing
        self._seed = seed
        self._process_rank = process_rank
        self._world_size = world_size
        self._shuffle = shuffle
        self._row_len = data.counts.sequences_per_example * seq_len
        self._sizes = np.minimum(data.lengths, self._row_len)
        self._plan = (
            plan_rows(self._sizes, self._row_len)
            if packing
            else RowPlan(self._sizes, np.arange(len(data) + 1))
        )
        self._current: tuple[int, np.ndarray, np.ndarray] | None = None
        self.rows_per_epoch = self._plan.rows
        self.steps_per_epoch = math.ceil(self.rows_per_epoch / batch_size)

    def rows(self, index: int) -> list[np.ndarray]:
        """The examples in each row of step `index` (from 0), over all ranks."""
        if index < 0:
            raise IndexError(f"There is no step {index}.")
        epoch, step = divmod(index, self.steps_per_epoch)
        examples, order = self._epoch(epoch)
        starts = self._plan.starts
        chosen = order[step * self._batch_size : (step + 1) * self._batch_size]
        return [examples[starts[row] : starts[row + 1]] for row in chosen]

    def step(self, index: int) -> Step:
        planned = self.rows(index)
        # Assigned round-robin in this order, ranks get equal work and a micro-batch gets similar lengths.
        rows = sorted((row for each in planned for row in self._laid_out(each)), key=lambda row: -row.tokens)
        # Every forward and backward all-gathers parameters, so all ranks must make equally many.
        shares, start = [], 0
        while start < len(rows):
            end = start + self._world_size * self._rows_in_a_pass(rows[start])
            shares.append(rows[start:end][self._process_rank :: self._world_size])
            start = end
        examples = np.concatenate(planned)
        return Step(
            micro_batches=tuple(self._collated(share) if share else filler() for share in shares),
            label_count=int(self.data.label_counts[examples].sum()),
            token_count=int(self.data.lengths[examples].sum()),
            example_count=len(examples),
        )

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
        sequences, side_labels = [], []
        for row in rows:
            examples = [] if row.sequences else list(map(self.data.example, row.examples))
            sides = [side for each in examples for side in (each.sequences, each.rejected)]
            sequences.append(row.sequences or [each for side in sides for each in side])
            if self.data.counts.pairs:
                side_labels += [sum(int(each.supervised.sum()) for each in side) for side in sides]
        if not self._packing:  # Even a pair's sequences may not share a row.
            sequences = [[each] for row in sequences for each in row]
        return collate(sequences, [example for row in rows for example in row.examples], side_labels)

    def _epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The example in each slot of the plan, and the order of the rows."""
        if self._current is None or self._current[0] != epoch:
            # Unlike `Generator`, RandomState promises the same stream in every version of NumPy.
            random = np.random.RandomState([self._seed % 2**32, (self._seed >> 32) % 2**32, epoch % 2**32])
            arrange = random.permutation if self._shuffle else np.arange
            order = arrange(self.rows_per_epoch)
            examples = np.arange(len(self.data))
            if self._packing:
                drawn = arrange(len(self.data))
                drawn = drawn[np.argsort(self._sizes[drawn], kind="stable")]
                examples[np.argsort(self._plan.slot_lengths, kind="stable")] = drawn
            self._current = (epoch, examples, order)
        return self._current[1:]
