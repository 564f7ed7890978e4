"""`prep loftq`: run stage one on this process's device, and say what to do if it stops."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from loftshard.base.atomic import work_folder
from loftshard.base.console import note
from loftshard.base.distributed import World, joined_world
from loftshard.base.errors import UserError
from loftshard.data.record import Record
from loftshard.quantize.driver import quantize_model
from loftshard.quantize.settings import LoftqSettings, choose_model


def run_loftq(
    settings: LoftqSettings, shards: Path | None = None, streams: Sequence[Iterable[Record]] = ()
) -> Path:
    with joined_world() as world:
        try:
            quantize_model(_with_model(settings, world), world, shards, streams)
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"The GPU {world.device} ran out of memory. Free it and run again, which resumes; or lower "
                "--calibration-tokens, use --calibration none, or set CUDA_VISIBLE_DEVICES= to run on the CPU."
            ) from error
        except KeyboardInterrupt:
            if world.is_main and work_folder(settings.out).exists():
                note("Interrupted. Run the same command to resume after the last finished layer.")
            raise
    return settings.out


def _with_model(settings: LoftqSettings, world: World) -> LoftqSettings:
    name, shown = choose_model(settings.model)
    if world.is_main:
        note(
            f"Preparing {shown}: {settings.bits:g} bits, rank {settings.rank}, "
            f"calibration {settings.calibration}, on {world.device.type}."
        )
    return replace(settings, model=name)
