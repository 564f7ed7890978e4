"""Rewards: the built-in exact match, and the user's functions, which are called as TRL calls them.

Only `Reward.load` runs a user's file. Naming a reward, as a run's record does, runs nothing.
"""

import asyncio
import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from loftshard.base.errors import UserError, first_line
from loftshard.base.options import user_path

EXACT = "exact"
# Each is one list, with an item for each completion. A function gets them beside the data's columns.
ARGUMENTS = ("prompts", "completions", "completion_ids", "cut_short")
STATE = "trainer_state"


class RewardError(UserError):
    """A reward could not score a completion."""


@dataclass(frozen=True)
class Reward:
    """A value of --reward."""

    name: str
    path: Path | None = None  # None for the built-in one

    @classmethod
    def parse(cls, text: str) -> "Reward":
        file, _, name = text.rpartition(":")
        if text != EXACT and not (file.endswith(".py") and name.isidentifier()):
            raise UserError(
                f"--reward must be `{EXACT}` or FILE.py:FUNCTION, not {text!r}. Write it as in rewards.py:is_correct."
            )
        return cls(name, user_path(file) if file else None)

    @property
    def key(self) -> str:
        """In the logs."""
        return f"rewards/{self.name}"

    def load(self, columns: Collection[str]) -> "RewardFunction":
        """Run its file. `columns` are those of the data, which must have all that the function asks for."""
        assert self.path
        function = getattr(_module(self.path.resolve()), self.name, None)
        if not callable(function):
            raise UserError(f"{self.path} has no function `{self.name}`. Check the name in --reward.")
        given, parameters = (*ARGUMENTS, STATE, *columns), inspect.signature(function).parameters.values()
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
            raise RewardError(
                f"The reward `{name}` failed on {place}: {_described(cause, self.reward.path)}."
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
        return values.tolist() if hasattr(values, "tolist") else values  # an array or a tensor

    def _failure(self, arguments: Mapping[str, Any]) -> BaseException | None:
        try:
            self._call(arguments)
        except (Exception, SystemExit) as error:
            return error
        return None


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client that a file keeps belongs to the loop in which it was first used."""
    return asyncio.new_event_loop()


@cache
def _module(path: Path) -> ModuleType:
    """It may import the modules beside it."""
    module = ModuleType(f"loftshard_rewards_{_module.cache_info().currsize}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    sys.path.append(str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise UserError(
            f"The reward file {path} does not load: {_described(error, path)}. Mend it."
        ) from error
    return module


def _described(error: BaseException, path: Path | None) -> str:
    """With the last line of the user's file that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [each.lineno for each in frames if path and each.filename == os.path.realpath(path)]
    return f"{type(error).__name__}: {first_line(error)}" + (f" ({path}, line {lines[-1]})" if lines else "")
