"""How a job's data is batched: the size of a step and of a pass, and whether sequence packing is safe."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from loftshard.base.console import note
from loftshard.base.distributed import World
from loftshard.base.float64 import in_float64
from loftshard.data.batch import MicroBatch
from loftshard.data.settings import USUAL_SEQ_LEN
from loftshard.data.tokenize.store import TokenizedData
from loftshard.hf.text_config import TextConfig
from loftshard.model.isolation import probe_isolation
from loftshard.model.memory_estimate import default_micro_batch_size, split_batch
from loftshard.objectives.objective import Objective
from train.data.sampler import Sampler
from train.settings import JobSettings, TrainSettings
from train.zero.config import zero_config
from train.zero.engine import Engine
from train.zero.partitions import Partitions

_USUAL_ROWS = 8
# In an epoch. Packing gives way to reach the first, and the number of rows to reach the second.
_ENOUGH_STEPS, _FEWEST_STEPS = 100, 32


@dataclass
class Batches:
    """The first `steps` steps of a data set, and the objective that scores them."""

    objective: Objective
    sampler: Sampler
    steps: int
    held_out: bool = False

    def __post_init__(self) -> None:
        # The objective's scores of each example under the model as the run starts. `train/reference.py` fills them in.
        self.reference = np.full((len(self.sampler.data), self.objective.reference_width), np.nan, np.float32)

    def terms(self, logprobs: Tensor, batch: MicroBatch) -> dict[str, Tensor]:
        return self.objective.terms(logprobs, batch, self.reference[batch.examples])


def summed(micro_batches: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Each term's sum over a step's micro-batches, in float64."""
    return {
        name: in_float64(torch.stack([each[name] for each in micro_batches])).sum()
        for name in micro_batches[0]
    }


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
        usual = cls.usual(settings, data, settings.batch_size or _USUAL_ROWS)
        if settings.batch_size:
            return usual
        sides = data.counts.sequences_per_example
        tokens = int(np.minimum(data.lengths, sides * usual.packed_len).sum()) // sides
        rows = next(rows for rows in (_USUAL_ROWS, 4, 2, 1) if len(data) >= rows * _FEWEST_STEPS or rows == 1)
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


@dataclass(frozen=True)
class Batching:
    settings: JobSettings
    world: World
    packing: bool
    scale: int = 1  # of the default pass

    @classmethod
    def choose(cls, settings: JobSettings, partitions: Partitions, data: TokenizedData) -> "Batching":
        """Every rank calls this. No engine may be running."""
        row_len = settings.objective.row_len(BatchSize.usual(settings, data, 1).packed_len)
        return cls(
            settings, partitions.world, settings.dataset.packing and _packing_is_safe(partitions, row_len)
        )

    def sample(self, data: TokenizedData, rows: int) -> Sampler:
        """Its first step is a fair sample of the data, the same at any world size."""
        return self.sampler(data, BatchSize.usual(self.settings, data, rows), seed=0)

    def in_order(self, data: TokenizedData) -> Sampler:
        """For one pass over the data, with about one micro-batch on each rank in a step."""
        size = BatchSize.usual(self.settings, data, sys.maxsize)
        rows = Passes.of(self.settings, self.world, data, size, self.scale).rows * self.world.world_size
        return self.sampler(data, replace(size, rows=rows), seed=0, shuffle=False)

    def sampler(self, data: TokenizedData, size: BatchSize, seed: int, shuffle: bool = True) -> Sampler:
        passes = Passes.of(self.settings, self.world, data, size, self.scale)
        return Sampler(
            data,
            seq_len=size.packed_len,
            batch_size=size.rows,
            micro_batch_size=passes.rows,
            micro_batch_tokens=passes.tokens,
            packing=self.packing,
            seed=seed,
            process_rank=self.world.process_rank,
            world_size=self.world.world_size,
            shuffle=shuffle,
        )


def _packing_is_safe(partitions: Partitions, row_len: int) -> bool:
    """Run the model once, to see that nothing leaks from one packed example into the next."""
    model, world = partitions.model, partitions.world
    # An engine of its own, so that this pass is not in the trace by which ZeRO-3 prefetches in training.
    bf16 = model.options.dtype is torch.bfloat16
    engine = Engine(partitions, zero_config(partitions.folder.manifest, bf16=bf16))
    with engine.evaluating() as forward:
        vocab_size = model.causal_lm.get_input_embeddings().num_embeddings
        reason = probe_isolation(lambda batch: forward(batch, states_only=True), vocab_size)
    engine.close()
    chunk = TextConfig.of(model.config).attention_chunk_size
    if chunk and chunk < row_len:
        reason = f"it attends within chunks of {chunk:,} tokens, which it counts from the start of a row"
    reason = model.leak or reason
    leaks = world.sum(reason is not None)[0] > 0
    if leaks and world.is_main:
        reason = reason or "another rank saw one example affect the next"
        note(f"Sequence packing is off, because this model does not keep packed examples apart: {reason}.")
    return not leaks
