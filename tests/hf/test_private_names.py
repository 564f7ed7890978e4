"""transformers' private names still exist and behave as loftshard/hf assumes, and no other package uses them."""

import ast
import inspect
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accelerate import PartialState
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, Trainer, TrainingArguments
from transformers.integrations import deepspeed as zero3_integration

from loftshard.hf import weights
from loftshard.hf.layer import attention, moe
from loftshard.hf.meta_model import build_meta_model
from tests.support.models import FAMILIES

ROOT = Path(__file__).parents[2]
PRIVATE = {
    "_adjust_missing_and_unexpected_keys",
    "_apply_gate",
    "_apply_post_expert_norm",
    "_attn_implementation",
    "_hf_deepspeed_config_weak_ref",
    "_keep_in_fp32_modules",
    "_keep_in_fp32_modules_strict",
    "_supports_attention_backend",
    "_supports_flash_attn",
    "_supports_sdpa",
}
# In a model with towers these are not in the top-level config, so they are read through `TextConfig`.
NESTED = {"vocab_size", "hidden_size", "max_position_embeddings", "rope_parameters", "attn_logit_softcapping"}
PUBLIC_MODULES = {"transformers", "transformers.modeling_outputs"}


def meta_model(family, **details):
    return build_meta_model(AutoConfig.for_model(family, **FAMILIES[family]), **details)


def forbidden(node):
    match node:
        case ast.ImportFrom(module=str(name)) | ast.alias(name=name):
            return name.startswith("transformers.") and name not in PUBLIC_MODULES
        case (
            ast.Attribute(value=owner, attr=name)
            | ast.Call(func=ast.Name("getattr" | "hasattr"), args=[owner, ast.Constant(name), *_])
        ):
            of_model_config = ast.unparse(owner).endswith("config") and "text" not in ast.unparse(owner)
            return name in PRIVATE or (name in NESTED and of_model_config)
    return False


def test_only_loftshard_hf_uses_private_names_or_reads_sizes_from_a_config():
    paths = [path for package in ("loftshard", "prep", "train") for path in (ROOT / package).rglob("*.py")]
    uses = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if forbidden(node)
    ]
    outside = [use for use in uses if not use.startswith("loftshard/hf/")]
    assert uses and outside == []


@pytest.mark.parametrize(
    ("function", "leading", "keywords"),
    [
        (weights.get_model_conversion_mapping, "model", ""),
        (weights.rename_source_key, "source_key weight_renamings weight_converters", "meta_state_dict"),
        (weights.revert_weight_conversion, "model state_dict", ""),
        (weights.WeightConverter.add_tensor, "self target_key source_key source_pattern future", ""),
        (weights.WeightConverter.convert, "self layer_name", "model config"),
        (attention.sdpa_attention_forward, "module query key value attention_mask", "scaling"),
        (attention.sdpa_mask, "", "local_size allow_is_causal_skip"),
        # loftshard/api/hf_trainer.py wraps these.
        (Trainer.__init__, "self model", ""),
        (Trainer.train, "self", ""),
        (Trainer.save_model, "self output_dir", ""),
    ],
)
def test_signatures(function, leading, keywords):
    names = list(inspect.signature(function).parameters)
    assert names[: len(leading.split())] == leading.split()
    assert set(keywords.split()) <= set(names)


def test_a_family_says_which_attention_it_takes_and_a_model_which_it_uses():
    assert attention.has_plain_attention(AutoConfig.for_model("llama"))
    assert attention.has_plain_attention(AutoConfig.for_model("gpt_oss"))
    assert not attention.has_plain_attention(AutoConfig.for_model("bloom"))
    for name in ("eager", "sdpa"):
        assert (
            attention.attention_implementation(meta_model("llama", attn_implementation=name).config) == name
        )


def test_a_zero3_config_is_hidden_while_a_meta_model_is_built(monkeypatch):
    zero3 = SimpleNamespace(is_zero3=lambda: True)
    monkeypatch.setattr(zero3_integration, "_hf_deepspeed_config_weak_ref", lambda: zero3)
    assert zero3_integration.is_deepspeed_zero3_enabled()
    assert all(p.is_meta and not hasattr(p, "ds_id") for p in meta_model("llama").parameters())
    assert zero3_integration.is_deepspeed_zero3_enabled()


def test_families_list_the_modules_that_keep_float32():
    family = MODEL_FOR_CAUSAL_LM_MAPPING[type(AutoConfig.for_model("deepseek_v3"))]
    assert "e_score_correction_bias" in family._keep_in_fp32_modules_strict
    model = meta_model("llama")
    assert not weights.bitsandbytes_skips(model, "model.layers.0.mlp.up_proj", ["lm_head"])
    assert weights.bitsandbytes_skips(model, "lm_head", ["lm_head"])


def test_a_model_drops_the_unexpected_keys_that_are_harmless():
    report = SimpleNamespace(missing_keys=set(), unexpected_keys={"x.rotary_emb.inv_freq", "other"})
    meta_model("llama")._adjust_missing_and_unexpected_keys(report)
    assert report.unexpected_keys == {"other"}


def test_stacked_experts_are_recognised_and_gate_by_their_first_half():
    mlp = meta_model("mixtral").model.layers[0].mlp
    assert moe.holds_experts(mlp.experts) and not moe.holds_experts(mlp)
    assert not mlp.experts.has_bias and not moe.has_output_norm(mlp.experts)
    x = torch.linspace(-3, 3, 8)[None]
    torch.testing.assert_close(moe.activate(mlp.experts, x), torch.nn.functional.silu(x[:, :4]) * x[:, 4:])


def test_trainer_has_the_state_that_its_patch_reads(tmp_path):
    arguments = TrainingArguments(tmp_path, label_smoothing_factor=0.1, use_cpu=True, report_to=[])
    model = torch.nn.Linear(1, 1)
    model.config = AutoConfig.for_model("llama")
    trainer = Trainer(model, arguments)
    assert (trainer.optimizer, trainer.deepspeed, trainer.state.global_step) == (None, None, 0)
    assert (arguments.use_liger_kernel, arguments.torch_compile) == (False, False)
    assert "shift_labels" in inspect.signature(trainer.label_smoother).parameters
    assert {"backend", "num_processes", "process_index", "local_process_index"} <= vars(PartialState()).keys()
    assert vars(PartialState()) is vars(PartialState())
