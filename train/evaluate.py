"""Loss and perplexity on held-out data, over all ranks: during training, and as `train eval`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from prep.console import Progress, note
from prep.distributed import World
from prep.errors import UserError
from train.batching import Batching
from train.data.sampler import Sampler
from train.data.store import TokenizedData
from train.load import load_partitioned
from train.objectives.protocol import Objective
from train.objectives.sft import SFT
from train.preflight import Job
from train.settings import EvalSettings
from train.zero.engine import Engine
from train.zero.loading import ShardLoader


@dataclass(frozen=True)
class Evaluation:
    loss: float  # the objective's mean
    perplexity: float
    tokens: int  # supervised


def evaluate(
    engine: Engine,
    objective: Objective,
    sampler: Sampler,
    steps: int,
    interrupted: Callable[[], bool] = lambda: False,
) -> Evaluation | None:
    """The loss over the sampler's first `steps` steps; None if any rank was interrupted."""
    world = engine.partitions.world
    total, terms, tokens = 0.0, 0, 0
    with (
        engine.evaluating() as forward,
        Progress("Evaluating", steps, "step", shown=world.is_main) as progress,
    ):
        for index in progress.track(range(steps)):
            step = sampler.step(index)
            own = sum(objective.loss(forward(batch), batch).double() for batch in step.micro_batches)
            loss, stops = world.sum(own, interrupted())
            if stops:
                return None
            total, terms, tokens = total + loss, terms + objective.normalizer(step), tokens + step.label_count
    mean = total / terms
    return Evaluation(mean, math.exp(min(mean, 700)), tokens)


def run_evaluation(
    job: Job[EvalSettings], world: World, data: TokenizedData, loader: ShardLoader | None = None
) -> Evaluation:
    """`train eval`, on one rank."""
    if world.is_main:
        note(data.description("Data"))
    loaded = load_partitioned(
        job, world, run=job.settings.run, step=job.settings.step, data=[data], loader=loader
    )
    sampler = Batching.choose(job.settings, loaded.partitions).in_order(data)
    engine = Engine(loaded.partitions, loaded.zero_config)
    evaluation = evaluate(engine, SFT(), sampler, sampler.steps_per_epoch)
    assert evaluation is not None
    if not math.isfinite(evaluation.loss):
        remedy = (
            "The run has diverged: train it again with a lower --lr"
            if job.settings.run
            else "Try --compute fp32"
        )
        data_name = ", ".join(job.settings.data) or "the held-out data"
        raise UserError(f"The loss on {data_name} is not finite ({evaluation.loss}). {remedy}.")
    return evaluation
