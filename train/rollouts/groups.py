"""Sample and score a group of completions for each prompt. Ranks share the work, and all get the result."""

import copy
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from loftshard.base.distributed import World
from loftshard.base.errors import UserError
from loftshard.data.answers import AnswerReader
from loftshard.data.match import is_match
from loftshard.data.prompts import ANSWER_COLUMNS, Prompt
from loftshard.data.record import Chat, Message, Task
from loftshard.data.tokenize.encode import Encoder
from loftshard.data.tokenize.tasks import TokenizedTasks
from loftshard.data.tokenize.tokenizer import load_tokenizer
from loftshard.decode.request import Request
from loftshard.hf.meta_model import load_config
from loftshard.hf.text_config import TextConfig
from loftshard.objectives.grpo import GRPO
from loftshard.objectives.rewards import EXACT, RewardError, RewardFunction, RewardLog, TrainerState
from train.generate.generator import own_stop_ids
from train.job import Job
from train.rollouts.policy import Policy
from train.settings import JobSettings
from train.zero.engine import Engine


class Rollout(NamedTuple):
    example: int  # its prompt's index in the data
    tokens: list[int]  # with the stop token, if it has one
    logprobs: list[float]  # the sampler's
    cut_short: bool


@dataclass(frozen=True)
class Groups:
    rollouts: list[Rollout]  # group after group
    scores: np.ndarray  # [rollouts, rewards], with NaN where one gave None
    metrics: list[tuple[str, float]]  # that the rewards logged
    extras: list[dict[str, Any]]  # that they logged of each rollout
    seconds: float  # that sampling took

    @classmethod
    def joined(cls, parts: Sequence["Groups"]) -> "Groups":
        return cls(
            [rollout for each in parts for rollout in each.rollouts],
            np.concatenate([each.scores for each in parts]),
            [metric for each in parts for metric in each.metrics],
            [extra for each in parts for extra in each.extras],
            sum(each.seconds for each in parts),
        )

    @property
    def rewards(self) -> np.ndarray:
        """Each rollout's sum, or NaN if every reward gave None."""
        return np.where(np.isnan(self.scores).all(1), np.nan, np.nansum(self.scores, 1))


class GroupSampler:
    """Making one runs the reward files. Do that before the model loads, so that a mistake in one shows at once."""

    def __init__(self, job: Job[JobSettings], objective: GRPO, data_sets: Sequence[TokenizedTasks]) -> None:
        self.objective, self._policy = objective, Policy(objective.temperature)
        path, dataset = job.folder.path, job.dataset
        tokenizer = load_tokenizer(path, dataset.trust_remote_code)
        stop_ids = own_stop_ids(path, TextConfig.of(load_config(path, dataset.trust_remote_code)))
        self.reader = AnswerReader(tokenizer, Encoder(tokenizer, dataset, lambda _: None), stop_ids)
        shared = [name for name in data_sets[0].columns if all(name in each.columns for each in data_sets)]
        self._functions = [each.load(shared) if each.origin else None for each in objective.rewards]
        for data in data_sets if None in self._functions else ():
            if all(task.reference is None for task in data.tasks):
                raise UserError(
                    f"--reward {EXACT} needs answers to match, and {data.tasks[0].where} has none, like the records "
                    f"after it. Put them in a column such as `{ANSWER_COLUMNS[0]}`, or name theirs with "
                    "--completion-column."
                )

    def sample(
        self,
        engine: Engine,
        data: TokenizedTasks,
        examples: Sequence[int],
        size: int,
        seed: int,
        state: TrainerState,
    ) -> Groups:
        """`size` completions of each example. Each one's draws depend only on `seed`, its example and its number."""
        world, reader, began = engine.partitions.world, self.reader, time.perf_counter()
        wanted = _own([(example, number) for example in examples for number in range(size)], world)
        prompts = {example: data.prompt(example) for example, _ in wanted}
        requests = [
            Request(
                prompts[example],
                int(data.rooms[example]),
                (seed << 32 | example) << 32 | number,
                reader.stop_ids,
                reader.spells_stop if reader.stop_text else None,
            )
            for example, number in wanted
        ]
        own = [
            Rollout(
                example, each.tokens, each.logprobs, not (each.stopped or reader.spells_stop(each.tokens))
            )
            for (example, _), each in zip(wanted, self._policy.complete(engine, requests), strict=True)
        ]
        rollouts = [Rollout(*each) for each in chain(*_from_each_rank(own, world))]
        seconds = time.perf_counter() - began
        # A function always sees whole groups.
        groups = _own([rollouts[start : start + size] for start in range(0, len(rollouts), size)], world)
        log = RewardLog(len(groups) * size)
        found: tuple[list[Any], ...] | str
        try:
            own_scores = (
                self._scores(data, list(chain(*groups)), size, log.arguments(state)) if groups else []
            )
            found = own_scores, log.metrics, log.extras
        except UserError as error:
            found = str(error)
        shares = _from_each_rank(found, world)
        if failures := [each for each in shares if isinstance(each, str)]:
            raise RewardError(failures[0])
        scores, metrics, extras = (list(chain(*each)) for each in zip(*shares, strict=True))
        return Groups(rollouts, np.array(scores, dtype=np.float64), metrics, extras, seconds)

    def message(self, data: TokenizedTasks, rollout: Rollout) -> Message:
        return self.reader.as_message(data.prompts[rollout.example].tolist(), rollout.tokens)

    def _scores(
        self, data: TokenizedTasks, rollouts: list[Rollout], size: int, shared: Mapping[str, Any]
    ) -> list[tuple[float | None, ...]]:
        places = [data.tasks[each.example].where for each in rollouts]

        def scores(function: RewardFunction | None) -> list[float | None]:
            if function is None:
                return list(map(partial(self._exact, data), rollouts))
            return function.score(lambda some: self._arguments(data, rollouts[some], shared), places, size)

        return list(zip(*map(scores, self._functions), strict=True))

    def _exact(self, data: TokenizedTasks, rollout: Rollout) -> float | None:
        if (reference := data.tasks[rollout.example].reference) is None:
            return None
        answer = self.reader.read(data.prompts[rollout.example].tolist(), rollout.tokens)
        return float(is_match(answer, self.reader.reference(reference)))

    def _arguments(
        self, data: TokenizedTasks, rollouts: list[Rollout], shared: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Copies, so that a function that changes them harms no later step."""
        tasks = [data.tasks[each.example] for each in rollouts]
        messages = [self.message(data, each) for each in rollouts]
        columns = {name: [copy.deepcopy(task.columns.get(name)) for task in tasks] for name in data.columns}
        return columns | {
            "prompts": [copy.deepcopy(shown_prompt(task)) for task in tasks],
            "completions": [
                [message] if isinstance(task.prompt, Chat) else message["content"]
                for task, message in zip(tasks, messages, strict=True)
            ],
            "completion_ids": [list(each.tokens) for each in rollouts],
            "cut_short": [each.cut_short for each in rollouts],
            **shared,
        }


def shown_prompt(task: Task) -> Any:
    """Text, or a chat's messages."""
    return Prompt(task.prompt).as_json()["prompt"]


def _own(items: list[Any], world: World) -> list[Any]:
    """Neighbours stay together, so that a group shares its prefill. Rank 0 always has the first."""
    start, end = (
        -(-len(items) * r // world.world_size) for r in (world.process_rank, world.process_rank + 1)
    )
    return items[start:end]


def _from_each_rank(value: Any, world: World) -> list[Any]:
    if world.world_size == 1:
        return [value]
    return [world.broadcast_json(value, source) for source in range(world.world_size)]
