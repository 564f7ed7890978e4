"""Run a job: as one rank if a launcher has made us one, else by starting a process for each rank on this machine.

Those are watched, and if they fail, one cause is reported.
"""

import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from loftshard.base.child import child_process
from loftshard.base.console import note
from loftshard.base.distributed import (
    LAUNCH_FOLDER_VARIABLE,
    World,
    loopback_variables,
    world_from_environment,
)
from loftshard.base.errors import UserError
from loftshard.base.options import plain_values
from train.job import Job
from train.launcher.failure import Failure, Priority, failure_from_exit, failure_path
from train.launcher.stopping import STOPPED, ignoring_lost_output, stop_signals
from train.launcher.worker import JOB_NAME, RESULT_NAME, notifying_peers, run_rank
from train.settings import JobSettings

AnyJob = TypeVar("AnyJob", bound=Job[JobSettings])

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 1.0  # for the other ranks to write their own failure reports


def checked_job(resolve: Callable[[], AnyJob]) -> AnyJob:
    """Resolve a job and check it. Under another launcher, the other ranks are told if that fails."""
    world = world_from_environment()
    with notifying_peers(world or World()):
        job = resolve()
        job.check(world)
    return job


def run_job(job: Job[JobSettings]) -> Any:
    """Returns the run folder, or an evaluation's fields. Under another launcher, only rank 0 gets a result."""
    world = world_from_environment()
    with ignoring_lost_output():
        result = run_rank(job, world) if world else launch(job)
    return result if world is None or world.is_main else None


def launch(job: Job[JobSettings]) -> Any:
    """Run a job to its end, and return rank 0's result. No process outlives this call."""
    world_size = job.world_size
    with tempfile.TemporaryDirectory(prefix="loftshard-") as name, ExitStack() as stack:
        folder = Path(name)
        (folder / JOB_NAME).write_text(json.dumps([job.command, plain_values(job.settings)]))
        ranks = [stack.enter_context(_rank_process(folder, r, world_size)) for r in range(world_size)]
        with _forwarding_signals(ranks) as received:
            codes = _wait(ranks)
        if all(code == 0 for code in codes):
            return json.loads((folder / RESULT_NAME).read_text())
        failures = [
            failure for r, code in enumerate(codes) if (failure := _failure(folder, r, code, bool(received)))
        ]
        stopped_early = STOPPED in codes and all(
            failure.priority >= Priority.PEER_FAILED for failure in failures
        )
        if failures and not stopped_early:
            raise UserError(min(failures, key=lambda failure: failure.priority).message)
        raise SystemExit(128 + received[0] if received else STOPPED)


@contextmanager
def _rank_process(folder: Path, process_rank: int, world_size: int) -> Iterator[subprocess.Popen[bytes]]:
    environment = _environment(folder, process_rank, world_size)
    prints = process_rank == 0 or os.environ.get("LOFTSHARD_VERBOSE")
    with (
        (folder / f"log-{process_rank}.txt").open("wb") as log,
        child_process(
            "train.launcher.worker", environment=environment, log=None if prints else log
        ) as process,
    ):
        yield process


def _environment(folder: Path, process_rank: int, world_size: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return {
        "OMP_NUM_THREADS": str(max(cores // world_size, 1)),
        **os.environ,
        "RANK": str(process_rank),
        "LOCAL_RANK": str(process_rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        **loopback_variables(),
        LAUNCH_FOLDER_VARIABLE: str(folder),
    }


@contextmanager
def _forwarding_signals(ranks: list[subprocess.Popen[bytes]]) -> Iterator[list[int]]:
    """The first signal asks the ranks to save and stop. Ctrl-C pressed again ends them at once."""
    received: list[int] = []

    def forward(number: int, _: Any) -> None:
        insists = bool(received) and number == signal.SIGINT
        if not received:
            note("Stopping after this step. Press Ctrl-C again to stop at once, without saving.")
        received.append(number)
        for process in ranks:
            process.send_signal(signal.SIGKILL if insists else signal.SIGTERM)

    handled = stop_signals() if threading.current_thread() is threading.main_thread() else []
    previous = {number: signal.signal(number, forward) for number in handled}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _wait(ranks: list[subprocess.Popen[bytes]]) -> list[int | None]:
    """Each rank's exit status, once all have ended or one has failed; None for those still running."""
    deadline = float("inf")
    while None in (codes := [process.poll() for process in ranks]) and time.monotonic() < deadline:
        if any(codes):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(_POLL_SECONDS)
    return codes


def _failure(folder: Path, process_rank: int, code: int | None, signalled: bool) -> Failure | None:
    try:
        return Failure(**json.loads(failure_path(folder, process_rank).read_text()))
    except (OSError, ValueError):
        if code is None or code in (0, STOPPED) or signalled:
            return None
        log = (folder / f"log-{process_rank}.txt").read_text(errors="replace")
        return failure_from_exit(code, process_rank, log)
