"""A source's tensors, read one at a time, are those that `from_pretrained` loads; and damage is named."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from loftshard.base.errors import UserError
from loftshard.hf.hub import locate
from loftshard.hf.source import SourceModel
from tests.support.models import FAMILIES, save_tiny_model

KEY = "model.layers.1.mlp.down_proj.weight"


def read_all(folder):
    source = SourceModel(locate(str(folder)))
    names = [*dict(source.meta_model.named_parameters()), *source.structure.buffers]
    return {name: source.checkpoint.read(name) for name in names}


def assert_reads_as_transformers(folder):
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).state_dict()
    found = read_all(folder)
    assert len(found) >= len(expected) - 1  # a tied head is read once
    for name, tensor in found.items():
        assert torch.equal(tensor.float(), expected[name]), name
    return found


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    tensors = {key: tensor.clone() for key, tensor in change(tensors).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_several_files_of_any_float_type_are_read(tmp_path, dtype):
    save_tiny_model(tmp_path, "qwen2", max_shard_size="60KB", dtype=dtype)
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert assert_reads_as_transformers(tmp_path)[KEY].dtype is dtype


def test_renamed_experts_are_stacked_in_order_across_files(tmp_path):
    save_tiny_model(tmp_path, "mixtral", max_shard_size="100KB")
    stored = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert "model.layers.0.block_sparse_moe.experts.11.w3.weight" in stored
    assert assert_reads_as_transformers(tmp_path)["model.layers.0.mlp.experts.gate_up_proj"].shape == (
        12,
        96,
        80,
    )


def test_keys_without_the_models_prefix_are_found_and_strays_ignored(tmp_path):
    def as_gpt2_was_released(tensors):
        stray = {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
        return {key.removeprefix("transformer."): tensor for key, tensor in tensors.items()} | stray

    assert_reads_as_transformers(rewrite(save_tiny_model(tmp_path, "gpt2"), as_gpt2_was_released))


@pytest.mark.parametrize("family", ["deepseek_v3", "ernie4_5_moe"])
def test_a_routers_bias_is_a_buffer_and_so_keeps_float32(tmp_path, family):
    def precise(tensors):
        return {k: t.float() + 5.001 if k.endswith("correction_bias") else t for k, t in tensors.items()}

    assert_reads_as_transformers(rewrite(save_tiny_model(tmp_path, family), precise))
    (buffer,) = SourceModel(locate(str(tmp_path))).structure.buffers
    assert buffer.endswith("correction_bias")


def test_tensors_that_the_config_does_not_expect_are_counted(tmp_path, capsys):
    config = json.loads((save_tiny_model(tmp_path) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    read_all(tmp_path)
    assert "9 of the checkpoint's tensors, such as model.layers.1.input_layernorm" in capsys.readouterr().err


@pytest.mark.parametrize("family", FAMILIES)
def test_what_transformers_saves_or_ignores_gets_no_warning(tmp_path, family, capsys):
    ignored = {"llama": "model.layers.0.self_attn.rotary_emb.inv_freq", "gpt2": "h.0.attn.bias"}
    save_tiny_model(tmp_path, family)
    if family in ignored:
        rewrite(tmp_path, lambda tensors: tensors | {ignored[family]: torch.ones(4)})
    _ = SourceModel(locate(str(tmp_path))).checkpoint
    assert "no place for" not in capsys.readouterr().err


def test_a_single_file_comes_before_a_stale_index(tmp_path):
    save_tiny_model(tmp_path)
    index = {"metadata": {}, "weight_map": {KEY: "model-00001-of-00002.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_reads_as_transformers(tmp_path)


def test_an_index_that_names_the_single_file_adds_its_other_files(tmp_path):
    save_file({"mtp.fc.weight": torch.ones(2)}, save_tiny_model(tmp_path) / "model_mtp.safetensors")
    files = {KEY: "model.safetensors", "mtp.fc.weight": "model_mtp.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert list(SourceModel(locate(str(tmp_path))).checkpoint.carried) == ["mtp.fc.weight"]


def with_one(value):
    return lambda tensors: tensors | {KEY: tensors[KEY].index_fill(0, torch.tensor(7), value)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_one(torch.nan), f"NaN or infinite weights in {KEY}"),
        (with_one(-torch.inf), f"NaN or infinite weights in {KEY}"),
        (lambda t: {key: value for key, value in t.items() if key != KEY}, f"no tensor for {KEY}"),
        (lambda t: t | {KEY: t[KEY][1:]}, rf"{KEY} has the shape \[79, 136\]"),
        (lambda t: t | {KEY: t[KEY].to(torch.int8)}, f"already quantized: {KEY} is stored as I8"),
        (lambda t: t | {KEY: t[KEY].to(torch.float8_e4m3fn)}, "already quantized"),
        (lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"] + 1}, "tie_word_embeddings"),
        (lambda t: t | {"score.weight": t[KEY]}, "is a classifier .* score.weight"),
        (
            lambda t: {k.replace("q_proj.", "q_proj.base_layer."): v for k, v in t.items()},
            "PEFT adapter still",
        ),
    ],
    ids=["NaN", "infinity", "missing", "shape", "int8", "fp8", "false tie", "classifier", "unmerged"],
)
def test_a_bad_tensor_is_named(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        read_all(rewrite(save_tiny_model(tmp_path), change))


@pytest.mark.parametrize("lost", [".experts.3.w1.", ".experts.3."])
def test_a_missing_expert_is_named(tmp_path, lost):
    rewrite(save_tiny_model(tmp_path, "mixtral"), lambda t: {k: v for k, v in t.items() if lost not in k})
    with pytest.raises(UserError, match=r"layers\.0\.mlp\.experts\.gate_up_proj"):
        read_all(tmp_path)


@pytest.mark.parametrize("kept_bytes", [None, 0, 100, -1])
def test_a_missing_or_cut_file_is_named_before_any_tensor_is_read(tmp_path, kept_bytes):
    save_tiny_model(tmp_path, max_shard_size="60KB")
    last = max(tmp_path.glob("*.safetensors"))
    if kept_bytes is None:
        last.unlink()
    else:
        last.write_bytes(last.read_bytes()[:kept_bytes])
    with pytest.raises(UserError, match=last.name):
        _ = SourceModel(locate(str(tmp_path))).checkpoint
