"""Supervised fine-tuning: the mean cross entropy of the supervised tokens."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from loftshard.data.batch import MicroBatch, Step


class SFT:
    name = "sft"
    reference: np.ndarray = np.empty((0, 0), dtype=np.float32)

    def scores(self, logprobs: Tensor, batch: MicroBatch) -> Tensor:
        return logprobs.new_empty(len(batch.examples), 0)

    def loss(self, logprobs: Tensor, batch: MicroBatch) -> Tensor:
        # Sum first, then negate: the head sees that all tokens weigh the same, and makes its logits only once.
        return -logprobs.sum()

    def metrics(self, logprobs: Tensor, batch: MicroBatch) -> dict[str, Tensor]:
        return {}

    def desired(self, batch: MicroBatch) -> Tensor:
        return torch.ones_like(batch.targets, dtype=torch.bool)

    def normalizer(self, step: Step) -> int:
        return step.label_count

    def description(self, examples_per_step: float) -> str:
        return ""

    def metrics_text(self, means: Mapping[str, float]) -> str:
        return ""
