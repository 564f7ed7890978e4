"""With RoPE that depends on the length, an example is rotated as transformers rotates it alone."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from loftshard.data.batch import collate
from loftshard.format.reader import ModelFolder
from loftshard.model.build import assemble_whole
from loftshard.model.compute import ModelOptions
from tests.support.models import VOCAB_SIZE
from tests.support.shards import make_shards

LIMIT = 16
LONG = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "factor": 8.0,
    "original_max_position_embeddings": LIMIT,
    "short_factor": [1.0] * 10,
    "long_factor": [1.0 + 4 * index for index in range(10)],
}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0}
BY_LAYER = {"full_attention": DYNAMIC, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("family", "details"),
    [
        ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": LIMIT}),
        ("phimoe", {"rope_parameters": LONG | {"short_mscale": 1.0, "long_mscale": 1.5}}),
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": LIMIT}),
        ("gemma3_text", {"rope_parameters": BY_LAYER, "max_position_embeddings": LIMIT}),
    ],
)
@torch.no_grad()
def test_a_long_example_changes_no_other_in_its_pass_or_the_next(tmp_path, family, details):
    folder = ModelFolder(make_shards(tmp_path, family, model_details=details, bits=16))
    model = assemble_whole(folder, ModelOptions(torch.device("cpu"), torch.float32), folder.read)
    generator = np.random.default_rng(0)
    for lengths in ([[40, 5, LIMIT], [LIMIT + 1, 25]], [[LIMIT]], [[9], [30]]):
        rows = [[(generator.integers(VOCAB_SIZE, size=n), np.ones(n, bool)) for n in row] for row in lengths]
        expected = []
        for ids in (torch.from_numpy(ids) for row in rows for ids, _ in row):
            stock = AutoModelForCausalLM.from_pretrained(
                tmp_path / "source", dtype=torch.float32
            )  # it has state
            expected.append(stock(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0])
        torch.testing.assert_close(model(collate(rows)), torch.cat(expected), atol=1e-4, rtol=0)
