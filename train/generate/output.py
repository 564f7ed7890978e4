"""The file of answers: one JSON line for each. It takes the place of nothing but answers to the same prompts.

Those may be another model's, so they are kept under a numbered name, unless the new ones turn out the same.
"""

import filecmp
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click

from loftshard.base.atomic import refuse_links
from loftshard.base.console import note
from loftshard.base.errors import UserError, explain_os_errors
from loftshard.base.overwriting import check_file, needed_input
from loftshard.data.locate import split_weight
from loftshard.data.prompts import Prompt
from loftshard.run.folder import Run
from loftshard.run.logs import EVAL_NAME, METRICS_NAME, SAMPLES_NAME
from loftshard.run.record import CHAT_TEMPLATE_NAME, SETTINGS_NAME

_RUNS_OWN = (EVAL_NAME, METRICS_NAME, SAMPLES_NAME, SETTINGS_NAME, CHAT_TEMPLATE_NAME)
_KEYS = {"system", "prompt", "reference", "reasoning", "answer", "finish_reason", "match"}


def check_output(
    path: Path, prompts: Iterable[Prompt], inputs: Iterable[str], run: Run | None, shards: Path
) -> None:
    """Before the long work. `inputs` name the data that the command reads."""
    absolute = Path(os.path.abspath(path))
    for folder in (*([run.path] if run else []), shards):  # These may have come from anyone.
        for parent in absolute.parents:
            if parent.exists() and folder.exists() and parent.samefile(folder):
                refuse_links(parent, [absolute.relative_to(parent)])
    target = path.resolve()
    if (
        run
        and target.parent == run.path.resolve()
        and (path.name in _RUNS_OWN or path.suffix == ".safetensors")
    ):
        raise needed_input(path, "a file of the run", "--output")
    trained_on = (*run.record.inputs.data, *run.record.inputs.eval_data) if run and run.record else ()
    names = map(os.path.expanduser, (*inputs, *(split_weight(each)[0] for each in trained_on)))
    data = [Path(name if os.path.exists(name) else name.partition(":")[0]) for name in names]
    for folder in data:
        if folder.is_dir() and target.is_relative_to(
            folder.resolve()
        ):  # A new file would become a part of the data.
            raise needed_input(path, f"a part of {folder}", "--output")
    check_file(path, data, partial(_holds_answers, prompts=prompts))
    target.parent.mkdir(parents=True, exist_ok=True)
    if not all(os.access(each, os.W_OK) for each in ([path] if path.exists() else [target.parent])):
        raise UserError(f"{path} cannot be written. Change its permissions, or choose another --output.")


def _holds_answers(path: Path, prompts: Iterable[Prompt]) -> bool:
    asked = {json.dumps(prompt.as_json()["prompt"], default=str) for prompt in prompts}
    with path.open("rb") as file:
        try:
            rows = map(json.loads, iter(lambda: file.readline(1 << 26), b""))
            return all(
                "finish_reason" in row and row.keys() <= _KEYS and json.dumps(row["prompt"]) in asked
                for row in rows
            )
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
            return False


@contextmanager
def writing_rows(path: Path | None) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """To stdout if there is no path. Each row is written at once and whole, so an interrupted job keeps its answers.

    An earlier file is moved aside only when there is a first row.
    """
    with ExitStack() as stack:
        descriptor = None

        def write(row: Mapping[str, Any]) -> None:
            nonlocal descriptor
            line = json.dumps(row, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"
            if path is None:
                return click.echo(line, nl=False)
            with explain_os_errors():
                if descriptor is None:
                    stack.enter_context(_keeping_earlier(path))
                    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
                    stack.callback(os.close, descriptor)
                _append(descriptor, line, path)

        yield write


@contextmanager
def _keeping_earlier(path: Path) -> Iterator[None]:
    if not (path.is_file() and path.stat().st_size):
        yield
        return
    file = path.resolve() if path.is_symlink() else path
    names = (Path(f"{file}.~{number}~") for number in itertools.count(1))
    earlier = file.rename(next(name for name in names if not os.path.lexists(name)))
    try:
        yield
    finally:
        if file.is_file() and filecmp.cmp(file, earlier, shallow=False):
            earlier.unlink()
        else:
            note(f"The answers that {path} held are kept as {earlier}.")


def _append(descriptor: int, line: bytes, path: Path) -> None:
    size = os.fstat(descriptor).st_size
    try:
        while line:
            line = line[os.write(descriptor, line) :]
    except OSError as error:
        if path.is_file():
            os.ftruncate(descriptor, size)
        raise OSError(error.errno, error.strerror, str(path)) from None
