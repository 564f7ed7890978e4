"""How a job's data is batched: the size of a step and of a pass, and whether packing and sharing prefixes are safe."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from loftshard.base.console import note
from loftshard.base.distributed import World
from loftshard.base.float64 import in_float64
from loftshard.data.batch import MicroBatch, Step
from loftshard.data.settings import USUAL_SEQ_LEN
from loftshard.data.tokenize.store import TokenizedData
from loftshard.format.layout import round_up
from loftshard.hf.layer.rope import fixed_rope_length
from loftshard.hf.text_config import TextConfig
from loftshard.model.isolation import probe_isolation, probe_sharing
from loftshard.model.memory_estimate import TILE_TOKENS, default_micro_batch_size, split_batch
from loftshard.model.proof.trees import prove_trees, why_not_shared
from loftshard.objectives.objective import Objective
from train.data.order import USUAL_ROWS
from train.data.sampler import Sampler
from train.settings import JobSettings, TrainSettings
from train.zero.config import zero_config
from train.zero.engine import Engine
from train.zero.partitions import Partitions

# In an epoch. Packing gives way to reach the first, and the number of rows to reach the second.
_ENOUGH_STEPS, _FEWEST_STEPS = 100, 32
# A pass of prefix trees may be so many times the usual size, if each step up saves a tenth of the time.
_WIDENINGS, _WORTH_WIDENING = (1, 2, 4), 0.9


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

    def step(self, index: int, engine: Engine) -> Step:
        """Every rank calls this. `engine` has the weights as they are before that step."""
        return self.sampler.step(index)

    def prepare(self, index: int) -> None:
        self.sampler.prepare(index)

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
        usual = cls.usual(settings, data, settings.batch_size or USUAL_ROWS)
        if settings.batch_size:
            return usual
        sides = data.counts.sequences_per_example
        tokens = int(np.minimum(data.lengths, sides * usual.packed_len).sum()) // sides
        rows = next(rows for rows in (USUAL_ROWS, 4, 2, 1) if len(data) >= rows * _FEWEST_STEPS or rows == 1)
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


def _without_backward(tokens: int) -> float:
    """A pass no larger than a tile needs no more memory than a tiled one."""
    return 1 if tokens <= TILE_TOKENS else math.inf


@dataclass(frozen=True)
class Batching:
    settings: JobSettings
    world: World
    packing: bool
    scale: int = 1  # of the default pass
    shares_up_to: int = 0  # the longest sequence that may share a prefix
    tree_tokens: int = 0  # that a pass of prefix trees may compute, before `scale`
    read_ahead: Callable[[Sequence[MicroBatch]], None] | None = None  # where there are images

    @classmethod
    def choose(
        cls, settings: JobSettings, partitions: Partitions, data: TokenizedData, size: BatchSize | None = None
    ) -> "Batching":
        """For steps of that `size`, or else `in_order`. Every rank calls this. No engine may be running."""
        row_len = settings.objective.row_len(BatchSize.usual(settings, data, 1).packed_len)
        plain = cls(
            settings, partitions.world, settings.dataset.packing and _packing_is_safe(partitions, row_len)
        )
        if images := partitions.model.images:
            plain = replace(plain, read_ahead=images.vision.expect)
        if not settings.dataset.share_prefixes or (data.counts.prompts and not size):  # That only samples.
            return plain
        sharing = replace(plain, shares_up_to=sys.maxsize)
        sampler = sharing.sampler(data, size, seed=0) if size else sharing.in_order(data)
        (forecast,) = sampler.forecast(sharing._budgets(sampler)[-1:])
        # A chat in several sequences may be too rare for the survey, and still be most of the tokens.
        if not (forecast.largest_tree or data.counts.split_chats) or not _sharing_is_exact(partitions):
            return plain
        limit = fixed_rope_length(partitions.model.causal_lm)
        if limit and limit < data.needed_lengths.max() and partitions.world.is_main:
            note(
                f"Sequences of more than {limit:,} tokens share no prefixes: this model's RoPE depends on their length."
            )
        return replace(plain, shares_up_to=limit or sys.maxsize)

    def widened(self, sampler: Sampler, slowdown: Callable[[int], float] = _without_backward) -> "Batching":
        """With the passes in which the sampler's trees are quickest. The user is told what they save.

        A prefix is computed once in each pass, so a long one needs a large pass. `slowdown` is the factor by which
        saving memory would slow a pass of so many tokens. Every rank calls this.
        """
        if not self.shares_up_to:
            return self
        limits = self._budgets(sampler)
        forecasts = sampler.forecast(limits)
        # With a little room for larger steps than the survey saw.
        needed = (round_up(each.largest_tree * 21 // 20, 256) for each in forecasts)
        budgets = [min(max(tokens, limits[0]), most) for tokens, most in zip(needed, limits, strict=True)]
        factors, best = self.world.sum(*map(slowdown, budgets)), 0
        for index, (forecast, factor) in enumerate(zip(forecasts, factors, strict=True)):
            if forecast.time * factor < _WORTH_WIDENING * forecasts[best].time * factors[best]:
                best = index
        if self.world.is_main:
            saved = 1 - forecasts[best].computed / forecasts[best].tokens
            note(
                f"Shared prefixes save about {saved:.0%} of the tokens, in passes of up to {budgets[best]:,}."
            )
        return replace(self, tree_tokens=budgets[best])

    def passes(self, data: TokenizedData, size: BatchSize, scale: int = 1) -> Passes:
        """The limits on rows and on trees together."""
        of_rows = Passes.of(self.settings, self.world, data, size, scale)
        return replace(of_rows, tokens=max(of_rows.tokens, scale * self.tree_tokens))

    def _budgets(self, sampler: Sampler) -> list[int]:
        widenings = (1,) if self.settings.ranks.micro_batch_size else _WIDENINGS
        return [sampler.tree_tokens * each for each in widenings]

    def sample(self, data: TokenizedData, rows: int) -> Sampler:
        """Its first step is a fair sample of the data, the same at any world size."""
        return self.sampler(data, BatchSize.usual(self.settings, data, rows), seed=0)

    def in_order(self, data: TokenizedData) -> Sampler:
        """For one pass over the data, with about one micro-batch on each rank in a step, or more to share among."""
        size = BatchSize.usual(self.settings, data, sys.maxsize)
        rows = Passes.of(self.settings, self.world, data, size, self.scale).rows * self.world.world_size
        rows *= USUAL_ROWS if self.shares_up_to else 1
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
            shares_up_to=self.shares_up_to,
            tree_tokens=self.passes(data, size, self.scale).tokens,
            read_ahead=self.read_ahead,
        )


def _unless(world: World, reason: str | None, what: str) -> bool:
    """True if no rank has a reason against. Else the user is told that this is off, and why."""
    against = world.sum(reason is not None)[0] > 0
    if against and world.is_main:
        note(f"{what}: {reason or 'another rank found so'}.")
    return not against


@contextmanager
def _final_states(partitions: Partitions) -> Iterator[Callable[[MicroBatch], Tensor]]:
    bf16 = partitions.model.options.dtype is torch.bfloat16
    config = zero_config(partitions.folder.manifest, bf16=bf16)
    with closing(Engine(partitions, config)) as engine, engine.evaluating() as forward:
        yield partial(forward, states_only=True)


def _packing_is_safe(partitions: Partitions, row_len: int) -> bool:
    """Run the model once, to see that nothing leaks from one packed example into the next."""
    model = partitions.model
    with _final_states(partitions) as states:
        reason = probe_isolation(states, model.causal_lm.get_input_embeddings().num_embeddings)
    chunk = TextConfig.of(model.config).attention_chunk_size
    if chunk and chunk < row_len:
        reason = f"it attends within chunks of {chunk:,} tokens, which it counts from the start of a row"
    what = "Sequence packing is off, because this model does not keep packed examples apart"
    return _unless(partitions.world, model.leak or reason, what)


def _sharing_is_exact(partitions: Partitions) -> bool:
    """The kernels check themselves, and then the model runs once on a tree."""
    model, world, what = partitions.model, partitions.world, "Prefixes are not shared"
    with world.sync_errors():
        reason = why_not_shared(model) or prove_trees(model, partitions.folder)
    if not _unless(world, reason, what):
        return False
    with _final_states(partitions) as states:
        reason = probe_sharing(states, model.causal_lm.get_input_embeddings().num_embeddings)
    return _unless(world, reason, what)
