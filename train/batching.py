"""Make a job's samplers, with packing and shared prefixes where those are safe, and join them to its objective."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from loftshard.base.console import note
from loftshard.base.distributed import World
from loftshard.base.float64 import in_float64
from loftshard.data.batch import MicroBatch, Step
from loftshard.data.tokenize.store import TokenizedData
from loftshard.format.layout import round_up
from loftshard.hf.layer.rope import fixed_rope_length
from loftshard.model.memory_estimate import TILE_TOKENS
from loftshard.objectives.objective import Objective
from train.data.order import USUAL_ROWS
from train.data.sampler import Sampler
from train.data.sizes import BatchSize, Passes
from train.probes import packing_is_safe, sharing_is_exact
from train.settings import JobSettings
from train.zero.engine import Engine
from train.zero.partitions import Partitions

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
            settings, partitions.world, settings.dataset.packing and packing_is_safe(partitions, row_len)
        )
        if images := partitions.model.images:
            plain = replace(plain, read_ahead=images.vision.expect)
        if not settings.dataset.share_prefixes or (data.counts.prompts and not size):  # That only samples.
            return plain
        sharing = replace(plain, shares_up_to=sys.maxsize)
        sampler = sharing.sampler(data, size, seed=0) if size else sharing.in_order(data)
        (forecast,) = sampler.forecast(sharing._budgets(sampler)[-1:])
        # A chat in several sequences may be too rare for the survey, and still be most of the tokens.
        if not (forecast.largest_tree or data.counts.split_chats) or not sharing_is_exact(partitions):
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
