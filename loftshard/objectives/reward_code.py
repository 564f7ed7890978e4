"""The user's code behind a reward: a file, or a function that a program sends to the ranks that it starts."""

import importlib.util
import os
import pickle
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from loftshard.base.errors import UserError, first_line

PYTHON = "python"  # In the place of a file, as in `python:is_correct`, it stands for a function that is sent.
_SENT_VARIABLE = "LOFTSHARD_SENT_REWARDS"  # a private file, which lasts as long as the job


def check_file(path: Path, name: str) -> None:
    """What shows without running it, and so before a model is prepared."""
    if not path.is_file():
        raise UserError(f"The reward file {path} does not exist. Check the path in --reward.")
    with _loading(f"The reward file {path}", path):
        compile(source := path.read_bytes(), path, "exec")
    if not re.search(rf"\b{name}\b|import\s*\*|globals\(", source.decode(errors="replace")):
        raise _no_function(path, name)


def from_file(path: Path, name: str) -> Callable[..., Any]:
    """This runs the file."""
    with _loading(f"The reward file {path}", path):
        function = getattr(_module(path.resolve()), name, None)
    if not callable(function):
        raise _no_function(path, name)
    return function


@contextmanager
def sending(rewards: Any) -> Iterator[Any]:
    """Values of --reward, for those of a program, which may be functions. Ranks that start in here get those."""
    given = list(rewards) if isinstance(rewards, list | tuple) else [rewards]
    if not any(map(callable, given)):
        yield rewards
        return
    pickles: dict[str, bytes] = {}
    for index, each in enumerate(given):
        if callable(each):
            name = re.sub(r"\W", "", getattr(getattr(each, "func", each), "__name__", type(each).__name__))
            name += f"_{index + 1}" * (name in pickles)
            given[index], pickles[name] = f"{PYTHON}:{name}", _pickled(each, name)
    with tempfile.NamedTemporaryFile(prefix="loftshard-") as file:
        # A function of another module travels as its name, so the ranks must find what this program finds.
        pickle.dump(([os.path.abspath(each) for each in sys.path], pickles), file)
        file.flush()
        os.environ[_SENT_VARIABLE] = file.name
        try:
            yield given
        finally:
            os.environ.pop(_SENT_VARIABLE, None)


def check_sent(name: str) -> None:
    if _SENT_VARIABLE not in os.environ:
        raise UserError(
            f"The reward `{name}` is a function of a Python program. Pass it there as `reward`, or save it in a file "
            f"and give --reward FILE.py:{name}."
        )


def from_sender(name: str) -> Callable[..., Any]:
    with _loading(f"The reward `{name}`", None):
        folders, pickles = pickle.loads(Path(os.environ[_SENT_VARIABLE]).read_bytes())
        sys.path += [each for each in folders if each not in sys.path]
        return pickle.loads(pickles[name])


def described(error: BaseException, path: str | Path | None) -> str:
    """With the last line of the user's file that led to it."""
    frames, own = traceback.extract_tb(error.__traceback__), path and os.path.realpath(path)
    lines = [each.lineno for each in frames if os.path.realpath(each.filename) == own]
    file = (
        "at" if str(path).startswith("<") else f"{path},"
    )  # A function that was sent may have lost its file's name.
    return f"{type(error).__name__}: {first_line(error)}" + (f" ({file} line {lines[-1]})" if lines else "")


def _pickled(function: Callable[..., Any], name: str) -> bytes:
    import cloudpickle

    try:
        return cloudpickle.dumps(function)
    except Exception as error:
        raise UserError(
            f"The reward `{name}` cannot be sent to the ranks: {described(error, None)}. Make that object inside the "
            f"function, or save both in a file and give reward='FILE.py:{name}'."
        ) from error


@cache
def _module(path: Path) -> ModuleType:
    """It may import from its folder, its package, and the working directory if it lies in that."""
    packages = list(takewhile(lambda each: (each / "__init__.py").is_file(), path.parents))
    outermost = packages[-1] if packages else path
    folders = [path.parent, outermost.parent, *([Path.cwd()] if path.is_relative_to(Path.cwd()) else [])]
    sys.path += [str(each) for each in dict.fromkeys(folders) if str(each) not in sys.path]
    # Under its own name if that is free, so that its neighbours and a pool's processes get the same module.
    parts = path.relative_to(outermost.parent).with_suffix("").parts
    spec = importlib.util.find_spec(parts[0]) if all(map(str.isidentifier, parts)) else None
    if spec and spec.origin and Path(spec.origin).is_relative_to(outermost):
        return importlib.import_module(".".join(parts))
    module = ModuleType(f"loftshard_rewards_{_module.cache_info().currsize}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


@contextmanager
def _loading(what: str, path: Path | None) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UserError(f"{what} does not load: {described(error, path)}. Mend it.") from error


def _no_function(path: Path, name: str) -> UserError:
    return UserError(f"{path} has no function `{name}`. Check the name in --reward.")
