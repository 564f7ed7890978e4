import pytest
import torch

from prep.commands.loftq import run_loftq
from prep.format.reader import ModelFolder
from prep.settings import LoftqSettings
from tests.support.models import save_tiny_model
from train.model.build import assemble_whole
from train.model.options import ModelOptions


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
