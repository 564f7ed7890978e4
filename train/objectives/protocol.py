"""What the training step and evaluation need from an objective."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from loftshard.data.batch import MicroBatch, Step


class Objective(Protocol):
    """A step's loss is the sum of `loss` over all micro-batches on all ranks, divided by `normalizer`.

    So it does not depend on the world size or the micro-batch size. No method may wait for the GPU.
    """

    name: str  # as in --objective
    # float32 [examples, k]: the `scores` of the model as the run starts, for a loss that compares with those.
    # `train/reference.py` fills the rows, which are NaN until then. It is empty if the loss needs none.
    reference: np.ndarray

    def scores(self, logprobs: Tensor, batch: MicroBatch) -> Tensor:
        """float32 [len(batch.examples), k]: the rows of `reference`."""
        ...

    def loss(self, logprobs: Tensor, batch: MicroBatch) -> Tensor:
        """A micro-batch's summed loss, from the log-probability of each of `batch.targets`.

        A rank with no rows left gets a micro-batch with no labels. Its loss must still depend on `logprobs`,
        because every rank joins the backward pass's collectives.
        """
        ...

    def metrics(self, logprobs: Tensor, batch: MicroBatch) -> dict[str, Tensor]:
        """What to log beside the loss. These too are sums, which are divided by `normalizer`."""
        ...

    def desired(self, batch: MicroBatch) -> Tensor:
        """bool, on the host: those of `batch.targets` that the model should write. Perplexity is theirs."""
        ...

    def normalizer(self, step: Step) -> int:
        """The number of terms in the step's loss, over all ranks."""
        ...

    def description(self, examples_per_step: float) -> str:
        """A line for the start of a run, or nothing."""
        ...

    def metrics_text(self, means: Mapping[str, float]) -> str:
        """What the console shows of `metrics`, to follow the loss."""
        ...


def summed(micro_batches: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Each name's sum over a step's micro-batches, in float64."""
    return {
        name: torch.stack([each[name] for each in micro_batches]).sum(dtype=torch.float64)
        for name in micro_batches[0]
    }
