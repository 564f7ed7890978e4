"""What one rank runs, whether our launcher started it or torchrun, DeepSpeed's or Slurm did."""

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import timedelta
from typing import Any, NoReturn, cast

from loftshard.base.console import note
from loftshard.base.distributed import World, world_from_environment
from loftshard.base.errors import UserError, explain_os_errors
from loftshard.run.folder import as_trained
from loftshard.run.settings import EvalSettings, ModelSettings, TrainSettings
from train.launcher.failure import Failure, Interrupted, Priority, failure_from_exception
from train.launcher.spawn import JOB_NAME, RESULT_NAME, failure_path
from train.launcher.stopping import STOPPED, StopRequest, ignoring_lost_output
from train.launcher.watchdog import Watchdog
from train.preflight import Job, check_job, open_job

_NOTIFY_TIMEOUT = timedelta(minutes=1)


def run_rank(settings: ModelSettings, world: World) -> Any:
    """Run a job as one rank, and return its result. On a failure the process ends here."""
    try:
        with explain_os_errors():
            return _run(settings, world, StopRequest())
    except Interrupted:
        _exit(STOPPED)
    except Exception as error:
        _fail(failure_from_exception(error, world.process_rank), world)


def _run(settings: ModelSettings, world: World, stop: StopRequest) -> Any:
    """The imports are late and in this order, so that the weights load while the slow ones run."""
    with _notifying_peers(world):
        if isinstance(settings, EvalSettings):
            settings = as_trained(settings, settings.run)
        job = open_job(settings)
        if not world.launch_folder:  # Our own launcher has checked the job for all its ranks.
            check_job(job, world)

    from train.zero.init import COLLECTIVE_TIMEOUT, choose_device, join_world, leave_world
    from train.zero.loading import ShardLoader

    world, timeout = choose_device(world), timedelta(seconds=settings.timeout)
    loader = ShardLoader(job.folder, world, settings.offload)
    store = world.open_store(timeout)
    watchdog = Watchdog(
        world, store, settings.timeout, lambda message: _fail(Failure(Priority.USER_ERROR, message), world)
    )
    with _notifying_peers(world, store):
        data = job.tokenize()  # before the process group, in which a wait for a large file would time out
    # The watchdog names the rank, so it must come before the collectives' own timeout.
    world = join_world(world, store, max(2 * timeout, COLLECTIVE_TIMEOUT))
    with world.sync_errors():
        pass  # This meets `_notifying_peers` on a rank whose inputs were bad.

    from train.evaluate import run_evaluation
    from train.trainer import Trainer

    result: Any
    if isinstance(settings, EvalSettings):
        result = run_evaluation(cast(Job[EvalSettings], job), world, data[0], loader).row()
    else:
        held_out = data[1] if len(data) > 1 else None
        trainer = Trainer(cast(Job[TrainSettings], job), world, data[0], held_out, loader)
        stop.defer()
        finished = trainer.train(stop)
        result = finished and str(finished)
    world.barrier()
    watchdog.close()
    leave_world(world)
    if result is None:
        raise Interrupted
    return result


@contextmanager
def _notifying_peers(world: World, store: Any = None) -> Iterator[None]:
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
    print(f"Error: {failure.message}", file=sys.stderr)
    _exit(1)


def _exit(status: int) -> NoReturn:
    """With no clean-up, since tearing down a process group waits for the other ranks."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _end_with_launcher() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    """The entry point of the ranks that `train.launcher.spawn` starts."""
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    world = world_from_environment()
    assert world and world.launch_folder
    job = json.loads((world.launch_folder / JOB_NAME).read_text())
    settings_class = {kind.__name__: kind for kind in (TrainSettings, EvalSettings)}[job["kind"]]
    with ignoring_lost_output():
        result = run_rank(settings_class(**job["settings"]), world)
        if world.is_main:
            (world.launch_folder / RESULT_NAME).write_text(json.dumps(result))
        _exit(0)


if __name__ == "__main__":
    main()
