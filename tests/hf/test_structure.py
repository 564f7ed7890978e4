"""`read_structure` finds every matrix, and leaves only norms, biases and routers in 16 bits."""

import re

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig

from loftshard.base.errors import UserError
from loftshard.hf.dry_run import TOKENS, dry_run, replaced_forward
from loftshard.hf.meta_model import build_meta_model
from loftshard.hf.structure import MatrixSite, check_forward, read_structure
from loftshard.hf.text_config import TextConfig
from tests.support.models import FAMILIES, OTHER_FAMILIES

GROUPED = ("o_a_proj.weight", "_hc.fn")  # DeepSeek-V4's, which are no plain linear layers
SHAPES = FAMILIES | OTHER_FAMILIES
ROUTERS = ("gate.weight", "router.weight", "shared_expert_gate.weight")


def meta_model(family):
    special = {"vocab_size": 260, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return build_meta_model(AutoConfig.for_model(family, **SHAPES[family], **special))


@pytest.mark.parametrize("family", SHAPES)
def test_the_matrices_are_the_layers_weights_but_for_norms_biases_and_routers(family):
    model = meta_model(family)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    structure = read_structure(model)
    check_forward(model, structure.layers)
    # Expected from names and shapes alone, which the product does not go by.
    in_layers = {name: found[0] for name in parameters if (found := re.match(r"[a-z_.]+\.\d+(?=\.)", name))}
    expected = {
        name: (layer, parameters[name].numel())
        for name, layer in in_layers.items()
        if parameters[name].ndim > 1 and not name.endswith((*ROUTERS, *GROUPED, "bias", "norm.weight"))
    }
    assert {
        matrix.name: (layer.name, matrix.rows * matrix.columns * (matrix.experts or 1))
        for layer in structure.layers
        for matrix in layer.matrices
    } == expected
    assert {name for layer in structure.layers for name in layer.ordinary} == in_layers.keys() - expected
    assert set(structure.outer) == dict(model.named_parameters()).keys() - in_layers
    assert {f"{structure.stack}.0", f"{structure.stack}.1"} == set(in_layers.values())
    assert structure.text.vocab_size == 260
    # The dry run works, and leaves the meta model as it was.
    assert dry_run(model).logits.shape == (TOKENS, 260)
    assert all(
        p.is_meta and p is parameters[name] for name, p in model.named_parameters(remove_duplicate=False)
    )
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("family", "site"),
    [
        ("gpt2", MatrixSite("transformer.h.0.attn.c_attn.weight", 240, 80, transposed=True)),
        ("phi3", MatrixSite("model.layers.0.mlp.gate_up_proj.weight", 272, 80)),
        ("mixtral", MatrixSite("model.layers.0.mlp.experts.down_proj", 80, 48, 12)),
        ("gpt_oss", MatrixSite("model.layers.0.mlp.experts.gate_up_proj", 96, 80, 4, transposed=True)),
    ],
)
def test_rows_are_outputs_however_the_family_stores_them(family, site):
    assert site in read_structure(meta_model(family)).layers[0].matrices


def test_a_meta_model_has_real_float32_frequencies_and_keeps_its_tie():
    model = meta_model("llama")
    frequencies = model.model.rotary_emb.inv_freq
    assert frequencies.dtype is torch.float32 and not frequencies.is_meta
    assert read_structure(model).aliases == {"model.embed_tokens.weight": ("lm_head.weight",)}


def test_a_failed_dry_run_is_refused_with_its_reason():
    model = meta_model("llama")
    with replaced_forward(model.model.norm, lambda _: 1 / 0), pytest.raises(UserError) as refusal:
        check_forward(model, read_structure(model).layers)
    assert "failed (ZeroDivisionError: division by zero)" in str(refusal.value)


def test_replaced_forwards_nest_and_are_undone_after_an_error():
    module = torch.nn.Identity()
    with replaced_forward(module, lambda x: x + 1):
        with pytest.raises(ZeroDivisionError), replaced_forward(module, lambda x: x / 0):
            module(1)
        assert module(1) == 2
    assert module(1) == 1 and "forward" not in vars(module)


def test_sizes_come_from_a_nested_text_config():
    sizes = {"vocab_size": 300, "hidden_size": 64, "max_position_embeddings": 99}
    text = TextConfig.of(AutoConfig.for_model("gemma3", text_config=sizes))
    assert (text.vocab_size, text.hidden_size, text.max_positions, text.has_rope) == (300, 64, 99, True)


def test_sizes_may_differ_from_layer_to_layer():
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "num_experts_per_tok": 2}
    second = {"num_attention_heads": 16, "num_key_value_heads": 1, "num_experts_per_tok": 3}
    text = TextConfig.of(AutoConfig.for_model("mixtral", **sizes, per_layer_config={1: second}))
    assert (text.attention_heads, text.key_value_heads, text.experts_per_token) == (16, 1, 3)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama4_text", {"num_local_experts": 4}),  # fills its experts with zeros
        ("falcon_h1", {"mamba_d_ssm": 128, "mamba_d_state": 16}),  # pads 128 heads' scan to a chunk of 256
    ],
)
def test_a_real_layers_structure_is_read_without_large_allocations(family, sizes):
    config = AutoConfig.for_model(family, num_hidden_layers=1, **sizes)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        model = build_meta_model(config)
        check_forward(model, read_structure(model).layers)
    # The largest of those that are written to; `empty` only reserves addresses.
    written = (event.cpu_memory_usage for event in recording.events() if event.name != "aten::empty")
    assert max(written) < 2**24
