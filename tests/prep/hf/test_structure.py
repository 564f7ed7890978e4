"""The survey finds every matrix, and leaves only norms, biases and routers in 16 bits."""

import pytest
import torch
from transformers import AutoConfig

from prep.hf.dry_run import TOKENS, dry_run
from prep.hf.meta_model import build_meta_model
from prep.hf.structure import MatrixSite, read_structure
from tests.support.models import FAMILIES, OTHER_FAMILIES

SHAPES = FAMILIES | OTHER_FAMILIES
ROUTERS = ("gate.weight", "router.weight", "shared_expert_gate.weight")


def meta_model(family):
    special = {"vocab_size": 260, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return build_meta_model(AutoConfig.for_model(family, **SHAPES[family], **special))


@pytest.mark.parametrize("family", SHAPES)
def test_every_parameter_is_sorted_and_no_matrix_is_left_in_16_bits(family):
    model = meta_model(family)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    structure = read_structure(model)
    matrices = [matrix.name for layer in structure.layers for matrix in layer.matrices]
    ordinary = [name for layer in structure.layers for name in layer.ordinary]
    tied = [name for names in structure.aliases.values() for name in names]
    assert len(structure.layers) == 2
    assert sorted([*matrices, *ordinary, *structure.outer, *tied]) == sorted(parameters)
    assert not any(name.endswith(ROUTERS) for name in matrices)
    for name in ordinary:
        assert parameters[name].ndim == 1 or name.endswith((*ROUTERS, "bias", "norm.weight")), name
    # The rehearsal runs, and leaves the meta_model as it was.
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


def test_a_skeleton_has_real_float32_frequencies_and_keeps_its_tie():
    model = meta_model("llama")
    frequencies = model.model.rotary_emb.inv_freq
    assert frequencies.dtype is torch.float32 and not frequencies.is_meta
    assert read_structure(model).aliases == {"model.embed_tokens.weight": ("lm_head.weight",)}
