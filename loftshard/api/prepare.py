"""Stages one and two, as a function."""

import os
from collections.abc import Sequence
from pathlib import Path

from loftshard.base.errors import explain_os_errors
from loftshard.base.options import user_path


def prepare(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str] = "out",
    *,
    world_size: int | None = None,
    recipe: str | os.PathLike[str] = "default",
    bits: float | None = None,
    rank: int | None = None,
    alpha: float | None = None,
    calibration: str | os.PathLike[str] | None = None,
    target_modules: Sequence[str] | None = None,
    seed: int | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
) -> Path:
    """Quantize `model` and pack it for `world_size` ranks, as `prep run` does. Returns the shard folder.

    The arguments mean what that command's flags do. One that is None takes the recipe's value.
    """
    from prep.commands.run import run_pipeline

    given = {
        "model": os.fspath(model),
        "bits": bits,
        "rank": rank,
        "alpha": alpha,
        "calibration": None if calibration is None else os.fspath(calibration),
        "target_modules": target_modules,
        "seed": seed,
        "trust_remote_code": trust_remote_code or None,
        "overwrite": overwrite or None,
    }
    overrides = {name: value for name, value in given.items() if value is not None}
    with explain_os_errors():
        return run_pipeline(os.fspath(recipe), overrides, world_size, user_path(out))
