"""What one rank runs, whether our launcher started it or torchrun, DeepSpeed's or Slurm did."""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

from prep.console import note
from prep.distributed import World, world_from_environment
from prep.errors import UserError, explain_os_errors
from prep.format.manifest import MANIFEST_NAME
from prep.format.reader import ModelFolder
from train.launcher.failure import Interrupted, failure_from_exception
from train.launcher.spawn import JOB_NAME, RESULT_NAME, STOP_SIGNALS, STOPPED, failure_path
from train.preflight import Job, check_job, open_job
from train.run.folder import with_run_template
from train.settings import EvalSettings, ModelSettings, TrainSettings

if TYPE_CHECKING:
    from train.data.store import TokenizedData

_NOTIFY_TIMEOUT = timedelta(minutes=1)


class StopRequest:
    """SIGTERM or Ctrl-C. Until `defer` is called there is nothing to save, and it ends the rank at once."""

    def __init__(self) -> None:
        self._received = self._deferred = False
        for number in STOP_SIGNALS:
            signal.signal(number, self._receive)

    def __call__(self) -> bool:
        return self._received

    def defer(self) -> None:
        self._deferred = True

    def _receive(self, *_: Any) -> None:
        first, self._received = not self._received, True
        if first and not self._deferred:
            raise Interrupted


def run_rank(settings: ModelSettings, world: World) -> Any:
    """Run a job as one rank, and return its result. On a failure the process ends here."""
    try:
        with explain_os_errors():
            return _run(settings, world, StopRequest())
    except Interrupted:
        _exit(STOPPED)
    except Exception as error:
        failure = failure_from_exception(error, world.process_rank)
        if world.launch_folder:
            with suppress(OSError):
                failure_path(world.launch_folder, world.process_rank).write_text(json.dumps(asdict(failure)))
                _exit(1)
        note(f"Error: {failure.message}")
        _exit(1)


def _run(settings: ModelSettings, world: World, stop: StopRequest) -> Any:
    if isinstance(settings, EvalSettings):
        settings = replace(settings, chat_template=with_run_template(settings.run, settings.chat_template))
    job, data = _read_inputs(settings, world)

    from train.zero.init import join_world, leave_world

    world = join_world(world)
    with world.sync_errors():
        pass  # This meets `_notify_peers` on a rank whose inputs were bad.

    from train.evaluate import run_evaluation
    from train.trainer import Trainer

    result: Any
    if isinstance(settings, EvalSettings):
        result = asdict(run_evaluation(job, world, data[0]))
    else:
        trainer = Trainer(job, world, *data)
        stop.defer()
        result = str(job.settings.out) if trainer.train(stop) else None
    leave_world(world)
    if result is None:
        raise Interrupted
    return result


def _read_inputs(settings: ModelSettings, world: World) -> tuple[Job[Any], list["TokenizedData"]]:
    """Runs before the rendezvous, so that no collective times out while a large file is tokenized."""
    if (settings.shards / MANIFEST_NAME).is_file():  # Every rank sees this mistake, so none needs notifying.
        ModelFolder(settings.shards).require_world_size(world.world_size)
    try:
        with explain_os_errors():
            job = open_job(settings)
            if not world.launch_folder:  # Our own launcher has checked the job for all its ranks.
                check_job(job, [world.process_rank])
            return job, job.tokenize()
    except UserError as error:
        if world.launch_folder or world.world_size == 1:
            raise
        note(f"Error: {error}")
        _notify_peers(error, world)
        _exit(1)


def _notify_peers(error: UserError, world: World) -> None:
    """Under another launcher, ranks on other machines would wait for this one until they timed out."""
    from train.zero.init import join_world

    with suppress(Exception), join_world(world, _NOTIFY_TIMEOUT).sync_errors():
        raise error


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
    result = run_rank(settings_class(**job["settings"]), world)
    if world.is_main:
        (world.launch_folder / RESULT_NAME).write_text(json.dumps(result))
    _exit(0)


if __name__ == "__main__":
    main()
