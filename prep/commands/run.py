"""`prep run`: both stages, from a recipe."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from loftshard.base.distributed import is_main_process
from loftshard.base.job_file import PACK
from loftshard.quantize.settings import LoftqSettings
from prep.commands.loftq import run_loftq
from prep.commands.pack import run_pack
from prep.recipe import load_recipe, loftq_values
from prep.settings import PackSettings


def run_pipeline(
    pipeline: str, overrides: Mapping[str, Any], world_size: int | None, out: Path | None
) -> Path:
    """Write stage one to `out`/loftq and the shards to `out`. The arguments take the place of the recipe's values."""
    recipe = load_recipe(pipeline)
    values, packing = loftq_values(recipe), recipe.values(PACK, PackSettings)
    if out:
        values["out"], packing["out"] = out / "loftq", out
    if world_size is not None:
        packing["world_size"] = world_size
    loftq = LoftqSettings(**values | dict(overrides))
    pack = replace(PackSettings(**packing), from_=loftq.out, overwrite=loftq.overwrite)
    run_loftq(loftq, shards=pack.out)
    if is_main_process():  # Under torchrun every process shares stage one, and the first packs.
        run_pack(pack)
    return pack.out
