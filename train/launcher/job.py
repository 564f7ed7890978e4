"""Run a training or evaluation job: as one rank if a launcher has made us one, else by starting the ranks."""

from typing import Any

from loftshard.base.console import note
from loftshard.base.distributed import world_from_environment
from loftshard.run.settings import ModelSettings, TrainSettings
from train.launcher.spawn import check_world_size, launch
from train.launcher.stopping import ignoring_lost_output
from train.launcher.worker import run_rank
from train.preflight import check_job, open_job


def run_job(settings: ModelSettings) -> Any:
    """Returns the run folder, or an evaluation's fields. Under another launcher, only rank 0 gets a result."""
    world = world_from_environment()
    is_main = world is None or world.is_main
    with ignoring_lost_output():
        if world is None:
            job = open_job(settings)
            check_world_size(job.world_size)
            check_job(job)
        if is_main and isinstance(settings, TrainSettings):
            data = ", ".join(settings.data) or "the packaged sample (give --data for your own)"
            into = f", into {settings.out}" if settings.out else ""
            note(f"Training the shards in {settings.shards} on {data}{into}.")
        result = run_rank(settings, world) if world else launch(settings, job.world_size)
    return result if is_main else None
