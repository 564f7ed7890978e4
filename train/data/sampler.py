"""Which examples each step trains on. A step is a function of its index, so resuming needs no state."""

import math

import numpy as np

from loftshard.data.batch import MicroBatch, Step, collate, filler
from loftshard.data.tokenize.store import TokenizedData
from train.data.packing import RowPlan, plan_rows


class Sampler:
    """`batch_size` counts rows over all ranks. A step's rows depend on no rank, world size or micro-batch.

    A preference pair is one example, so it is never parted. A row of pairs holds twice `seq_len` tokens.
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
    ) -> None:
        if min(batch_size, micro_batch_size) < 1 or not 0 <= process_rank < world_size:
            raise ValueError("Batch sizes must be positive, and process_rank below world_size.")
        self.data = data
        self._batch_size = batch_size
        self._micro_batch_size = micro_batch_size
        self._packing = packing
        self._seed = seed
        self._process_rank = process_rank
        self._world_size = world_size
        self._shuffle = shuffle
        unpacked = None if packing else RowPlan(data.lengths, np.arange(len(data) + 1))
        self._plan = unpacked or plan_rows(data.lengths, data.counts.sequences_per_example * seq_len)
        self._current: tuple[int, np.ndarray, np.ndarray] | None = None
        self.rows_per_epoch = self._plan.rows
        self.steps_per_epoch = math.ceil(self.rows_per_epoch / batch_size)

    def rows(self, index: int) -> list[np.ndarray]:
        """The examples in each row of step `index` (from 0), over all ranks, longest row first."""
        if index < 0:
            raise IndexError(f"There is no step {index}.")
        epoch, step = divmod(index, self.steps_per_epoch)
        examples, order = self._epoch(epoch)
        starts = self._plan.starts
        chosen = order[step * self._batch_size : (step + 1) * self._batch_size]
        rows = [examples[starts[row] : starts[row + 1]] for row in chosen]
        # Assigned round-robin in this order, ranks get equal work and a micro-batch gets similar lengths.
        return sorted(rows, key=lambda row: -int(self.data.lengths[row].sum()))

    def step(self, index: int) -> Step:
        rows, size = self.rows(index), self._micro_batch_size
        own = rows[self._process_rank :: self._world_size]
        # Every forward and backward all-gathers parameters, so all ranks must make equally many.
        passes = math.ceil(len(rows) / (self._world_size * size))
        shares = [own[number * size : (number + 1) * size] for number in range(passes)]
        examples = np.concatenate(rows)
        return Step(
            micro_batches=tuple(self._collated(share) if share else filler() for share in shares),
            label_count=int(self.data.label_counts[examples].sum()),
            token_count=int(self.data.lengths[examples].sum()),
            example_count=len(examples),
        )

    def _collated(self, rows: list[np.ndarray]) -> MicroBatch:
        sequences = [[each for example in row for each in self.data.sequences(example)] for row in rows]
        if not self._packing:  # Even a pair's two sequences may not share a row.
            sequences = [[each] for row in sequences for each in row]
        return collate(sequences, np.concatenate(rows).tolist())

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
                drawn = drawn[np.argsort(self.data.lengths[drawn], kind="stable")]
                examples[np.argsort(self._plan.slot_lengths, kind="stable")] = drawn
            self._current = (epoch, examples, order)
        return self._current[1:]
