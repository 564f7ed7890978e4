"""Continuous batching: waiting prompts take the places of finished rows, as far as the cache's memory allows."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, takewhile

from loftshard.decode.passes import Drawn, Passes, Row
from loftshard.decode.request import Completion
from loftshard.decode.sampling import Sampling

_STEPS_AT_ONCE = 8  # between two waits for the GPU. A row that ends among them wastes the rest.
_PREFILL_TOKENS = 8192  # in one pass, unless one prompt has more
_FEWEST_NEW_TOKENS = 512  # that a buffer has room for, when it is made or grows
_REFILL_SHARE = 8  # A prefill costs several steps, so it waits until one place in so many is free.


class Scheduler:
    """For one call of the decoder. The rows' buffers go with it."""

    def __init__(self, passes: Passes, sampling: Sampling, memory_bytes: int) -> None:
        self._passes, self._cache, self._sampling, self._memory_bytes = (
            passes,
            passes.cache,
            sampling,
            memory_bytes,
        )
        self._waiting: deque[Completion] = deque()
        self._running: list[Row] = []

    def run(self, completions: Iterable[Completion]) -> Iterator[Completion]:
        """Yields each as it ends. One that is not `done` has outgrown the model's fixed RoPE."""
        for each in completions:
            if self._steps_left(each) > 0:
                self._waiting.append(each)
            else:
                yield each
        while self._waiting or self._running:
            if groups := self._admit():
                self._prefill(groups)
            else:
                self._step()
            ended = [row.completion for row in self._running if self._steps_left(row.completion) <= 0]
            self._running = [row for row in self._running if row.completion not in ended]
            yield from ended

    def _steps_left(self, completion: Completion) -> int:
        left, longest = (
            0 if completion.done else completion.limit - len(completion.tokens),
            self._passes.longest,
        )
        return min(left, longest + 1 - completion.length) if longest else left

    def _capacity(self, completion: Completion) -> int:
        """The tokens that a new buffer is to hold."""
        more = max(completion.length // 2, _FEWEST_NEW_TOKENS)
        return completion.length + min(more, self._steps_left(completion) - 1)

    def _spare_bytes(self) -> int:
        return self._memory_bytes - sum(len(row.buffer) for row in self._running)

    def _admit(self) -> list[list[Completion]]:
        """Neighbours with the same tokens are a group. It waits to fit whole, unless it is large or nothing runs."""
        waiting, batch_size, groups = self._waiting, self._passes.batch_size, list[list[Completion]]()
        places, spare_bytes, tokens = batch_size - len(self._running), self._spare_bytes(), 0
        if places < min(batch_size // _REFILL_SHARE, len(waiting)):
            return []
        while waiting and places:
            group = list(takewhile(partial(_are_alike, waiting[0]), islice(waiting, batch_size)))
            size_bytes = max(self._cache.size_bytes(self._capacity(each)) for each in group)
            count, tokens = min(len(group), places, spare_bytes // size_bytes), tokens + group[0].length
            if not (self._running or groups):
                count = max(count, 1)
            elif count < min(len(group), batch_size // 2 or 1) or (groups and tokens > _PREFILL_TOKENS):
                break
            groups.append([waiting.popleft() for _ in range(count)])
            places, spare_bytes = places - count, spare_bytes - count * size_bytes
        return groups

    def _prefill(self, groups: Sequence[Sequence[Completion]]) -> None:
        grouped = [
            [Row(each, self._cache.allocate(self._capacity(each))) for each in group] for group in groups
        ]
        drawn = self._passes.prefill(grouped, self._sampling)
        for first, *others in grouped:
            for row in others:
                self._cache.copy(first.buffer, row.buffer, first.completion.length)
        rows = [row for group in grouped for row in group]
        _add(rows, drawn)
        self._running += rows

    def _step(self) -> None:
        count = min(_STEPS_AT_ONCE, *(self._steps_left(row.completion) for row in self._running))
        for index, row in enumerate(self._running):
            if len(row.buffer) < self._cache.size_bytes(row.completion.length + count - 1):
                self._grow(index)
        for drawn in self._passes.steps(self._running, count, self._sampling):
            _add(self._running, drawn)

    def _grow(self, index: int) -> None:
        """If memory is short, the latest rows wait, and are prefilled again later with the tokens that they have."""
        row = self._running[index]
        capacity = self._capacity(row.completion)
        while self._cache.size_bytes(capacity) > self._spare_bytes() and len(self._running) > max(index, 1):
            self._waiting.appendleft(self._running.pop().completion)
        if index < len(self._running):
            larger = self._cache.allocate(capacity)
            self._cache.copy(row.buffer, larger, row.completion.length - 1)
            row.buffer = larger


def _are_alike(one: Completion, other: Completion) -> bool:
    return one.request.prompt == other.request.prompt and one.tokens == other.tokens


def _add(rows: Sequence[Row], drawn: Drawn) -> None:
    for row, (token, logprob) in zip(rows, drawn, strict=True):
        if not row.completion.done:
            row.completion.add(token, logprob)
