"""Held-out loss over the ranks: during training, and as `train eval`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from train.data.sampler import Sampler
from train.data.store import TokenizedData
from train.load import Session
from train.run.adapter import open_adapter
from train.run.checkpoint import load_values, shared_entries
from train.settings import EvalSettings
from train.zero.engine import Engine


@dataclass(frozen=True)
class Evaluation:
    loss: float  # the mean over the supervised tokens
    perplexity: float
    tokens: int  # supervised


def evaluate(
    engine: Engine, sampler: Sampler, steps: int, interrupted: Callable[[], bool] = lambda: False
) -> Evaluation | None:
    """The loss over the sampler's first `steps` steps; None if any rank was interrupted."""
    total, tokens = 0.0, 0
    with engine.evaluating() as forward:
        for index in range(steps):
            step = sampler.step(index)
            own = -sum(forward(batch).sum().double() for batch in step.micro_batches)
            loss, stops = engine.partitions.world.sum(own, interrupted())
            if stops:
                return None
            total, tokens = total + loss, tokens + step.label_count
    mean = total / tokens
    return Evaluation(mean, math.exp(min(mean, 700)), tokens)


def run_evaluation(session: Session, settings: EvalSettings, data: TokenizedData) -> Evaluation:
    world = session.world
    session.say(data.description("Data"))
    with world.sync_errors():
        adapter = open_adapter(settings.run, session.folder) if settings.run and world.is_main else None
    entries = shared_entries(world, adapter)
    with world.sync_errors():
        model = session.assemble(frozenset(entry.name for entry in entries))
        session.check_fits(data, model)
        config = session.zero_config(model)
    partitions = session.load(model)
    load_values(partitions, adapter, entries)
    rows = session.micro_batch_size * world.world_size
    sampler = session.sampler(data, session.can_pack(partitions), rows, seed=None)
    evaluation = evaluate(Engine(partitions, config), sampler, sampler.steps_per_epoch)
    assert evaluation is not None
    return evaluation
