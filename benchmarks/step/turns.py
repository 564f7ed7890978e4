"""Each contender in a process of its own, and their turns on the GPU."""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from benchmarks.step.cases import Contender

SPAWN = multiprocessing.get_context("spawn")
_READY, _DONE = "ready", "done"


@dataclass(frozen=True)
class _PipeReferee:
    pipe: Connection

    def wait_for_turn(self) -> None:
        self.pipe.send(_READY)
        self.pipe.recv()

    def report(self, row: dict[str, Any]) -> None:
        self.pipe.send(row)


def _work(contender: Contender, work: Path, log: Path, pipe: Connection) -> None:
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    os.setpgrp()  # so that its compilers are suspended and ended with it
    os.chdir(tempfile.mkdtemp(dir=work))  # for the runs and caches that a stack leaves behind
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    os.environ.update({key: str(value) for key, value in contender.options.items() if key.isupper()})
    try:
        if "prefixes" in contender.options:
            from benchmarks.step.prefixes import measure
        elif contender.stack == "ours":
            from benchmarks.step.ours import measure
        else:
            os.nice(10)
            from benchmarks.step.peers import measure
        measure(contender, _PipeReferee(pipe))
        pipe.send(_DONE)
    except Exception:
        pipe.send({"failure": traceback.format_exc()})


class Worker:
    """A contender in its own process."""

    def __init__(self, contender: Contender, work: Path, log: Path, stack: ExitStack) -> None:
        self.contender, self.is_peer = contender, contender.stack != "ours"
        self.ready_after: float | None = None  # seconds
        self.pipe, theirs = SPAWN.Pipe()
        self._process = SPAWN.Process(target=_work, args=(contender, work, log, theirs))
        self._began = time.monotonic()
        self._process.start()
        theirs.close()
        stack.callback(self.end)

    def receive(self, seconds: float) -> Any:
        try:
            message = self.pipe.recv() if self.pipe.poll(seconds) else {"failure": "It ran out of time."}
        except (EOFError, ConnectionError):
            message = {"failure": "The process died."}
        if message == _READY:
            self.ready_after = round(time.monotonic() - self._began, 1)
        return message

    def signal(self, number: int) -> None:
        if self._process.is_alive():
            with suppress(ProcessLookupError):  # It has no group yet.
                os.killpg(self._process.pid or 0, number)

    def end(self) -> None:
        self.signal(signal.SIGKILL)
        self._process.kill()
        self._process.join()


def take_turns(
    workers: list[Worker], options: argparse.Namespace, record: Callable[[Worker, dict[str, Any]], None]
) -> None:
    """Time each worker once it is ready, ours first. One that fails or hangs loses only its own cases."""
    while workers:
        ready = sorted((w for w in workers if w.ready_after is not None), key=lambda w: w.is_peer)
        warming = {worker.pipe: worker for worker in workers if worker not in ready}
        arrived = wait(list(warming), 0 if ready else options.patience)
        for worker in [w for pipe, w in warming.items() if pipe in arrived or not (arrived or ready)]:
            if (message := worker.receive(0)) != _READY:
                record(worker, message)
                workers.remove(worker)
                worker.end()
        if arrived or not ready:
            continue
        timed = ready[0]
        workers.remove(timed)
        suspended = [w for w in warming.values() if timed.is_peer or options.alone or not w.is_peer]
        for worker in suspended:
            worker.signal(signal.SIGSTOP)
        with suppress(ConnectionError):
            timed.pipe.send(None)
        while (message := timed.receive(options.patience)) != _DONE:
            record(timed, message | {"peers_compiling": len(warming) - len(suspended)})
            if "failure" in message:
                break
        timed.end()
        for worker in suspended:
            worker.signal(signal.SIGCONT)
