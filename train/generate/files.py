"""Prompts from data files, and their answers to a file of JSON lines. Nothing here needs the model."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from loftshard.base.console import warn
from loftshard.base.errors import UserError
from loftshard.data.prompts import Prompt
from loftshard.data.record import Record


def collect_prompts(
    records: Iterable[Record], prompt_of: Callable[[Record], Prompt | None], source: str, lacking: str
) -> list[Prompt]:
    prompts, skipped = [], []
    for record in records:
        if prompt := prompt_of(record):
            prompts.append(prompt)
        else:
            skipped.append(record.where)
    if not prompts:
        raise UserError(f"{source} has no record with {lacking}. Check that it is the data you meant.")
    if skipped:
        warn(f"{len(skipped):,} record(s) without {lacking} are not answered. The first is {skipped[0]}.")
    return prompts


def check_output(path: Path, inputs: Sequence[str]) -> None:
    """Before the long work."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give --output the name of a file, such as answers.jsonl.")
    for name in map(os.path.expanduser, inputs):
        if path.exists() and os.path.exists(name) and path.samefile(name):
            raise UserError(
                f"The answers would overwrite {name}, which holds the prompts. Choose another --output."
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UserError(f"{path} cannot be written. Change its permissions, or choose another --output.")


@contextmanager
def writing_rows(path: Path | None) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """To stdout if there is no path. Each row is written at once, so an interrupted job keeps its answers."""
    # Lazily: an earlier file is replaced only when there is a first row.
    with click.open_file(path or "-", "wb", lazy=path is not None) as file:

        def write(row: Mapping[str, Any]) -> None:
            file.write(
                json.dumps(row, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"
            )
            file.flush()

        yield write
