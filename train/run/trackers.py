"""`--report-to`: TensorBoard, Weights & Biases and MLflow.

Each client runs on a thread of its own, behind a queue. So one that fails or hangs, at any time, neither ends the
run nor holds up a step. Where the data goes is left to each client's own environment variables.
"""

import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from loftshard.base.console import note, warn
from loftshard.base.errors import first_line
from loftshard.base.options import plain_values
from loftshard.run.logs import METRICS_NAME
from train.run.folder import RunFolder
from train.settings import TrainSettings

_PROJECT = "loftshard"
_LONGEST_WAIT_SECONDS = 60.0
_LONGEST_PARAMETER = 6000  # MLflow refuses a longer value.


@dataclass(frozen=True)
class Point:
    step: int
    values: Mapping[str, float]  # by names such as train/loss
    seconds: float  # since the epoch


@dataclass(frozen=True)
class TrackedRun:
    folder: RunFolder
    start: int  # the steps taken before this process began
    settings: TrainSettings

    @property
    def name(self) -> str:
        return self.folder.path.resolve().name

    def id_in(self, tracker: str, make: Callable[[], str], exists: Callable[[str], bool] = bool) -> str:
        """A resumed run goes on under the id that it had, if the tracker still knows that."""
        path = self.folder.path / f"{tracker}.id"
        if not (self.start and path.is_file() and exists(path.read_text(encoding="utf-8").strip())):
            self.folder.write_text(path.name, make())
        return path.read_text(encoding="utf-8").strip()


Log = Callable[[list[Point]], None]
# A client is told, when it is about to close, whether the run has failed.
Client = Callable[[TrackedRun, Callable[[], bool]], AbstractContextManager[Log]]


@contextmanager
def _tensorboard(run: TrackedRun, failed: Callable[[], bool]) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(points: list[Point]) -> None:
        for point in points:
            for name, value in point.values.items():
                writer.add_scalar(name, value, point.step, walltime=point.seconds)

    with SummaryWriter(run.folder.path / "tensorboard", purge_step=run.start + 1) as writer:
        yield log


@contextmanager
def _wandb(run: TrackedRun, failed: Callable[[], bool]) -> Iterator[Log]:
    import wandb

    def log(points: list[Point]) -> None:
        for point in points:
            client.log({"step": point.step, **point.values})

    given = os.environ.get
    client = wandb.init(
        project=given("WANDB_PROJECT", _PROJECT),
        name=given("WANDB_NAME", run.name),
        dir=given("WANDB_DIR", run.folder.path),
        id=run.id_in("wandb", lambda: given("WANDB_RUN_ID") or secrets.token_hex(8)),
        resume="allow",
        config=plain_values(run.settings),
        settings=wandb.Settings(console="off", quiet=True),
    )
    try:
        # W&B's own step cannot go back, as ours does when a run resumes from a checkpoint.
        client.define_metric("*", step_metric="step")
        yield log
    finally:
        client.finish(exit_code=int(failed()))
        wandb.teardown()  # A rank exits without running `atexit`.


@contextmanager
def _mlflow(run: TrackedRun, failed: Callable[[], bool]) -> Iterator[Log]:
    import mlflow
    from mlflow.entities import Metric, Param

    def create() -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or mlflow.set_experiment(name).experiment_id
        created = client.create_run(experiment, run_name=run.name).info.run_id
        values = [
            Param(key, str(value)[:_LONGEST_PARAMETER]) for key, value in plain_values(run.settings).items()
        ]
        client.log_batch(created, params=values)  # only once: MLflow lets no parameter change
        return created

    def log(points: list[Point]) -> None:
        metrics = [
            Metric(name, value, int(point.seconds * 1000), point.step)
            for point in points
            for name, value in point.values.items()
        ]
        client.log_batch(run_id, metrics=metrics)

    def exists(known: str) -> bool:
        """The default store is in the working directory, and a run may resume from another."""
        try:
            return client.get_run(known).info.lifecycle_stage == "active"
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    client = mlflow.MlflowClient()
    run_id = run.id_in("mlflow", create, exists)
    client.update_run(run_id, status="RUNNING")
    note(f"Logging to MLflow as run {run_id}.")
    try:
        yield log
    finally:
        client.set_terminated(run_id, "FAILED" if failed() else "FINISHED")


CLIENTS: dict[str, Client] = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}


class Tracker:
    """One of `CLIENTS`. After its first failure, which is a warning, it is given nothing more."""

    def __init__(self, name: str, run: TrackedRun) -> None:
        self._name, self._run, self._run_failed = name, run, False
        self._queue: queue.SimpleQueue[Point | None] = queue.SimpleQueue()
        self._started = threading.Event()
        # The other ranks wait while this one does, and end the job if that lasts for its --timeout.
        self._wait_seconds = min(_LONGEST_WAIT_SECONDS, run.settings.ranks.timeout / (len(CLIENTS) + 1))
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)

    def __enter__(self) -> "Tracker":
        self._thread.start()
        self._started.wait(self._wait_seconds)  # so that its imports do not race with those of the first step
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._run_failed = error is not None
        self._queue.put(None)
        self._thread.join(self._wait_seconds)
        if self._thread.is_alive():
            self._warn(f"has not finished after {self._wait_seconds:g} s, and is left behind")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        if self._thread.is_alive():
            self._queue.put(Point(step, values, time.time()))

    def _serve(self) -> None:
        try:
            with CLIENTS[self._name](self._run, lambda: self._run_failed) as log:
                self._started.set()
                while True:
                    # All that has queued up goes at once, so that a slow server does not fall ever further behind.
                    waiting = [self._queue.get() for _ in range(max(self._queue.qsize(), 1))]
                    if points := [point for point in waiting if point]:
                        log(points)
                    if waiting[-1] is None:
                        return
        except (Exception, SystemExit) as error:
            self._warn(f"has failed, and gets no more metrics: {first_line(error)}")
        finally:
            self._started.set()

    def _warn(self, what: str) -> None:
        warn(
            f"--report-to {self._name} {what}. The run is not affected, and its metrics are all in {METRICS_NAME}."
        )
