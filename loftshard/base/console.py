"""How both commands speak: notes and progress on stderr, and a user's mistake as one message."""

import importlib
import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

import click

from loftshard.base.errors import UserError, explain_os_errors
from loftshard.base.notebook import RELAY_VARIABLE, RelayedBar, in_notebook

Item = TypeVar("Item")

_LOG_INTERVAL_SECONDS = 15
# What a terminal would act on: control characters but for newline and tab, and those that reorder text.
_ACTIVE = (*range(9), *range(11, 32), *range(127, 160), *range(0x202A, 0x202F), *range(0x2066, 0x206A))
_SPELLED_OUT = {code: f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}" for code in _ACTIVE}


def printable(text: str) -> str:
    """Text that may quote a file from elsewhere, with every character that a terminal would act on spelled out."""
    return text.translate(_SPELLED_OUT)


def note(message: str) -> None:
    """Print to stderr, without breaking a progress bar."""
    from tqdm import tqdm

    tqdm.write(printable(message), file=sys.stderr)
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


def _tqdm() -> Any:
    return importlib.import_module("tqdm.auto" if in_notebook() else "tqdm").tqdm


class Progress:
    """Progress of long work: a bar on a terminal or in a notebook, and a line every 15 seconds in a log.

    `unit` is a singular noun, or "B" for bytes. `initial` is the work done before a resume, which does not count
    towards the rate. With `leave`, the finished bar stays, and a log gets a first and a last line however quick
    the work is. Without it, quick work leaves no trace. `shown` is false on all ranks but one.
    """

    def __init__(
        self,
        title: str,
        total: int | None,
        unit: str,
        *,
        initial: int = 0,
        leave: bool = False,
        shown: bool = True,
    ) -> None:
        self.count = initial
        self._title, self._total, self._unit, self._initial = title, total, unit, initial
        is_relayed = RELAY_VARIABLE in os.environ
        has_bar = is_relayed or in_notebook() or sys.stderr.isatty()
        self._logs, self._leave, self._has_logged = shown and not has_bar, leave, False
        self._started = self._last_line = monotonic()
        self._bar: Any = (RelayedBar if is_relayed and shown else _tqdm())(
            desc=title,
            total=total,
            initial=initial,
            unit=unit,
            unit_scale=unit == "B",
            unit_divisor=1024,
            leave=leave,
            disable=not (shown and has_bar),
        )

    def update(self, amount: int = 1, detail: str = "") -> None:
        """Count `amount` more units as done. `detail`, such as the loss, is shown after the figures."""
        self.count += amount
        self._bar.set_postfix_str(detail, refresh=False)
        self._bar.update(amount)
        now = monotonic()
        is_first = self._leave and not self._has_logged
        is_last = self._has_logged and amount > 0 and self.count == self._total
        if self._logs and (is_first or is_last or now - self._last_line >= _LOG_INTERVAL_SECONDS):
            self._has_logged, self._last_line = True, now
            note(self._line(now - self._started) + (f", {detail}" if detail else ""))

    def track(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield the items, and count each once the caller has finished with it."""
        for item in items:
            yield item
            self.update()

    def restart_clock(self) -> None:
        """Call before the first update, to keep set-up time out of the rate and the time left."""
        self._started = monotonic()
        self._bar.unpause()

    def close(self) -> None:
        self._bar.close()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _line(self, seconds: float) -> str:
        rate = (self.count - self._initial) / max(seconds, 1e-9)
        amounts = [self.count, self._total] if self._total else [self.count]
        if self._unit == "B":
            done, speed = "/".join(map(size_text, amounts)), f"{size_text(rate)}/s"
        else:
            done = "/".join(f"{amount:,}" for amount in amounts) + f" {self._unit}s"
            speed = f"{1 / rate:,.1f} s/{self._unit}" if 0 < rate < 1 else f"{rate:,.1f} {self._unit}s/s"
        share = f" ({self.count / self._total:.0%})" if self._total else ""
        line = f"{self._title}: {done}{share}, {speed}, {self._bar.format_interval(seconds)} elapsed"
        if self._total and rate:
            line += f", {self._bar.format_interval(max(self._total - self.count, 0) / rate)} left"
        return line


class Commands(click.Group):
    """A click group that shows a `UserError` with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with explain_os_errors():
                return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(printable(str(error))) from error
