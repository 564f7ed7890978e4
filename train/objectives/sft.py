"""Supervised fine-tuning: the mean cross entropy of the supervised tokens."""

import torch
from torch import Tensor

from train.data.batch import MicroBatch, Step


class SFT:
    def loss(self, logprobs: Tensor, batch: MicroBatch) -> Tensor:
        # Sum first, then negate: the head sees that all tokens weigh the same, and makes its logits only once.
        return -logprobs.sum()

    def metrics(self, logprobs: Tensor, batch: MicroBatch) -> dict[str, Tensor]:
        return {}

    def desired(self, batch: MicroBatch) -> Tensor:
        return torch.ones_like(batch.targets, dtype=torch.bool)

    def normalizer(self, step: Step) -> int:
        return step.label_count
