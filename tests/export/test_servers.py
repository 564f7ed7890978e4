"""What an export says of vLLM and SGLang, and the patterns that they read in a W4A16 config."""

import json
import re

import pytest

from tests.support.models import save_tiny_model
from tests.support.stage_one import prepare

WIDE = {"hidden_size": 64, "intermediate_size": 64}
AS_3D = """'{"name": "tuned", "path": "DIR", "is_3d_lora_weight": true}'"""
MOE_FLAGS = f"--enable-mixed-moe-lora-format --lora-modules {AS_3D}"


def card_of_adapter(trained, out):
    return (trained.export(out, format="peft", base="original") / "README.md").read_text()


@pytest.mark.parametrize(
    ("family", "for_vllm", "for_sglang"),
    [
        ("llama", "--max-lora-rank 8 --lora-modules tuned=DIR --tokenizer DIR", "--lora-paths tuned=DIR"),
        ("qwen3_moe", MOE_FLAGS, "since it adapts the MLPs of an MoE model"),
        ("gpt_oss", MOE_FLAGS, "since it adapts the MLPs of an MoE model"),
        ("gpt2", "since it adapts Conv1D layers", "since it adapts c_attn"),
        ("mixtral", "which vLLM knows under another name", "since it adapts the MLPs of an MoE model"),
    ],
)
def test_a_server_is_named_only_for_an_adapter_that_it_reads_whole(
    family, for_vllm, for_sglang, family_run, tmp_path
):
    lines = card_of_adapter(family_run(family), tmp_path / "out").splitlines()
    (vllm,), (sglang,) = ([line for line in lines if server in line] for server in ("vLLM", "SGLang"))
    assert for_vllm in vllm and for_sglang in sglang


@pytest.mark.parametrize(
    ("family", "targets", "refusal"),
    [
        ("llama", ("q_proj",), "SGLang, since it adapts q_proj without v_proj"),
        ("llama", ("up_proj",), "SGLang, since it adapts up_proj without gate_proj"),
        ("qwen3_5", (), "SGLang, since it adapts in_proj_a"),
        ("qwen3_moe", ("experts.down_proj",), "vLLM, since it does not adapt the experts' gate_up_proj and"),
    ],
)
def test_what_a_server_would_drop_is_named(family, targets, refusal, train, tmp_path):
    assert refusal in card_of_adapter(train(family, target_modules=targets), tmp_path / "out")


def ignored(out, name):
    """By the rule of compressed-tensors, which both servers follow."""
    entries = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    return any(re.match(entry[3:], name) if entry.startswith("re:") else entry == name for entry in entries)


def test_unquantized_experts_are_ignored_under_the_names_that_servers_ask_for(train, tmp_path):
    trained = train("gpt_oss", model_details=WIDE)
    out = trained.export(tmp_path / "out", format="compressed-tensors", calibration_tokens=128)
    for prefix in ("model", "language_model.model"):
        assert all(
            ignored(out, f"{prefix}.layers.1.mlp.experts.0.{part}_proj") for part in ("gate", "up", "down")
        )
    assert not ignored(out, "model.layers.1.self_attn.q_proj")
    assert "vllm serve DIR" in (out / "README.md").read_text()


def test_no_server_is_named_for_experts_that_are_stacked_unlike_the_checkpoints(train, tmp_path):
    trained = train("qwen3_moe", model_details={"hidden_size": 64})
    card = trained.export(tmp_path / "out", format="compressed-tensors", calibration_tokens=128) / "README.md"
    assert "vllm serve" not in card.read_text() and "Do not give this model to vLLM" in card.read_text()


def test_a_tower_is_ignored_under_any_prefix(train_prepared, tmp_path):
    shards = prepare(save_tiny_model(tmp_path / "source", "gemma3"), tmp_path / "loftq", calibration="none")
    out = train_prepared(shards).export(tmp_path / "out", format="compressed-tensors", calibration_tokens=128)
    for tower in ("vision_tower.vision_model", "model.vision_tower"):
        assert ignored(out, f"{tower}.encoder.layers.0.mlp.fc1")
