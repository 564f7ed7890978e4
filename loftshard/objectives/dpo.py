"""Direct preference optimization (Rafailov et al., 2023), against reference log-probabilities that are computed once.

reward(answer) = beta * (log p(answer | prompt) - log p_reference(answer | prompt))
loss = -log sigmoid(reward(chosen) - reward(rejected))
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from loftshard.base.errors import UserError
from loftshard.base.float64 import in_float64
from loftshard.base.options import Group, option
from loftshard.data.settings import RecordKind
from loftshard.objectives.objective import Objective

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from loftshard.data.batch import MicroBatch, Step


@dataclass(frozen=True)
class DPO(Objective):
    name = "dpo"
    summary = (
        "direct preference optimization, on pairs of a chosen and a rejected answer, with the model as the run "
        "starts as its reference"
    )
    records = RecordKind.PAIRS
    lora_lr, full_lr = 1e-5, 1e-6
    reference_width = 2
    card_remark = "This model was tuned on preference pairs, by direct preference optimization (DPO)."

    beta: float = option(
        0.1,
        "DPO's beta: the higher it is, the closer the model stays to its reference. A DPO run keeps its own.",
        group=Group.OPTIMIZER,
        minimum=0,
        metavar="B",
        fixed=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta == 0:
            raise UserError(f"--beta must be more than 0, or nothing is learned. {DPO.beta} is usual.")

    def terms(self, logprobs: "Tensor", batch: "MicroBatch", reference: "np.ndarray") -> dict[str, "Tensor"]:
        import torch

        answers = self.scores(logprobs, batch)
        rewards = self.beta * (answers - torch.from_numpy(reference).to(answers.device, non_blocking=True))
        chosen, rejected = rewards.unbind(1)
        logged = {
            "reward_accuracy": chosen > rejected,
            "reward_margin": chosen - rejected,
            "reward_chosen": chosen,
            "reward_rejected": rejected,
            "logp_chosen": answers[:, 0],
            "logp_rejected": answers[:, 1],
        }
        loss = -torch.nn.functional.logsigmoid(chosen - rejected).sum()
        return {"loss": loss} | {name: in_float64(each.detach()).sum() for name, each in logged.items()}

    def normalizer(self, step: "Step") -> int:
        return step.example_count

    def scores(self, logprobs: "Tensor", batch: "MicroBatch") -> "Tensor":
        """The log-probability of each pair's chosen and of its rejected answer."""
        import torch

        # In float64, so that an answer's sum does not depend on those before it.
        running = torch.nn.functional.pad(in_float64(logprobs).cumsum(0), (1, 0))
        totals = running.index_select(
            0, torch.from_numpy(batch.label_edges).to(running.device, non_blocking=True)
        )
        return (totals[1:] - totals[:-1]).float().to(logprobs.device).view(len(batch.examples), 2)

    def desired(self, batch: "MicroBatch") -> "Tensor":
        import torch

        counts = torch.from_numpy(batch.label_edges).diff()
        return (torch.arange(len(counts)) % 2 == 0).repeat_interleave(counts)

    def description(self, examples_per_step: float) -> str:
        return f"DPO with beta {self.beta:g}, on about {examples_per_step:,.0f} pair(s) a step."

    def metrics_text(self, means: Mapping[str, float]) -> str:
        return ", reward accuracy {reward_accuracy:.1%}, margin {reward_margin:.3f}".format(**means)

    def result_text(self, evaluation: Mapping[str, float]) -> str:
        return (
            "DPO loss {loss:.4f}, reward accuracy {reward_accuracy:.1%}, reward margin {reward_margin:.3f}. The "
            "chosen answers have perplexity {perplexity:.3f} and token accuracy {token_accuracy:.1%}, over "
            "{tokens:,} tokens."
        ).format(**evaluation)
