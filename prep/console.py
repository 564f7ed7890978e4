"""How both commands speak: notes on stderr, and a user's mistake as one message."""

import shlex
import sys
from pathlib import Path
from typing import Any

import click

from prep.errors import UserError, explain_os_errors


def note(message: str) -> None:
    """Print to stderr, without breaking a progress bar."""
    from tqdm import tqdm

    tqdm.write(message, file=sys.stderr)
    sys.stderr.flush()


def warn(message: str) -> None:
    note(f"Warning: {message}")


def quoted(path: Path) -> str:
    """A path as it must be typed in a command."""
    return shlex.quote(str(path))


def size_text(size_bytes: float) -> str:
    for unit, step in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size_bytes >= step:
            return f"{size_bytes / step:.1f} {unit}"
    return f"{size_bytes:.0f} B"


class Commands(click.Group):
    """A click group that shows a `UserError` with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with explain_os_errors():
                return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(str(error)) from error
