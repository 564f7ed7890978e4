"""What the training step and evaluation need from an objective."""

from typing import Protocol

from torch import Tensor

from train.data.batch import MicroBatch, Step


class Objective(Protocol):
    """A step's loss is the sum of `loss` over all micro-batches on all ranks, divided by `normalizer`.

    So it does not depend on the world size or the micro-batch size. Neither method may wait for the GPU.
    """

    def loss(self, logprobs: Tensor, batch: MicroBatch) -> Tensor:
        """A micro-batch's summed loss, from the log-probability of each of `batch.targets`.

        A rank with no rows left gets a micro-batch with no labels. Its loss must still depend on `logprobs`,
        because every rank joins the backward pass's collectives.
        """
        ...

    def normalizer(self, step: Step) -> int:
        """The number of terms in the step's loss, over all ranks."""
        ...
