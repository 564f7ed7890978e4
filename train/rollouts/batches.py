"""GRPO's steps and evaluations: the sampler chooses prompts, the model completes them, and the rewards weigh that.

Every rank holds all of a step's completions. They are then laid out like any other examples, so a group shares its
prompt, and the work is even however long each rank's own completions came out.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch

from loftshard.base.console import Progress, warn
from loftshard.data.batch import MicroBatch, Sampled, Step, filler
from loftshard.data.record import REASONING, Message, Tokens
from loftshard.data.tokenize.counts import Counts
from loftshard.data.tokenize.encode import Encoded
from loftshard.data.tokenize.store import TokenizedData
from loftshard.data.tokenize.tasks import TokenizedTasks
from loftshard.objectives.grpo import GRPO
from loftshard.objectives.rewards import RewardError, TrainerState
from loftshard.run.logs import Evaluation
from train.batching import Batches
from train.data.sampler import Sampler
from train.job import Job
from train.rollouts.groups import Groups, GroupSampler, Rollout, shown_prompt
from train.settings import JobSettings
from train.zero.engine import Engine

_ENOUGH_COMPLETIONS = (
    512  # in an evaluation. A larger held-out set gets fewer than --generations of each prompt.
)
_COMPLETIONS_AT_ONCE = 256  # on each rank in an evaluation, between two chances to stop
_IDLE_STEPS = 10  # in a row, after which the user is warned


def batches_for(
    job: Job[JobSettings], data_sets: Sequence[TokenizedData], seed: int = 0
) -> Callable[..., Batches]:
    """What makes the job's `Batches`, from their arguments after the objective. This runs any reward files."""
    objective = job.settings.objective
    if not isinstance(objective, GRPO):
        return partial(Batches, objective)
    tasks = [each for each in data_sets if isinstance(each, TokenizedTasks)]
    return partial(Rollouts, GroupSampler(job, objective, tasks), seed)


