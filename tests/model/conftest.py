import pytest
import torch

from loftshard.format.reader import ModelFolder
from loftshard.model.build import assemble_whole
from loftshard.model.compute import ModelOptions
from loftshard.quantize.settings import LoftqSettings
from prep.commands.loftq import run_loftq
from tests.support.models import save_tiny_model


@pytest.fixture
def whole(tmp_path):
    """Makes a family's packed model in this process. Its source is `tmp_path / "source"`."""

    def make(family, bits=16, dtype=torch.float32, options=None, targets=(), **model_details):
        source = save_tiny_model(tmp_path / "source", family, **model_details)
        settings = {
            "bits": bits,
            "rank": 4,
            "alpha": 8,
            "iters": 1,
            "calibration": "none",
            "target_modules": targets,
        }
        folder = ModelFolder(run_loftq(LoftqSettings(model=str(source), out=tmp_path / "loftq", **settings)))
        trained = frozenset(layer.lora_name for layer in folder.manifest.layers)
        options = ModelOptions(torch.device("cpu"), dtype, trained, **(options or {}))
        return assemble_whole(folder, options, folder.read), folder

    return make
