"""Rewards: the built-in exact match, and the user's functions, which are called as TRL calls them.

Only `Reward.load` runs a user's code. Naming a reward, as a run's record does, runs nothing.
"""

import asyncio
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from loftshard.base.errors import UserError
from loftshard.base.options import user_path
from loftshard.objectives import reward_code
from loftshard.objectives.reward_code import PYTHON

EXACT = "exact"
# Each is one list, with an item for each completion. A function gets them beside the data's columns.
ARGUMENTS = ("prompts", "completions", "completion_ids", "cut_short")
# These are the same for all the completions of a call.
SHARED_ARGUMENTS = ("trainer_state", "log_metric", "log_extra")


class TrainerState(NamedTuple):
    global_step: int  # the steps that have been taken
    max_steps: int


class RewardError(UserError):
    """A reward could not score a completion."""


@dataclass(frozen=True)
class Reward:
    """A value of --reward."""

    name: str
    origin: str = ""  # its file, or `PYTHON`; nothing for the built-in one

    @classmethod
    def parse(cls, text: str) -> "Reward":
        origin, _, name = text.rpartition(":")
        if text != EXACT and not ((origin.endswith(".py") or origin == PYTHON) and name.isidentifier()):
            raise UserError(
                f"--reward must be `{EXACT}` or FILE.py:FUNCTION, not {text!r}. Write it as in rewards.py:is_correct."
            )
        return cls(name, origin)

    @property
    def path(self) -> Path | None:
        return None if self.origin in ("", PYTHON) else user_path(self.origin)

    @property
    def as_flag(self) -> str:
        """A command line cannot name a program's function."""
        origin = "FILE.py" if self.origin == PYTHON else self.origin
        return f"{origin}:{self.name}" if origin else self.name

    @property
    def key(self) -> str:
        """In the logs."""
        return f"rewards/{self.name}"

    def check(self) -> None:
        if self.path:
            reward_code.check_file(self.path, self.name)
        elif self.origin:
            reward_code.check_sent(self.name)

    def load(self, columns: Collection[str]) -> "RewardFunction":
        """`columns` are those of the data, which must have all that the function asks for."""
        function = (
            reward_code.from_file(self.path, self.name) if self.path else reward_code.from_sender(self.name)
        )
        given = (*ARGUMENTS, *SHARED_ARGUMENTS, *columns)
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        if lacking := [each.name for each in named if each.default is each.empty and each.name not in given]:
            raise UserError(
                f"The reward `{self.name}` takes `{lacking[0]}`, and there is no such column. It can take "
                f"{', '.join(dict.fromkeys(given))}. Rename the argument, or add the column to the data."
            )
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        return RewardFunction(self, function, None if takes_all else frozenset(each.name for each in named))


@dataclass(frozen=True)
class RewardFunction:
    reward: Reward
    function: Callable[..., Any]
    takes: frozenset[str] | None  # None for any argument

    def score(
        self, arguments: Callable[[slice], Mapping[str, Any]], places: Sequence[str], group_size: int
    ) -> list[float | None]:
        """In one call. `arguments` makes those of some completions, and `places` names each one's record."""
        name, count = self.reward.name, len(places)
        try:
            values = self._call(arguments(slice(count)))
        except (Exception, SystemExit) as error:
            groups = (slice(start, start + group_size) for start in range(0, count, group_size))
            alone = ((places[each.start], self._failure(arguments(each))) for each in groups)
            together = f"a batch that starts with {places[0]}", error
            place, cause = next(((place, cause) for place, cause in alone if cause), together)
            code = getattr(self.function, "__code__", None)
            path = self.reward.path or (code and code.co_filename)
            raise RewardError(
                f"The reward `{name}` failed on {place}: {reward_code.described(cause, path)}."
            ) from error
        if not isinstance(values, list | tuple) or len(values) != count:
            found = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.80}"
            raise RewardError(
                f"The reward `{name}` gave {found} for {count} completions, starting with {places[0]}. It must give "
                "a list, with a number or None for each."
            )
        for value, place in zip(values, places, strict=True):
            if not (value is None or _is_finite(value)):
                raise RewardError(
                    f"The reward `{name}` gave {value!r:.80} for {place}. It must give a finite number, or None."
                )
        return [None if value is None else float(value) for value in values]

    def _call(self, arguments: Mapping[str, Any]) -> Any:
        taken = {name: value for name, value in arguments.items() if self.takes is None or name in self.takes}
        values = self.function(**taken)
        values = _event_loop().run_until_complete(values) if inspect.isawaitable(values) else values
        if hasattr(values, "tolist"):  # an array or a tensor, which a reward model makes a column
            return (values[:, 0] if getattr(values, "shape", ())[1:] == (1,) else values).tolist()
        return list(values) if isinstance(values, Iterator) else values

    def _failure(self, arguments: Mapping[str, Any]) -> BaseException | None:
        try:
            self._call(arguments)
        except (Exception, SystemExit) as error:
            return error
        return None


class RewardLog:
    """What functions report through TRL's `log_metric` and `log_extra`, in a form that JSON holds."""

    def __init__(self, completions: int) -> None:
        self.metrics: list[tuple[str, float]] = []
        self.extras: list[dict[str, Any]] = [{} for _ in range(completions)]

    def arguments(self, state: TrainerState) -> dict[str, Any]:
        return dict(zip(SHARED_ARGUMENTS, (state, self._log_metric, self._log_extra), strict=True))

    def _log_metric(self, name: str, value: float) -> None:
        if _is_finite(value):
            self.metrics.append((str(name), float(value)))

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        for own, value in zip(self.extras, values, strict=False):
            is_plain = value is None or (isinstance(value, int | float) and _is_finite(value))
            own[str(column)] = value if is_plain else str(value)


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client that a file keeps belongs to the loop in which it was first used."""
    return asyncio.new_event_loop()
