"""`prep pack`: cut a stage-one folder, or shards of another world size, into one file per rank."""

from pathlib import Path

from loftshard.base.atomic import work_folder
from loftshard.base.console import Progress, note, quoted, size_text
from loftshard.format.hub import open_folder
from loftshard.format.manifest import REPORT, SHARDS, WEIGHTS
from loftshard.format.publish import building, check_destination, check_disk_space, other_model
from loftshard.format.safetensors_io import element_bytes
from loftshard.format.writer import write_shards
from prep.settings import PackSettings


def run_pack(settings: PackSettings, says_next: bool = True) -> Path:
    origin = open_folder(settings.from_)
    manifest, out = origin.manifest, settings.out
    old = check_destination(out, SHARDS)
    if old and old.model_id != manifest.model_id and not settings.overwrite:
        raise other_model(out, old)
    check_disk_space(out, sum(file.size for file in manifest.files if file.role != REPORT), work_folder(out))
    world_size = settings.world_size or _gpu_count() or 1
    note(f"Packing {settings.from_} for a world size of {world_size} into {out}.")
    total = sum(parameter.elements * element_bytes(parameter.dtype) for parameter in manifest.parameters)
    with (
        building(out, SHARDS, replaces=old.model_id if old else None) as work,
        Progress("Packing", total, "B") as progress,
    ):
        packed = write_shards(origin, work, world_size, progress.update)
    size = size_text(packed.files_with(WEIGHTS)[0].size)
    note(f"Each rank's file is {size}." + f" Next: train --shards {quoted(out)}" * says_next)
    return out


def _gpu_count() -> int:
    import torch

    return torch.accelerator.device_count()
