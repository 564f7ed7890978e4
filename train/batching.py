"""How a job's data is batched on this rank: the micro-batch size, and whether sequence packing is safe."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from loftshard.base.console import note
from loftshard.base.distributed import World
from loftshard.data.batch import MicroBatch
from loftshard.data.tokenize.store import TokenizedData
from loftshard.hf.text_config import TextConfig
from loftshard.model.isolation import probe_isolation
from loftshard.model.memory_estimate import default_micro_batch_size
from loftshard.objectives.objective import Objective
from train.data.sampler import Sampler
from train.settings import JobSettings
from train.zero.config import zero_config
from train.zero.engine import Engine
from train.zero.partitions import Partitions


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
        name: torch.stack([each[name] for each in micro_batches]).sum(dtype=torch.float64)
        for name in micro_batches[0]
    }


@dataclass(frozen=True)
class Batching:
    world: World
    seq_len: int
    micro_batch_size: int
    packing: bool

    @classmethod
    def choose(cls, settings: JobSettings, partitions: Partitions) -> "Batching":
        """Every rank calls this. No engine may be running."""
        world = partitions.world
        packing = settings.dataset.packing and _packing_is_safe(partitions, settings.row_len)
        return cls(world, settings.dataset.seq_len, micro_batch_size(settings, world), packing)

    def shuffled(self, data: TokenizedData, batch_size: int, seed: int) -> Sampler:
        return self._sampler(data, batch_size, seed, shuffle=True)

    def in_order(self, data: TokenizedData) -> Sampler:
        """For one pass over the data, with one micro-batch on each rank in a step."""
        return self._sampler(data, self.micro_batch_size * self.world.world_size, 0, shuffle=False)

    def _sampler(self, data: TokenizedData, batch_size: int, seed: int, shuffle: bool) -> Sampler:
        return Sampler(
            data,
            seq_len=self.seq_len,
            batch_size=batch_size,
            micro_batch_size=self.micro_batch_size,
            packing=self.packing,
            seed=seed,
            process_rank=self.world.process_rank,
            world_size=self.world.world_size,
            shuffle=shuffle,
        )


def micro_batch_size(settings: JobSettings, world: World) -> int:
    default = 1 if world.device.type == "cpu" else default_micro_batch_size(settings.row_len)
    return settings.ranks.micro_batch_size or default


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
