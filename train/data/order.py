"""Which examples each step trains on. A step is a function of its index, so resuming needs no state."""

import math
from collections.abc import Iterator

import numpy as np

from loftshard.data.tokenize.store import TokenizedData
from train.data.packing import RowPlan, plan_rows

USUAL_ROWS = 8  # in a step
_SURVEYED_STEPS, _SURVEYED_TOKENS = 16, 2**21


class Order:
    """`batch_size` counts rows over all ranks. A step's rows depend on no rank, world size or micro-batch.

    `seq_len` is the length that rows are packed to. A longer example has a row to itself.
    A preference pair is one example, so it is never parted. A row of pairs holds twice `seq_len` tokens.
    A prompt to sample completions of is a row, whatever its length.
    """

    def __init__(
        self,
        data: TokenizedData,
        *,
        seq_len: int,
        batch_size: int,
        packing: bool,
        seed: int,
        shuffle: bool = True,
    ) -> None:
        self.data = data
        self._batch_size = batch_size
        self._packing, self._fills_rows = packing, packing and not data.counts.prompts
        self._seed = seed
        self._shuffle = shuffle
        self._row_len = data.counts.sequences_per_example * seq_len
        self._sizes = np.minimum(data.slot_lengths, self._row_len)
        self._plan = (
            plan_rows(self._sizes, self._row_len)
            if self._fills_rows
            else RowPlan(self._sizes, np.arange(len(self._sizes) + 1))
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

    def surveyed(self) -> Iterator[int]:
        """A few steps that stand for the first epoch."""
        tokens, count = self.data.counts.tokens / self.steps_per_epoch, self.steps_per_epoch
        wanted = min(math.ceil(_SURVEYED_TOKENS / tokens), _SURVEYED_STEPS, count)
        return (index * count // wanted for index in range(wanted))

    def _epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The example in each slot of the plan, and the order of the rows."""
        if self._current is None or self._current[0] != epoch:
            # Unlike `Generator`, RandomState promises the same stream in every version of NumPy.
            random = np.random.RandomState([self._seed % 2**32, (self._seed >> 32) % 2**32, epoch % 2**32])
            arrange = random.permutation if self._shuffle else np.arange
            order = arrange(self.rows_per_epoch)
            examples = np.arange(len(self._sizes))
            if self._fills_rows:
                drawn = arrange(len(self._sizes))
                drawn = drawn[np.argsort(self._sizes[drawn], kind="stable")]
                examples[np.argsort(self._plan.slot_lengths, kind="stable")] = drawn
            self._current = (epoch, self.data.epoch(epoch)[examples], order)
        return self._current[1:]
