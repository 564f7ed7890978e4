"""Group relative policy optimization (Shao et al., 2024), with TRL's default loss, which is DAPO's.

advantage = (reward - the group's mean) / (the group's standard deviation + 1e-4)
loss = -sum over tokens of advantage * p(token) / p_sampled(token), over the number of tokens that were sampled

Each batch of completions makes one update. So the ratio is 1, only its gradient counts, and nothing is clipped.
"""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from loftshard.base.errors import UserError
from loftshard.base.options import Group, option
from loftshard.data.settings import DataSettings, RecordKind
from loftshard.objectives.objective import Objective
from loftshard.objectives.rewards import EXACT, Reward

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from loftshard.data.batch import MicroBatch, Step


@dataclass(frozen=True)
class GRPO(Objective):
    name = "grpo"
    summary = (
        "group relative policy optimization: it samples answers to prompts, and learns from their --reward"
    )
    records = RecordKind.PROMPTS
    lora_lr, full_lr = 1e-5, 1e-6
    headline, improved = "reward", "raised"
    if_no_better = "Read the run's completions.jsonl, and train again for more steps or with another --lr."
    card_remark = (
        "This model was tuned by reinforcement learning, with group relative policy optimization (GRPO)."
    )

    reward: tuple[str, ...] = option(
        (),
        f"GRPO's reward: `{EXACT}` for a match with the record's answer, or a Python function that is called as TRL "
        "calls it. Repeat the flag to add several up. A file is run only if it is named here, also on --resume.",
        group=Group.GRPO,
        metavar="NAME|FILE.py:FUNCTION",
    )
    generations: int = option(
        8,
        "Completions to sample for each prompt.",
        group=Group.GRPO,
        minimum=2,
        maximum=2**16,
        metavar="G",
        fixed=True,
    )
    max_new_tokens: int = option(
        512, "Cut a completion at this many tokens.", group=Group.GRPO, minimum=1, maximum=2**24, fixed=True
    )
    temperature: float = option(
        1.0, "The temperature at which completions are sampled.", group=Group.GRPO, metavar="T", fixed=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature < 0.01:
            raise UserError(
                "--temperature must be at least 0.01 under GRPO, which learns from completions that differ. "
                f"{GRPO.temperature:g} is usual."
            )
        names = [each.name for each in self.rewards]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UserError(f"Two rewards are called `{repeated[0]}`. Rename one, or leave it out.")

    @property
    def rewards(self) -> list[Reward]:
        return [Reward.parse(text) for text in self.reward]

    @property
    def flags_to_repeat(self) -> str:
        flags = "".join(f" --reward {shlex.quote(each.as_flag)}" for each in self.rewards)
        return flags if any(each.origin for each in self.rewards) else ""

    def reading(self, settings: DataSettings) -> DataSettings:
        return replace(
            super().reading(settings),
            group_size=self.generations,
            completion_tokens=self.max_new_tokens,
            matches_answers=EXACT in self.reward,
        )

    def check(self) -> None:
        if not self.reward:
            raise UserError(
                f"--objective grpo needs a reward. Give --reward {EXACT} to match each record's answer, or "
                "--reward FILE.py:FUNCTION."
            )
        for each in self.rewards:
            each.check()

    def check_reused(self, given: Mapping[str, Any], run: str, is_binding: bool) -> None:
        if "reward" not in given and self.flags_to_repeat:
            raise UserError(
                f"{run} has a reward that is code, which is never run on a run's word alone. If you trust it, give"
                f"{self.flags_to_repeat} again. In Python, pass `reward`."
            )
        names = sorted(each.name for each in self.rewards)
        others = sorted(each.name for each in GRPO(given.get("reward", self.reward)).rewards)
        if is_binding and others != names:
            raise UserError(
                f"{run} was started with the reward(s) {', '.join(names)}, and cannot resume with "
                f"{', '.join(others) or 'none'}. Give each of its own with --reward, "
                "or start a new run with --init-from."
            )

    def advantages(self, rewards: "np.ndarray") -> "np.ndarray":
        """Of rewards [prompts, generations]. NaN stands for none. It gets 0, and so does a group of equal rewards."""
        import numpy as np

        advantages = np.zeros_like(rewards)
        for group, out in zip(rewards, advantages, strict=True):
            scored = group[known := ~np.isnan(group)]
            if len(set(scored.tolist())) > 1:
                out[known] = (scored - scored.mean()) / (scored.std(ddof=1) + 1e-4)
        return advantages

    def terms(self, logprobs: "Tensor", batch: "MicroBatch", reference: "np.ndarray") -> dict[str, "Tensor"]:
        assert batch.sampled
        advantages, sampled = (each.to(logprobs.device, non_blocking=True) for each in batch.sampled[1:])
        ratios = (logprobs - logprobs.detach()).exp()
        return {
            "loss": -(advantages * ratios).sum(),
            "gap": (logprobs.detach() - sampled).abs().sum(),
            "trained": ratios.detach().sum(),
        }

    def normalizer(self, step: "Step") -> int:
        return step.label_count

    def logged(self, means: Mapping[str, float], step: "Step") -> dict[str, float]:
        return step.details | {"logprob_gap": means["gap"] / means["trained"] if means["trained"] else 0.0}

    def description(self, examples_per_step: float) -> str:
        return (
            f"GRPO on about {examples_per_step:,.0f} prompt(s) a step, with {self.generations} completions of up to "
            f"{self.max_new_tokens:,} tokens each. Rewards: {', '.join(each.name for each in self.rewards)}."
        )

    def metrics_text(self, means: Mapping[str, float]) -> str:
        return ", reward {reward:.3f}, length {completion_length:,.0f}, {cut_short:.0%} cut short".format(
            **means
        )

    def evaluation_text(self, step: int, evaluation: Mapping[str, float]) -> str:
        return f"Held out, after {step} steps: {self.result_text(evaluation)}"

    def result_text(self, evaluation: Mapping[str, float]) -> str:
        apart = [
            f"{each.name} {evaluation[key]:.4f}" for each in self.rewards if (key := each.key) in evaluation
        ]
        return (
            "Reward {reward:.4f}{}, over {completions:,.0f} completions. They have {completion_length:,.0f} tokens "
            "on average, and {cut_short:.1%} were cut short."
        ).format(f" ({', '.join(apart)})" if self.reward[1:] else "", **evaluation)

    def score_text(self, held_out_loss: float) -> str:
        return f"{0.0 - held_out_loss:.4f}"

    def why_nothing_was_learned(self, steps: Sequence[Mapping[str, float]]) -> str:
        if not steps or any(step.get("equal_groups") != 1 for step in steps):
            return ""
        remedy = "give partial credit, or start from SFT."
        if all(step.get("cut_short") == 1 for step in steps):
            remedy = "raise --max-new-tokens: all were cut short."
        elif EXACT in self.reward:
            remedy += f" `{EXACT}` finds an answer within a longer text only by its \\boxed{{}} or ####: ask for one."
        return (
            f"In {len(steps):,} step(s), the completions of each prompt have had equal rewards, which teach the model "
            "nothing. Read the run's completions.jsonl. If they are all right, use harder prompts. If none is, "
            + remedy
        )
