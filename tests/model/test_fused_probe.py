"""The probes give the fused layer exactly what it can compute, and leave the rest to stock code."""

import pytest
import torch
from transformers import CONFIG_MAPPING

from loftshard.format.reader import ModelFolder
from loftshard.model.build import assemble
from loftshard.model.compute import ModelOptions
from loftshard.model.fused import select
from tests.support.random_shards import SHAPES, write_random_shards

SMALL = SHAPES["tiny"] | {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
GEMMA4 = {"global_head_dim": 32, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 512}
LATENT = {
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 16,
    "first_k_dense_replace": 1,
}
SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
# Nearly all have Llama's module names. What every layer's path must begin with:
FAMILIES = [
    ("llama", {}, "fused"),
    ("gemma", {}, "fused"),
    ("gemma4_text", GEMMA4, "fused"),
    ("smollm3", {"no_rope_layers": [1, 0]}, "fused"),
    ("llama", {"hidden_act": "gelu"}, "fused around mlp (its gate"),  # the exact GELU
    ("arcee", {}, "fused around mlp (it is not a gated MLP"),
    ("helium", {}, "fused around self_attn (its queries go through more"),  # rotates neighbouring elements
    ("ministral3", {}, "fused around self_attn (its queries"),  # scales the queries at far positions
    ("olmo2", {}, "fused"),
    ("mixtral", EXPERTS, "fused"),
    ("gpt_oss", EXPERTS, "fused"),
    ("mixtral", EXPERTS | {"hidden_act": "relu"}, "fused around mlp (its experts' activation"),
    ("qwen2_moe", EXPERTS | {"num_experts": 4}, "fused"),
    ("minimax_m2", EXPERTS, "fused"),  # Its router has a sigmoid and a correction.
    ("deepseek_v3", LATENT, "fused"),
    ("glm4_moe_lite", LATENT, "fused"),
    ("laguna", EXPERTS | {"num_experts": 4, "moe_router_logit_softcapping": 30.0}, "fused around"),
    ("granitemoe", EXPERTS, "fused"),
    ("starcoder2", {}, "stock (input_layernorm is not an RMSNorm"),
    ("cohere", {}, "stock (its parts do not each read"),  # attention and the MLP side by side
    ("gemma4_text", GEMMA4 | {"hidden_size_per_layer_input": 8}, "fused"),
    ("gemma4_text", GEMMA4 | SHARING, "fused"),  # Later layers read the keys of earlier ones.
]


@pytest.mark.parametrize(("family", "changes", "path"), FAMILIES, ids=[entry[0] for entry in FAMILIES])
def test_only_what_fits_is_fused(tmp_path, monkeypatch, family, changes, path):
    if family not in CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks the family")
    monkeypatch.setattr(select, "why_not_triton", lambda _: None)
    shards = write_random_shards(tmp_path / "shards", SMALL | {"model_type": family, **changes}, lora_rank=4)
    random_state = torch.get_rng_state()
    model = assemble(ModelFolder(shards), ModelOptions(torch.device("cpu"), torch.bfloat16, compile=False))
    for found in map(str, model.paths.layers):
        assert (found if path == "fused" else found[: len(path)]) == path, model.paths.text()
    assert all(parameter.is_meta for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
