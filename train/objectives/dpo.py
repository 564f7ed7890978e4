"""Direct preference optimization (Rafailov et al., 2023), against reference log-probabilities that are computed once.

reward(answer) = beta * (log p(answer | prompt) - log p_reference(answer | prompt))
loss = -log sigmoid(reward(chosen) - reward(rejected))
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from loftshard.data.batch import MicroBatch, Step


class DPO:
    """For one data set of `pairs` pairs."""

    name = "dpo"

    def __init__(self, beta: float, pairs: int) -> None:
        self.beta = beta
        self.reference: np.ndarray = np.full((pairs, 2), np.nan, dtype=np.float32)

    def scores(self, logprobs: Tensor, batch: MicroBatch) -> Tensor:
        return answer_logprobs(logprobs, batch)

    def loss(self, logprobs: Tensor, batch: MicroBatch) -> Tensor:
        chosen, rejected = self._rewards(answer_logprobs(logprobs, batch), batch).unbind(1)
        return -logsigmoid(chosen - rejected).sum()

    def metrics(self, logprobs: Tensor, batch: MicroBatch) -> dict[str, Tensor]:
        answers = answer_logprobs(logprobs, batch)
        (chosen, rejected), (logp_chosen, logp_rejected) = self._rewards(answers, batch).T, answers.T
        terms = {
            "reward_accuracy": chosen > rejected,
            "reward_margin": chosen - rejected,
            "reward_chosen": chosen,
            "reward_rejected": rejected,
            "logp_chosen": logp_chosen,
            "logp_rejected": logp_rejected,
        }
        return {name: values.sum(dtype=torch.float64) for name, values in terms.items()}

    def desired(self, batch: MicroBatch) -> Tensor:
        counts = np.diff(batch.label_edges)
        return torch.from_numpy(np.repeat(np.arange(len(counts)) % 2 == 0, counts))

    def normalizer(self, step: Step) -> int:
        return step.example_count

    def description(self, examples_per_step: float) -> str:
        return f"DPO with beta {self.beta:g}, on about {examples_per_step:,.0f} pair(s) a step."

    def metrics_text(self, means: Mapping[str, float]) -> str:
        return ", reward accuracy {reward_accuracy:.1%}, margin {reward_margin:.3f}".format(**means)

    def _rewards(self, answers: Tensor, batch: MicroBatch) -> Tensor:
        reference = torch.from_numpy(self.reference[batch.examples]).to(answers.device, non_blocking=True)
        return self.beta * (answers - reference)


def answer_logprobs(logprobs: Tensor, batch: MicroBatch) -> Tensor:
    """float32 [pairs, 2]: the log-probability of each pair's chosen and of its rejected answer."""
    edges = torch.from_numpy(batch.label_edges).to(logprobs.device, non_blocking=True)
    # In float64, so that an answer's sum does not depend on those before it.
    totals = pad(logprobs.double().cumsum(0), (1, 0)).index_select(0, edges)
    return (totals[1:] - totals[:-1]).float().view(len(batch.examples), 2)
