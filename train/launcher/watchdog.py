"""End a job in which one rank has stopped, and name that rank. A collective would only wait, and not say for whom.

Each rank has a thread that writes a heartbeat to the rendezvous store, and reads the next rank's. That rank has
stopped if its heartbeat does not change or, while it is behind in the collectives, if its main thread does not
move. Whoever notices writes the verdict to the store, where the others find it.
"""

import json
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from loftshard.base.distributed import World

_LONGEST_TICK_SECONDS = 10.0
_VERDICT = "verdict"


class Heartbeat(NamedTuple):
    ticks: int = 0
    moves: int = 0  # the ticks at which the main thread was somewhere new
    collectives: int = 0  # those that the rank has started


class Watchdog:
    """Calls `fail` with a message, from its own thread, once a rank has stopped for `timeout` seconds."""

    def __init__(self, world: World, store: Any, timeout: float, fail: Callable[[str], object]) -> None:
        self._world, self._timeout, self._fail = world, timeout, fail
        self._watched = (world.process_rank + 1) % world.world_size
        self._tick = min(timeout / 10, _LONGEST_TICK_SECONDS)
        self._own, self._position = Heartbeat(), (0, 0)
        self._last_sign: tuple[str, int] | None = None
        self._verdict: str | None = None
        # Seconds, by a clock that stands still while this process is itself suspended, as by Ctrl-Z.
        self._now = self._watched_seen_at = self._store_seen_at = 0.0
        self._closed = threading.Event()
        self._threads = []
        if world.world_size > 1:
            # A connection of its own, since the main thread blocks on the other. A call may hang if the
            # store's host has stopped, so the clock has a thread of its own too.
            self._store = store.clone()
            self._threads = [threading.Thread(target=f, daemon=True) for f in (self._exchange, self._judge)]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(_LONGEST_TICK_SECONDS)

    def _judge(self) -> None:
        last = time.monotonic()
        while not self._closed.wait(self._tick):
            before, last = last, time.monotonic()
            self._now += min(last - before, 2 * self._tick)
            if self._verdict:
                self._fail(self._verdict)
            elif self._now - self._store_seen_at > self._timeout:
                host = (
                    "A rank" if self._world.launch_folder else "Rank 0, whose machine hosts the rendezvous,"
                )
                self._fail(self._message(f"{host} has not responded"))

    def _exchange(self) -> None:
        with suppress(RuntimeError):  # The store has gone, which `_judge` notices.
            while not self._closed.is_set():
                self._store.set(f"heartbeat/{self._world.process_rank}", json.dumps(self._beat()))
                if self._store.check([_VERDICT]):
                    self._verdict = self._store.get(_VERDICT).decode()
                elif finding := self._finding():
                    self._store.compare_set(_VERDICT, "", self._message(finding))
                self._store_seen_at = self._now
                self._closed.wait(self._tick)

    def _beat(self) -> Heartbeat:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        before, self._position = self._position, (id(frame), frame.f_lasti)
        moves = self._own.moves + (self._position != before)
        self._own = Heartbeat(self._own.ticks + 1, moves, _collectives_started())
        return self._own

    def _finding(self) -> str | None:
        beat = self._read(self._watched)
        behind = beat.collectives < self._own.collectives
        sign = ("moves", beat.moves + beat.collectives) if behind else ("ticks", beat.ticks)
        if sign != self._last_sign:
            self._last_sign, self._watched_seen_at = sign, self._now
        if self._now - self._watched_seen_at < self._timeout:
            return None
        if not behind:
            return f"Rank {self._watched} has not responded"
        # The watched rank may itself be waiting, for one that is further behind.
        counts = [self._read(process_rank).collectives for process_rank in range(self._world.world_size)]
        return f"Rank {counts.index(min(counts))} has kept the other ranks waiting"

    def _read(self, process_rank: int) -> Heartbeat:
        key = f"heartbeat/{process_rank}"
        return Heartbeat(*json.loads(self._store.get(key))) if self._store.check([key]) else Heartbeat()

    def _message(self, finding: str) -> str:
        return (
            f"{finding} for {self._timeout:g} seconds, so the job ends. Check that process, its machine and its "
            "GPU, then run again with --resume. If it was only slow, raise --timeout."
        )


def _collectives_started() -> int:
    """In every process group, since DeepSpeed makes its own. 0 if torch does not say, which costs only one check."""
    import torch.distributed as dist

    try:
        groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
        return sum(group._get_sequence_number_for_group() for group in groups)
    except (AttributeError, RuntimeError):
        return 0
