"""`prep run`: both stages, from a recipe."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loftshard.base.distributed import is_main_process
from loftshard.quantize.settings import LoftqSettings
from prep.commands.loftq import run_loftq
from prep.commands.pack import run_pack
from prep.recipe import load_recipe
from prep.settings import PackSettings


def run_pipeline(pipeline: str, overrides: Mapping[str, Any], world_size: int | None, out: Path) -> Path:
    """Write stage one to `out`/loftq and the shards to `out`. `overrides` take the place of the recipe's values."""
    recipe = load_recipe(pipeline)
    loftq = LoftqSettings(**{**recipe.loftq, **overrides, "out": out / "loftq"})
    world_size = recipe.world_size if world_size is None else world_size
    pack = PackSettings(from_=loftq.out, world_size=world_size, out=out, overwrite=loftq.overwrite)
    run_loftq(loftq, shards=out)
    if is_main_process():  # Under torchrun every process shares stage one, and the first packs.
        run_pack(pack)
    return out