class Rollouts(Batches):
    def __init__(
        self, groups: GroupSampler, seed: int, sampler: Sampler, steps: int, held_out: bool = False
    ) -> None:
        super().__init__(groups.objective, sampler, steps, held_out)
        assert isinstance(sampler.data, TokenizedTasks)
        self._groups, self._grpo, self._seed, self._data = groups, groups.objective, seed, sampler.data
        self._idle: list[dict[str, float]] = []  # the latest steps in a row with nothing to learn

    def step(self, index: int, engine: Engine) -> Step:
        examples, size = np.concatenate(self.sampler.rows(index)).tolist(), self._grpo.generations
        seed, state = self._seed << 64 | index + 1, TrainerState(index, self.steps)
        groups = self._groups.sample(engine, self._data, examples, size, seed, state)
        advantages = self._grpo.advantages(groups.rewards.reshape(-1, size))
        details = self._means(groups) | {
            "equal_groups": float((~advantages.any(1)).mean()),
            "sampling_seconds": groups.seconds,
        }
        self._idle = [*self._idle, details] if details["equal_groups"] == 1 else []
        if len(self._idle) == _IDLE_STEPS and engine.partitions.world.is_main:
            warn(self._grpo.why_nothing_was_learned(self._idle))
        tokens = sum(len(each.tokens) for each in groups.rollouts)
        return Step(
            self._micro_batches(groups.rollouts, advantages.flatten()),
            label_count=tokens,
            token_count=tokens,
            example_count=len(examples),
            details=details,
            sample=self._sample(groups, advantages),
        )

    def prepare(self, index: int) -> None:
        """Nothing can be made before the update."""

    def evaluate(
        self, engine: Engine, interrupted: Callable[[], bool], state: TrainerState
    ) -> Evaluation | None:
        """The loss is minus the mean reward. Every evaluation makes the same draws, so only the model differs."""
        world = engine.partitions.world
        examples = sorted(
            int(each) for n in range(self.steps) for each in np.concatenate(self.sampler.rows(n))
        )
        size = min(math.ceil(_ENOUGH_COMPLETIONS / len(examples)), self._grpo.generations)
        at_once, parts = max(_COMPLETIONS_AT_ONCE // size, 1) * world.world_size, []
        with Progress("Evaluating", len(examples), "prompt", shown=world.is_main) as progress:
            for start in range(0, len(examples), at_once):
                some = examples[start : start + at_once]
                parts.append(self._groups.sample(engine, self._data, some, size, 0, state))
                progress.update(len(some))
                if world.sum(interrupted())[0]:
                    return None
        groups = Groups.joined(parts)
        if np.isnan(groups.rewards).all():
            raise RewardError(
                "The rewards gave None for every held-out completion, so no step could be judged."
            )
        details, logprobs = self._means(groups), [p for each in groups.rollouts for p in each.logprobs]
        entropy = -sum(logprobs) / len(logprobs)
        loss = -details["reward"] if math.isfinite(entropy) else math.nan
        return Evaluation(loss, math.exp(entropy), len(logprobs), None, details=details)

    def _micro_batches(self, rollouts: list[Rollout], advantages: np.ndarray) -> tuple[MicroBatch, ...]:
        """Of the completions that have an advantage. With none, an empty pass lets Adam take its step, as in TRL."""
        kept, advantages = (
            [rollouts[index] for index in np.flatnonzero(advantages)],
            advantages[advantages != 0],
        )
        data = _Completions([self._data.completed(e.example, np.array(e.tokens)) for e in kept])

        def weighed(batch: MicroBatch) -> MicroBatch:
            weights = np.repeat(advantages[batch.examples], data.label_counts[batch.examples])
            logprobs = [p for index in batch.examples for p in kept[index].logprobs]
            sampled = Sampled(
                self._grpo.temperature, torch.from_numpy(weights).float(), torch.tensor(logprobs)
            )
            return replace(batch, sampled=sampled, examples=[kept[index].example for index in batch.examples])

        return tuple(map(weighed, self.sampler.all_of(data).micro_batches if kept else [filler()]))

    def _means(self, groups: Groups) -> dict[str, float]:
        """A reward that gave only None is left out."""
        scored = groups.rewards[~np.isnan(groups.rewards)]
        apart = zip(self._grpo.rewards, groups.scores.T, strict=True)
        logged = defaultdict(list)
        for name, value in groups.metrics:
            logged[f"logged/{name}"].append(value)
        return {
            "reward": float(scored.mean()) if len(scored) else 0.0,
            **{each.key: float(np.nanmean(own)) for each, own in apart if not np.isnan(own).all()},
            **{key: fmean(values) for key, values in logged.items()},
            "completions": len(groups.rollouts),
            "completion_length": float(np.mean([len(each.tokens) for each in groups.rollouts])),
            "cut_short": float(np.mean([each.cut_short for each in groups.rollouts])),
            "unscored": 1 - len(scored) / len(groups.rollouts),
        }

    def _sample(self, groups: Groups, advantages: np.ndarray) -> dict[str, Any]:
        """The first group that has something to teach, or else the first."""
        size, names = advantages.shape[1], [each.name for each in self._grpo.rewards]
        first = int(advantages.any(1).argmax()) * size
        task = self._data.tasks[groups.rollouts[first].example]
        completions = [
            {
                **_logged(self._groups.message(self._data, groups.rollouts[index])),
                "cut_short": groups.rollouts[index].cut_short,
                "rewards": {
                    name: None if math.isnan(score) else score
                    for name, score in zip(names, groups.scores[index].tolist(), strict=True)
                },
                "advantage": float(advantages.flat[index]),
                **({"logged": groups.extras[index]} if groups.extras[index] else {}),
            }
            for index in range(first, first + size)
        ]
        return {"prompt": shown_prompt(task), "reference": task.reference, "completions": completions}


def _logged(message: Message) -> dict[str, str]:
    return {"text": message["content"]} | ({"reasoning": message[REASONING]} if REASONING in message else {})


class _Completions(TokenizedData):
    """Each is an example, with its prompt."""

    def __init__(self, sequences: list[Tokens]) -> None:
        self._sequences, self.counts = sequences, Counts(examples=len(sequences))
        self.lengths = np.array([len(each.ids) for each in sequences], dtype=np.int64)
        self.label_counts = np.array([each.supervised.sum() for each in sequences], dtype=np.int64)
        self.sequence_counts = np.ones_like(self.lengths)

    def example(self, index: int) -> Encoded:
        return Encoded([self._sequences[index]])
