"""The fused layer is offered exactly the layers that compute its formula."""

import pytest
import torch

from prep.format.reader import ModelFolder
from tests.support.random_shards import SHAPES, write_random_shards
from train.model.build import assemble
from train.model.fused.probe import LayerShape, probe_layer
from train.model.options import ModelOptions

SMALL = SHAPES["tiny"] | {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
BOTH, NEITHER = [True, True], [False, False]
# Each that is refused has Llama's module names, or nearly, and differs in the way that its comment says.
FAMILIES = [
    ("llama", {}, BOTH),
    ("mistral", {"sliding_window": 4}, BOTH),
    ("qwen2", {}, BOTH),
    ("qwen3", {}, BOTH),
    ("granite", {"attention_multiplier": 0.1}, BOTH),
    ("granite", {"residual_multiplier": 0.99}, NEITHER),  # scales what it adds to the stream
    ("llama", {"hidden_act": "gelu"}, NEITHER),
    ("gemma", {"hidden_act": "silu"}, NEITHER),  # its norms multiply by 1 + weight
    ("gemma2", {}, NEITHER),  # four norms
    ("olmo2", {}, NEITHER),  # norms after the blocks
    ("helium", {}, NEITHER),  # rotates neighbouring elements
    ("ministral3", {}, NEITHER),  # scales the queries at far positions
    ("smollm3", {"no_rope_layers": [1, 0]}, [True, False]),  # no rotation in its second layer
    ("phi3", {}, NEITHER),  # q, k and v are one matrix
]


@pytest.mark.parametrize(("family", "changes", "fitting"), FAMILIES, ids=[entry[0] for entry in FAMILIES])
def test_only_layers_that_compute_the_formula_fit(tmp_path, family, changes, fitting):
    shards = write_random_shards(tmp_path / "shards", SMALL | {"model_type": family, **changes}, lora_rank=4)
    model = assemble(ModelFolder(shards), ModelOptions(torch.device("cpu"), torch.bfloat16))
    before, random_state = list(model.parameters()), torch.get_rng_state()
    assert [isinstance(probe_layer(layer), LayerShape) for layer in model.layers] == fitting
    assert list(map(id, model.parameters())) == list(map(id, before))
    assert torch.equal(torch.get_rng_state(), random_state)
