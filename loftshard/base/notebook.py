"""Progress in a notebook. Work runs in child processes, so their bars are drawn by the notebook's own."""

import json
import sys
from collections.abc import Iterable
from time import monotonic
from typing import Any

RELAY_VARIABLE = "LOFTSHARD_RELAY_PROGRESS"
_MARK = "\x1e"  # No note can hold it.
_INTERVAL_SECONDS = 0.2


def in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class RelayedBar:
    """As much of tqdm as `Progress` uses. Its state goes to stderr, for `relay`."""

    def __init__(self, **details: Any) -> None:
        self._details, self._count, self._detail, self._sent = details, details["initial"], "", 0.0

    def set_postfix_str(self, detail: str, refresh: bool) -> None:
        self._detail = detail

    def update(self, amount: int) -> None:
        self._count += amount
        if monotonic() - self._sent > _INTERVAL_SECONDS:
            self._send(closed=False)

    def unpause(self) -> None:
        self._send(closed=False)

    def close(self) -> None:
        self._send(closed=True)

    def _send(self, closed: bool) -> None:
        self._sent = monotonic()
        sys.stderr.write(f"{_MARK}{json.dumps([self._details, self._count, self._detail, closed])}\n")
        sys.stderr.flush()


def relay(lines: Iterable[bytes]) -> None:
    """Show a child's output, until it ends."""
    from tqdm.auto import tqdm

    bars: dict[str, Any] = {}
    for line in lines:
        text, _, state = line.decode(errors="replace").partition(_MARK)
        sys.stderr.write(text)
        try:
            details, count, detail, closed = json.loads(state)
        except ValueError:
            continue
        if (title := details["desc"]) not in bars:
            bars[title] = tqdm(**details)
        bars[title].set_postfix_str(detail, refresh=False)
        bars[title].update(count - bars[title].n)
        if closed:
            bars.pop(title).close()
    for bar in bars.values():
        bar.close()
