"""Run a training or evaluation job: as one rank if a launcher has made us one, else by starting the ranks."""

from typing import Any

from prep.console import note
from prep.distributed import world_from_environment
from train.launcher.spawn import launch
from train.launcher.worker import run_rank
from train.preflight import check_job
from train.settings import ModelSettings, TrainSettings


def run_job(settings: ModelSettings) -> Any:
    """The job's result: a run's folder, or an evaluation's fields. None on every rank but the first."""
    world = world_from_environment()
    speaks = world is None or world.process_rank == 0
    world_size = world.world_size if world else check_job(settings).world_size
    if speaks and isinstance(settings, TrainSettings):
        data = settings.data or "the packaged sample (give --data for your own)"
        note(f"Training {settings.shards} on {data}, into {settings.out}.")
    result = run_rank(settings, world) if world else launch(settings, world_size)
    return result if speaks else None
