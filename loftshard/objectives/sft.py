"""Supervised fine-tuning: the mean cross entropy of the supervised tokens."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from loftshard.data.settings import RecordKind
from loftshard.objectives.objective import Objective

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from loftshard.data.batch import MicroBatch, Step


@dataclass(frozen=True)
class SFT(Objective):
    name = "sft"
    summary = "supervised fine-tuning"
    records = RecordKind.ANSWERS
    lora_lr, full_lr = 2e-4, 1e-5

    def terms(self, logprobs: "Tensor", batch: "MicroBatch", reference: "np.ndarray") -> dict[str, "Tensor"]:
        # Sum first, then negate: the head sees that all tokens weigh the same, and makes its logits only once.
        return {"loss": -logprobs.sum()}

    def normalizer(self, step: "Step") -> int:
        return step.label_count
