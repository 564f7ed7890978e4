"""Loss, perplexity and token accuracy on held-out data, over all ranks: during training, and as `train eval`."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from loftshard.base.console import Progress, note
from loftshard.base.distributed import World
from loftshard.base.errors import UserError
from loftshard.data.batch import MicroBatch
from loftshard.data.tokenize.store import TokenizedData
from loftshard.export.settings import ORIGINAL
from loftshard.objectives.rewards import TrainerState
from loftshard.run.logs import Evaluation
from train.batching import Batches, Batching, summed
from train.data.sizes import BatchSize
from train.job import EvalJob
from train.load import LoadRequest, load_partitioned
from train.memory.spending import shard_for_evaluation
from train.reference import compute_reference
from train.rollouts.batches import Rollouts, batches_for
from train.zero.engine import Engine
from train.zero.loading import ShardLoader


def evaluate(
    engine: Engine, batches: Batches, state: TrainerState, interrupted: Callable[[], bool] = lambda: False
) -> Evaluation | None:
    """None if any rank was interrupted."""
    if isinstance(batches, Rollouts):
        return batches.evaluate(engine, interrupted, state)
    world, objective, steps = engine.partitions.world, batches.objective, batches.steps
    totals: dict[str, float] = defaultdict(float)
    terms = 0
    with (
        engine.evaluating() as forward,
        Progress("Evaluating", steps, "step", shown=world.is_main) as progress,
    ):
        for index in progress.track(range(steps)):
            step = batches.sampler.step(index)
            own = summed([_sums(batches, forward, batch) for batch in step.micro_batches])
            batches.sampler.prepare((index + 1) % steps)
            stops, *values = world.sum(interrupted(), *own.values())
            if stops:
                return None
            for name, value in zip(own, values, strict=True):
                totals[name] += value
            terms += objective.normalizer(step)
    tokens = round(totals.pop("tokens"))
    perplexity = math.exp(min(totals.pop("cross_entropy") / tokens, 700))
    accuracy = totals.pop("hits") / tokens
    means = {name: total / terms for name, total in totals.items()}
    return Evaluation(means.pop("loss"), perplexity, tokens, accuracy, details=means)


def _sums(batches: Batches, forward: Callable[..., Tensor], batch: MicroBatch) -> dict[str, Tensor]:
    hits: list[Tensor] = []
    logprobs = forward(batch, observe=lambda logits, targets: hits.append(logits.argmax(-1) == targets))
    desired = batches.objective.desired(batch)
    return {
        "cross_entropy": -logprobs[desired].sum(),
        "tokens": desired.sum(),
        # With no labels, both are 0.
        "hits": batch.for_each_label(torch.cat(hits).long())[desired].sum() if hits else desired.sum(),
        **batches.terms(logprobs, batch),
    }


def run_evaluation(
    job: EvalJob, world: World, data: TokenizedData, loader: ShardLoader | None = None
) -> Evaluation:
    """`train eval`, on one rank."""
    if world.is_main:
        note(data.description("Data"))
    settings, objective = job.settings, job.settings.objective
    compares = objective.reference_width > 0
    original = settings.weights if settings.weights.base == ORIGINAL else None
    request = replace(LoadRequest.of(job, [data]), original=original, as_started=compares)
    with world.sync_errors():
        batches_of = batches_for(job, [data])
    loaded = load_partitioned(request, world, loader)
    batching = Batching.choose(settings, loaded.partitions, data)
    batching = batching.widened(batching.in_order(data))
    sampler = batching.in_order(data)
    batches = batches_of(sampler, sampler.steps_per_epoch)
    loaded.partitions.model.set_tiling(True)  # With no backward, it costs next to nothing.
    if not original:
        passes = batching.passes(data, BatchSize.usual(settings, data, sys.maxsize))
        shard_for_evaluation(settings, loaded.partitions, passes)
    if compares:
        compute_reference(loaded.partitions, loaded.zero_config, [batches])
        loaded.load_adapter()
    state = TrainerState(*world.broadcast_json(world.is_main and _state_of(job)))
    evaluation = evaluate(Engine(loaded.partitions, loaded.zero_config), batches, state)
    assert evaluation is not None
    if not math.isfinite(evaluation.loss):
        remedy = "The run has diverged: train it again with a lower --lr" if job.run else "Try --compute fp32"
        data_name = ", ".join(settings.data) or "the held-out data"
        raise UserError(f"The loss on {data_name} is not finite ({evaluation.loss}). {remedy}.")
    return evaluation


def _state_of(job: EvalJob) -> TrainerState:
    """As in the run's own evaluation of that step."""
    taken, record = (job.run.step_number(job.step), job.run.record) if job.run else (0, None)
    return TrainerState(taken, record.info.total_steps if record else max(taken, 1))
