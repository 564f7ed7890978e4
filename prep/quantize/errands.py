"""Read the next layer and write the last one while an accelerator fits this one.

On the CPU there is no idle core to do so, and it would only take memory, so errands run in turn.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


class Errands:
    def __init__(self, device: torch.device) -> None:
        self._pool = None if device.type == "cpu" else ThreadPoolExecutor(2)
        self._started: Future[Any] | None = None

    def one_ahead(
        self, read: Callable[[int], Result], indices: Sequence[int]
    ) -> Iterator[Callable[[], Result]]:
        """For each index, a function that gives `read(index)`. The next is by then under way."""
        if self._pool is None:
            yield from (partial(read, index) for index in indices)
            return
        waiting = []
        for index in indices:
            waiting.append(self._pool.submit(read, index).result)
            if len(waiting) > 1:
                yield waiting.pop(0)
        yield from waiting

    def start(self, errand: Callable[..., None], *args: Any) -> None:
        """Run `errand` once the one before has ended. A failure is raised by the next call, or at the exit."""
        if self._pool is None:
            errand(*args)
            return
        self._finish()
        self._started = self._pool.submit(errand, *args)

    def _finish(self) -> None:
        if self._started is not None:
            self._started.result()

    def __enter__(self) -> "Errands":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if self._pool is not None:
            self._pool.shutdown()
        if kind is None:
            self._finish()
