"""`prep pack`: cut a stage-one folder, or shards of another world size, into one file per rank."""

from pathlib import Path

from loftshard.base.cache import was_trained_on
from loftshard.base.console import Progress, note, quoted, size_text, warn
from loftshard.format.hub import open_folder
from loftshard.format.manifest import MANIFEST_NAME, REPORT, SHARDS, WEIGHTS
from loftshard.format.publish import building, check_destination, check_disk_space
from loftshard.format.reader import ModelFolder
from loftshard.format.replaced import keep_replaced
from loftshard.format.safetensors_io import element_bytes
from loftshard.format.writer import write_shards
from prep.settings import PackSettings


def run_pack(settings: PackSettings) -> Path:
    origin = open_folder(settings.from_)
    manifest, out = origin.manifest, settings.out
    check_destination(out, SHARDS)
    check_disk_space(out, sum(file.size for file in manifest.files if file.role != REPORT))
    world_size = settings.world_size or _gpu_count() or 1
    note(f"Packing {settings.from_} for a world size of {world_size} into {out}.")
    total = sum(parameter.elements * element_bytes(parameter.dtype) for parameter in manifest.parameters)
    with (
        building(out, SHARDS) as work,
        Progress("Packing", total, "B") as progress,
    ):
        if (out / MANIFEST_NAME).exists() and (
            old := ModelFolder(out)
        ).manifest.model_id != manifest.model_id:
            _set_aside_or_warn(old)
        packed = write_shards(origin, work, world_size, progress.update)
    size = size_text(packed.files_with(WEIGHTS)[0].size)
    note(f"Each rank's file is {size}. Next: train --shards {quoted(out)}")
    return out


def _set_aside_or_warn(old: ModelFolder) -> None:
    if was_trained_on(old.manifest.model_id):
        note(
            f"The other model in {old.path} has been trained on, so its shards are kept in {keep_replaced(old)}. "
            "Give that as --shards with its runs, or delete it if you no longer need them."
        )
    else:
        warn(
            f"This replaces another model in {old.path}. No run on this machine is known to need it; one that "
            "was trained on it elsewhere cannot be used without it."
        )


def _gpu_count() -> int:
    import torch

    return torch.accelerator.device_count()
