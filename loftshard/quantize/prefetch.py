"""Overlap disk I/O with the GPU: read the next layer and write the last one while this one is quantized."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


class Prefetcher:
    """On the CPU everything runs in turn: no core is idle there, so overlap would only take memory."""

    def __init__(self, device: torch.device) -> None:
        self._pool = None if device.type == "cpu" else ThreadPoolExecutor(2)
        self._writing: Future[Any] | None = None

    def read_ahead(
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

    def write_behind(self, write: Callable[..., None], *args: Any) -> None:
        """Run `write` once the one before has ended. A failure is raised by the next call, or at the exit."""
        if self._pool is None:
            write(*args)
            return
        self._finish()
        self._writing = self._pool.submit(write, *args)

    def _finish(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def __enter__(self) -> "Prefetcher":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if self._pool is not None:
            self._pool.shutdown()
        if kind is None:
            self._finish()
