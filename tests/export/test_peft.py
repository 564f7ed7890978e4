import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from loftshard.base.errors import UserError
from loftshard.quantize.settings import Rule
from tests.support.models import FAMILIES

# PEFT only warns about a key that it did not load, a pattern that matched nothing or a wrong fan_in_fan_out.
# Version 0.21 also calls a pattern for experts unmatched, although it applies it.
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning:peft",
    "error::RuntimeWarning:peft",
    "ignore:.*did not match any targeted module and .*experts:RuntimeWarning",
)

MIXED = (Rule("*.0.*q_proj", lora_rank=7), Rule("*o_proj", lora_rank=2), Rule("*.1.*v_proj", lora_rank=0))


def load(folder):
    return AutoPeftModelForCausalLM.from_pretrained(folder)


def config_of(folder):
    return json.loads((folder / "adapter_config.json").read_text())


@pytest.mark.parametrize("family", FAMILIES)
def test_stock_peft_gives_each_familys_logits(family, family_run, tmp_path):
    trained = family_run(family)
    assert trained.error_of(load(trained.export(tmp_path / "peft", format="peft"))) < 1e-5


@pytest.mark.parametrize("alpha", [None, 0.7])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_mixed_ranks_and_widths_at_any_alpha(family, alpha, train, tmp_path):
    rules = (*MIXED, Rule("*.0.*up_proj", bits=2, lora_rank=3), Rule("*.1.*down_proj", bits=16, lora_rank=0))
    trained = train(family, alpha=alpha, rules=rules)
    assert {matrix.lora_rank for matrix in trained.shards.manifest.matrices} == {0, 2, 3, 4, 7}
    assert trained.error_of(load(trained.export(tmp_path / "peft", format="peft"))) < 1e-5


@pytest.mark.parametrize("targets", [("gate_up_proj",), ("down_proj",), ("q_proj",)])
def test_some_of_an_experts_matrices_may_have_no_adapter(targets, train, tmp_path):
    trained = train("olmoe", target_modules=targets)
    assert trained.error_of(load(trained.export(tmp_path / "peft", format="peft"))) < 1e-5


@pytest.mark.parametrize(
    ("family", "details"),
    [
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 16}),
        ("qwen2_moe", {"num_experts": 6, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 24}),
        ("qwen3_moe", {"mlp_only_layers": [0]}),
    ],
)
def test_transposed_experts_shared_experts_and_dense_layers(family, details, train, tmp_path):
    trained = train(family, model_details=details)
    assert trained.error_of(load(trained.export(tmp_path / "peft", format="peft"))) < 1e-5


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_base_is_q_with_the_trained_embeddings_and_merging_gives_the_model(family, train, tmp_path):
    trained = train(family, also=("embed_tokens.weight", "wte.weight"))
    out = trained.export(tmp_path / "peft", format="peft")
    expected = trained.weights(adapted=False)
    for name, parameter in AutoModelForCausalLM.from_pretrained(out / "base").named_parameters():
        assert torch.equal(parameter, expected[name].float())
    assert config_of(out)["init_lora_weights"] is True
    assert trained.error_of(load(out).merge_and_unload()) < 1e-5


def test_a_uniform_adapter_has_a_plain_config_and_its_tokenizer(family_run, tmp_path):
    out = family_run("gpt2").export(tmp_path / "peft", format="peft", dtype="bfloat16")
    config = config_of(out)
    assert (config["r"], config["lora_alpha"], config["rank_pattern"], config["alpha_pattern"]) == (
        4,
        5.5,
        {},
        {},
    )
    assert config["target_modules"] == ["c_attn", "c_fc", "c_proj"]
    assert (
        AutoTokenizer.from_pretrained(out)("a").input_ids
        == AutoTokenizer.from_pretrained(out / "base")("a").input_ids
    )
    assert family_run("gpt2").error_of(load(out)) < 0.02


@pytest.mark.parametrize("vocab_size", [256, 320])
def test_embeddings_keep_their_size_whatever_the_tokenizers(vocab_size, train, tmp_path):
    trained = train(model_details={"vocab_size": vocab_size})
    model = load(trained.export(tmp_path / "peft", format="peft"))
    assert len(model.get_input_embeddings().weight) == vocab_size
    assert trained.error_of(model) < 1e-5


def test_a_relative_out_loads_from_anywhere_and_both_ways_after_a_move(family_run, tmp_path, monkeypatch):
    trained = family_run("llama")
    monkeypatch.chdir(tmp_path)
    trained.export("peft", format="peft")
    monkeypatch.chdir(trained.folder)
    assert trained.error_of(load(tmp_path / "peft")) < 1e-5
    moved = (tmp_path / "peft").rename(tmp_path / "moved")
    by_hand = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(moved / "base"), moved)
    assert trained.error_of(by_hand) < 1e-5
    config = {**config_of(moved), "base_model_name_or_path": str(moved / "base")}
    (moved / "adapter_config.json").write_text(json.dumps(config))
    assert trained.error_of(load(moved)) < 1e-5


def test_full_weights_have_no_adapter_to_export(train, tmp_path):
    with pytest.raises(UserError, match=r"no adapter.*--format merged"):
        train(bits=16, rank=0).export(tmp_path / "peft", format="peft")
