"""What one rank runs, whether our launcher started it or torchrun, DeepSpeed's or Slurm did."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

from loftshard.base.child import end_with_parent
from loftshard.base.console import note, printable
from loftshard.base.distributed import World, world_from_environment
from loftshard.base.errors import UserError, explain_os_errors
from train.job import EvalJob, Job, TrainJob
from train.launcher.failure import Failure, Interrupted, Priority, failure_from_exception, failure_path
from train.launcher.stopping import STOPPED, StopRequest, ignoring_lost_output
from train.launcher.watchdog import Watchdog
from train.settings import JobSettings

if TYPE_CHECKING:
    from loftshard.data.tokenize.store import TokenizedData
    from train.zero.loading import ShardLoader

JOB_NAME, RESULT_NAME = "job.json", "result.json"  # in the launch folder
_NOTIFY_TIMEOUT = timedelta(minutes=1)


def _train(
    job: TrainJob, world: World, data: list["TokenizedData"], loader: "ShardLoader", stop: StopRequest
) -> Any:
    from train.trainer import Trainer

    trainer = Trainer(job, world, data[0], data[1] if data[1:] else None, loader)
    stop.defer()
    finished = trainer.train(stop)
    return finished and str(finished)


def _evaluate(
    job: EvalJob, world: World, data: list["TokenizedData"], loader: "ShardLoader", _: StopRequest
) -> Any:
    from train.evaluate import run_evaluation

    return run_evaluation(job, world, data[0], loader).row()


# Each command's job, and its work on one rank. That gives a result as JSON holds it, or None if it was stopped.
_COMMANDS: dict[str, tuple[type[Job[JobSettings]], Callable[..., Any]]] = {
    TrainJob.command: (TrainJob, _train),
    EvalJob.command: (EvalJob, _evaluate),
}


def run_rank(job: Job[JobSettings], world: World) -> Any:
    """Run a job as one rank, and return its result. On a failure the process ends here."""
    with _ending_on_failure(world):
        return _run(job, world, StopRequest())


@contextmanager
def _ending_on_failure(world: World) -> Iterator[None]:
    try:
        with explain_os_errors():
            yield
    except Interrupted:
        _exit(STOPPED)
    except Exception as error:
        _fail(failure_from_exception(error, world.process_rank), world)


def _run(job: Job[JobSettings], world: World, stop: StopRequest) -> Any:
    """The imports are late and in this order, so that the weights load while the slow ones run."""
    from train.zero.init import choose_device, collective_timeout, join_world, leave_world
    from train.zero.loading import ShardLoader

    settings = job.settings.ranks
    world, timeout = choose_device(world), timedelta(seconds=settings.timeout)
    loader = ShardLoader(job.folder, world, settings.offload)
    store = world.open_store(timeout)
    watchdog = Watchdog(
        world, store, settings.timeout, lambda message: _fail(Failure(Priority.USER_ERROR, message), world)
    )
    with notifying_peers(world, store):
        data = job.tokenize()  # before the process group, in which a wait for a large file would time out
    world = join_world(world, store, collective_timeout(settings.timeout))
    with world.sync_errors():
        pass  # This meets `notifying_peers` on a rank whose inputs were bad.
    result = _COMMANDS[job.command][1](job, world, data, loader, stop)
    world.barrier()
    watchdog.close()
    leave_world(world)
    if result is None:
        raise Interrupted
    return result


@contextmanager
def notifying_peers(world: World, store: Any = None) -> Iterator[None]:
    """Under another launcher, ranks on other machines would wait for one with bad inputs until they timed out."""
    try:
        with explain_os_errors():
            yield
    except UserError as error:
        if world.launch_folder or world.world_size == 1:
            raise
        note(f"Error: {error}")

        from train.zero.init import join_world

        with suppress(Exception), join_world(world, store, _NOTIFY_TIMEOUT).sync_errors():
            raise
        _exit(1)


def _fail(failure: Failure, world: World) -> NoReturn:
    if world.launch_folder:
        with suppress(OSError):
            failure_path(world.launch_folder, world.process_rank).write_text(json.dumps(asdict(failure)))
            _exit(1)
    # Not with `note`, whose lock a main thread that is stuck may hold.
    print(f"Error: {printable(failure.message)}", file=sys.stderr)
    _exit(1)


def _exit(status: int) -> NoReturn:
    """With no clean-up, since tearing down a process group waits for the other ranks."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def main() -> None:
    """The entry point of the ranks that `train.launcher.spawn` starts."""
    end_with_parent()
    world = world_from_environment()
    assert world and world.launch_folder
    command, values = json.loads((world.launch_folder / JOB_NAME).read_text())
    with ignoring_lost_output(), _ending_on_failure(world):
        result = run_rank(_COMMANDS[command][0].reopen(values), world)
        if world.is_main:
            (world.launch_folder / RESULT_NAME).write_text(json.dumps(result))
        _exit(0)


if __name__ == "__main__":
    main()
