"""The rule for every output: a command replaces only what it made for the same job, and never what it reads.

Whether a thing is the same job's is read off the thing itself, so the rule holds on any machine. `--overwrite`, where
a command has it, also replaces that command's output of another job. Nothing replaces an input or a foreign file.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from loftshard.base.errors import UserError
from loftshard.base.options import Group, option


def overwrite_option(what: str) -> Any:
    return option(False, f"Replace {what}.", group=Group.OUTPUT)


def check_file(
    out: Path, inputs: Iterable[Path], is_own: Callable[[Path], bool], flag: str = "--output"
) -> None:
    """For an output that is one file. `is_own` says whether the same job wrote the file that is there."""
    if out.is_dir():
        raise UserError(f"{out} is a folder. Give {flag} the name of a file.")
    if not out.is_file():  # It is new, or a device or a pipe.
        return
    for path in inputs:
        if path.exists() and (out.samefile(path) or out.resolve().is_relative_to(path.resolve())):
            raise needed_input(out, f"a part of {path}" if path.is_dir() else str(path), flag)
    if out.stat().st_size and not is_own(out):
        raise other_job(out, "something that this job did not write", flag, "delete it")


def needed_input(out: Path, held: str, flag: str = "--out") -> UserError:
    return UserError(f"Writing {out} would overwrite {held}, which is an input. Choose another {flag}.")


def foreign_files(out: Path, example: str) -> UserError:
    return UserError(
        f"{out} holds files that this command did not write, such as {example}, so it is left as it is. "
        "Choose a new or empty folder for --out."
    )


def other_job(
    out: Path, held: str, flag: str = "--out", way_on: str = "pass --overwrite to replace it"
) -> UserError:
    return UserError(f"{out} holds {held}, so it is left as it is. Choose another {flag}, or {way_on}.")
