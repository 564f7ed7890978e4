"""One optimizer step, with the same result at any world size and any micro-batch size."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from train.data.batch import Step
from train.zero.engine import Engine


@dataclass(frozen=True)
class StepResult:
    loss: float  # the mean over the step's labels, on all ranks
    grad_norm: float
    stop: bool  # whether any rank was asked to stop


def take_step(
    engine: Engine, step: Step, lr: float, interrupted: Callable[[], bool] = lambda: False
) -> StepResult:
    world = engine.partitions.world
    # ZeRO-3 averages over the ranks, and the mean that we want is over all their labels.
    loss_scale = world.world_size / step.label_count
    last = len(step.micro_batches) - 1
    # A rank has one device, so a thread for its backward gains nothing, and a short step loses a tenth.
    with torch.autograd.set_multithreading_enabled(False):
        losses = [engine.backward(batch, loss_scale, i == last) for i, batch in enumerate(step.micro_batches)]
    grad_norm, (loss, stops) = engine.update(lr, sum(loss.double() for loss in losses), interrupted())
    return StepResult(loss / step.label_count, grad_norm, stops > 0)
