import json

import torch

from loftshard.format.reader import ModelFolder
from loftshard.model.build import assemble_whole
from loftshard.model.compute import ModelOptions
from loftshard.model.padded import run_padded
from tests.support import reference
from tests.support.shards import make_shards


def test_a_config_that_asks_for_router_logits_still_gives_the_logits(tmp_path):
    details = {"output_router_logits": True, "num_hidden_layers": 1, "num_local_experts": 2}
    shards = make_shards(
        tmp_path, "mixtral", model_details=details, bits=2.5, rank=0, alpha=None, calibration_tokens=64
    )
    assert json.loads((shards / "config.json").read_text())["output_router_logits"]
    folder, ids = ModelFolder(shards), torch.arange(5, 12)[None]
    model = assemble_whole(folder, ModelOptions(torch.device("cpu"), torch.float32), folder.read)
    _, logits = run_padded(model, ids, None, None, None, True)
    torch.testing.assert_close(logits, reference.stock_model(shards)(ids).logits, atol=1e-4, rtol=1e-4)
