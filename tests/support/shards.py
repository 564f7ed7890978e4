"""Shard folders of tiny random models, made by the product's own two stages."""

from loftshard.quantize.settings import LoftqSettings
from prep.commands.loftq import run_loftq
from prep.commands.pack import run_pack
from prep.settings import PackSettings
from tests.support.models import save_tiny_model


def make_shards(folder, family="llama", world_size=1, model_details=None, **loftq_settings):
    """Writes `folder/source`, `folder/loftq` and `folder/shards`, and returns the last."""
    source = save_tiny_model(folder / "source", family, **(model_details or {}))
    settings = {"rank": 4, "alpha": 8, "calibration": "none", **loftq_settings}
    stage_one = run_loftq(LoftqSettings(model=str(source), out=folder / "loftq", **settings))
    return reshard(stage_one, world_size, folder / "shards", settings.get("overwrite", False))


def reshard(origin, world_size, out, overwrite=False):
    return run_pack(PackSettings(from_=origin, world_size=world_size, out=out, overwrite=overwrite))
