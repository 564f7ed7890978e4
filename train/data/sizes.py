"""The size of a step, which depends on the data alone, and the limits on a rank's passes through it."""

from dataclasses import dataclass

import numpy as np

from loftshard.base.distributed import World
from loftshard.data.settings import USUAL_SEQ_LEN
from loftshard.data.tokenize.store import TokenizedData
from loftshard.model.memory_estimate import default_micro_batch_size, split_batch
from train.data.order import USUAL_ROWS
from train.settings import JobSettings, TrainSettings

# In an epoch. Packing gives way to reach the first, and the number of rows to reach the second.
_ENOUGH_STEPS, _FEWEST_STEPS = 100, 32


@dataclass(frozen=True)
class BatchSize:
    """A step's rows are packed to `packed_len` tokens or, of pairs, twice that. A longer example is a row."""

    rows: int
    packed_len: int

    @classmethod
    def usual(cls, settings: JobSettings, data: TokenizedData, rows: int) -> "BatchSize":
        return cls(rows, settings.dataset.seq_len or min(USUAL_SEQ_LEN, data.counts.seq_len))

    @classmethod
    def for_training(cls, settings: TrainSettings, data: TokenizedData) -> "BatchSize":
        """The default depends on the data alone. A small data set is packed less, and a tiny one gets fewer rows."""
        usual = cls.usual(settings, data, settings.batch_size or USUAL_ROWS)
        if settings.batch_size:
            return usual
        sides = data.counts.sequences_per_example
        tokens = int(np.minimum(data.slot_lengths, sides * usual.packed_len).sum()) // sides
        rows = next(
            rows
            for rows in (USUAL_ROWS, 4, 2, 1)
            if data.counts.examples >= rows * _FEWEST_STEPS or rows == 1
        )
        return cls(rows, min(max(tokens // (rows * _ENOUGH_STEPS), 1), usual.packed_len))


@dataclass(frozen=True)
class Passes:
    """The limits on a rank's forward passes over a data set."""

    rows: int
    tokens: int  # with padding
    longest: int  # of one sequence
    accumulates: bool  # whether a step may take several

    @classmethod
    def of(
        cls, settings: JobSettings, world: World, data: TokenizedData, size: BatchSize, scale: int = 1
    ) -> "Passes":
        """The default pass is `scale` times as large as usual, within a rank's share of the step."""
        sides, longest = (
            data.counts.sequences_per_example,
            max(size.packed_len, int(data.needed_lengths.max())),
        )
        row_len, widest, given = sides * size.packed_len, sides * longest, settings.ranks.micro_batch_size
        # Each pass dequantizes the whole model, so even on CPU short rows share one.
        on_cpu = BatchSize.usual(settings, data, 1).packed_len // size.packed_len or 1
        rows = given or scale * (on_cpu if world.device.type == "cpu" else default_micro_batch_size(row_len))
        tokens = rows * widest if given else max(rows * row_len, widest)
        if data.counts.split_chats:  # Such a row may become several.
            return cls(rows, tokens, longest, True)
        rows, _ = split_batch(size.rows, rows, world.world_size)
        tokens = min(tokens, rows * widest)
        return cls(rows, tokens, longest, tokens // widest * world.world_size < size.rows)
