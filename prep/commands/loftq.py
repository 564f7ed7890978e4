"""`prep loftq`: run stage one on this process's device, and say what to do if it stops."""

from dataclasses import replace
from pathlib import Path

import torch

from prep.atomic import work_folder
from prep.console import note
from prep.distributed import World, joined_world
from prep.errors import UserError
from prep.quantize.driver import quantize_model
from prep.settings import LoftqSettings, choose_model


def run_loftq(settings: LoftqSettings) -> Path:
    with joined_world() as world:
        try:
            quantize_model(_with_model(settings, world), world)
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
