"""What the commands, the training step and evaluation need from an objective."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from loftshard.base.errors import UserError
from loftshard.base.options import Settings
from loftshard.data.settings import DataSettings, RecordKind

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from loftshard.data.batch import MicroBatch, Step


@dataclass(frozen=True)
class Objective(Settings, ABC):
    """A loss and its options. Each field of a subclass is an option of `train` and `train eval`.

    A step's loss is the sum of `terms` over all micro-batches on all ranks, divided by `normalizer`. So it does not
    depend on the world size or the micro-batch size. No method may wait for the GPU.
    """

    name: ClassVar[str]  # as in --objective
    summary: ClassVar[str]  # completes "NAME is ..." in the help
    records: ClassVar[RecordKind]
    lora_lr: ClassVar[float]  # the default --lr
    full_lr: ClassVar[float]  # the same, in full fine-tuning
    # How many `scores` of each example the loss needs from the model as the run starts.
    reference_width: ClassVar[int] = 0
    card_remark: ClassVar[str] = ""  # a sentence for an export's model card
    # The logged figure that is charted and tells the best step; what a better step has done to it; and what to try.
    headline: ClassVar[str] = "loss"
    improved: ClassVar[str] = "lowered"
    if_no_better: ClassVar[str] = (
        "Check the labels with `train data`, and train again with a lower --lr or more data."
    )

    @property
    def flags_to_repeat(self) -> str:
        """What must follow `--resume`, because it is never taken from the run's record."""
        return ""

    def check(self) -> None:
        """Refuse what a job could not run with, before any rank starts."""

    def check_reused(self, given: Mapping[str, Any], run: str, is_binding: bool) -> None:
        """Of a run's stored objective, whose options a command is about to take, but for those that are `given`."""

    def reading(self, settings: DataSettings) -> DataSettings:
        """The data's settings, for this objective's kind of record."""
        if (settings.chosen_column or settings.rejected_column) and self.records is not RecordKind.PAIRS:
            raise UserError(
                "--chosen-column and --rejected-column name a preference pair. Add --objective dpo, or leave them out."
            )
        return replace(settings, kind=self.records)

    def row_len(self, seq_len: int) -> int:
        """The most tokens in one of --batch-size's rows."""
        return self.records.sequences * seq_len

    @abstractmethod
    def terms(self, logprobs: "Tensor", batch: "MicroBatch", reference: "np.ndarray") -> dict[str, "Tensor"]:
        """A micro-batch's summed `loss`, and other sums to log, from the log-probability of each of `batch.targets`.

        `reference` has the starting model's `scores` of `batch.examples`. A rank with no rows left gets a micro-batch
        with no labels. Its loss must still depend on `logprobs`, because every rank joins the backward pass.
        """

    @abstractmethod
    def normalizer(self, step: "Step") -> int:
        """The number of terms in the step's loss, over all ranks."""

    def scores(self, logprobs: "Tensor", batch: "MicroBatch") -> "Tensor":
        """float32 [len(batch.examples), reference_width]."""
        return logprobs.new_empty(len(batch.examples), 0)

    def desired(self, batch: "MicroBatch") -> "Tensor":
        """bool, on the host: those of `batch.targets` that the model should write. Perplexity is theirs."""
        return batch.targets.new_ones(len(batch.targets)).bool()

    def logged(self, means: Mapping[str, float], step: "Step") -> dict[str, float]:
        """What a step logs beside its loss, from its other terms over `normalizer`."""
        return dict(means)

    def description(self, examples_per_step: float) -> str:
        """A line for the start of a run, or nothing."""
        return ""

    def metrics_text(self, means: Mapping[str, float]) -> str:
        """What the console shows of the other terms, to follow the loss."""
        return ""

    def evaluation_text(self, step: int, evaluation: Mapping[str, float]) -> str:
        """What the console shows of an evaluation in training."""
        return (
            "Held-out loss after {} steps: {loss:.4f} (perplexity {perplexity:.3f}, token accuracy "
            "{token_accuracy:.1%}){}"
        ).format(step, self.metrics_text(evaluation), **evaluation)

    def score_text(self, held_out_loss: float) -> str:
        """The `headline` of an evaluation with this loss."""
        return f"{held_out_loss:.4f}"

    def why_nothing_was_learned(self, steps: Sequence[Mapping[str, float]]) -> str:
        """A warning, if these rows of the log show that."""
        return ""

    def result_text(self, evaluation: Mapping[str, float]) -> str:
        """What `train eval` prints."""
        return (
            "Loss {loss:.4f}, perplexity {perplexity:.3f}, over {tokens:,} supervised tokens. "
            "Token accuracy {token_accuracy:.1%}."
        ).format(**evaluation)
