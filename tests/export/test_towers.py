"""A multimodal or hybrid source comes back whole: its towers bit for bit, and its float32 parameters unrounded."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from loftshard.base.errors import UserError
from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from loftshard.format.reader import ModelFolder
from loftshard.hf.towers import towers_optional
from loftshard.model.build import assemble_whole
from loftshard.model.compute import ModelOptions
from prep.commands.plan import run_plan
from prep.settings import PlanSettings
from tests.support.matrices import error
from tests.support.models import IMAGE_TOKEN, load_stock, save_tiny_model, tiny_tokenizer
from tests.support.shards import reshard
from tests.support.stage_one import prepare

TEXT = torch.arange(5, 17)[None]
TOWER_WORDS = ("visual", "vision", "projector", "connector")
FLOAT32 = ("A_log", "dt_bias", "linear_attn.norm.weight")
WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 128}  # which bitsandbytes needs
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def with_an_image(family, seed):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.cat([TEXT[:, :3], torch.full((1, 4), IMAGE_TOKEN), TEXT[:, 3:]], dim=1)
    if family == "gemma3":
        return {"input_ids": ids, "pixel_values": torch.randn(1, 3, 8, 8, generator=generator)}
    return {
        "input_ids": ids,
        "pixel_values": torch.randn(16, 3 * 2 * 16 * 16, generator=generator),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
        "mm_token_type_ids": (ids == IMAGE_TOKEN).int(),
    }


def in_tower(key):
    return any(word in key for word in TOWER_WORDS)


@pytest.fixture(scope="module", params=["qwen3_5", "gemma3"])
def prepared(request, tmp_path_factory):
    """Calibrated. The towers and the mixers' rates hold float32 values that bf16 cannot."""
    folder = tmp_path_factory.mktemp(request.param)
    source = save_tiny_model(folder / "source", request.param, **WHOLE_BLOCKS)
    stored = load_file(source / "model.safetensors")
    stored |= {k: v.float() * 1.0001 for k, v in stored.items() if in_tower(k) or k.endswith(FLOAT32)}
    save_file(stored, source / "model.safetensors", {"format": "pt"})
    for name in PROCESSOR_FILES:
        (source / name).write_text(json.dumps({"file": name}))
    shards = reshard(prepare(source, folder / "loftq", iters=1, calibration_tokens=256), 2, folder / "shards")
    merged = export(ExportSettings(shards, base="quantized", out=folder / "merged", dtype="float32"))
    return request.param, source, ModelFolder(shards), load_stock(merged, dtype=torch.float32)


@pytest.mark.parametrize("format", ["merged", "peft", "bnb"])
@torch.no_grad()
def test_an_export_is_the_whole_model_and_sees_an_image(prepared, tmp_path, format):
    family, source, shards, merged = prepared
    out = export(ExportSettings(shards.path, base="quantized", out=tmp_path / "out", format=format))
    base = out if format == "merged" else out / "base"
    before, after = (load_file(folder / "model.safetensors") for folder in (source, base))
    assert before.keys() == {key for key in after if ".weight." not in key}  # bitsandbytes adds its scales
    for key in (key for key in before if before[key].dtype is torch.float32):
        assert after[key].dtype is torch.float32 and torch.equal(after[key], before[key]), key
    for folder in (base, out):
        assert all((folder / name).read_bytes() == (source / name).read_bytes() for name in PROCESSOR_FILES)
    assert json.loads((base / "config.json").read_text())["architectures"] == [type(merged).__name__]

    assert "AutoModelForImageTextToText.from_pretrained" in (out / "README.md").read_text()

    model, info = load_stock(base, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values())
    if format != "merged":
        model = AutoPeftModelForCausalLM.from_pretrained(out, dtype=torch.float32)
        adapted = [name for name, module in model.named_modules() if hasattr(module, "lora_A")]
        assert len(adapted) == len(shards.manifest.matrices) and not any(map(in_tower, adapted))
    seen, other = (merged(**with_an_image(family, seed)).logits[0, -1] for seed in (0, 1))
    found = model(**with_an_image(family, 0)).logits[0, -1]
    assert (found - seen).norm() < 0.03 * seen.norm() < (other - seen).norm()


@torch.no_grad()
def test_training_holds_no_tower_and_generates_as_the_export_does(prepared):
    _, source, shards, merged = prepared
    model = assemble_whole(shards, ModelOptions(torch.device("cpu"), torch.float32), shards.read).causal_lm
    assert not any(map(in_tower, [*model.state_dict(), *(n for n, b in model.named_buffers() if b.numel())]))
    ours, theirs = (
        each.generate(TEXT, max_new_tokens=3, output_logits=True, return_dict_in_generate=True).logits
        for each in (model, merged)
    )
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)
    plan = json.loads(run_plan(PlanSettings(model=str(source), rank=4), as_json=True))
    stored = sum(2 * p.elements if p.dtype == "BF16" else 4 * p.elements for p in shards.manifest.parameters)
    assert plan["layers"] == 2 and plan["disk_bytes"]["shards"] >= stored
    tower = sum(
        2 * each.numel() for key, each in load_file(source / "model.safetensors").items() if in_tower(key)
    )
    assert plan["vision_tower_bytes"] == tower
    assert plan["with_images"]["gpu_bytes"] - plan["training"][0]["gpu_bytes"] >= tower


def test_a_mixers_rates_stay_float32_in_bf16_training_and_may_not_be_missing(tmp_path):
    source = save_tiny_model(tmp_path / "source", "falcon_h1")
    stored, key = load_file(source / "model.safetensors"), "model.layers.1.mamba.A_log"
    stored[key] = stored[key].float() * 1.0001
    save_file(stored, source / "model.safetensors")
    folder = ModelFolder(prepare(source, tmp_path / "loftq", iters=1, calibration="none"))
    model = assemble_whole(folder, ModelOptions(torch.device("cpu"), torch.bfloat16), folder.read)
    assert torch.equal(model.causal_lm.state_dict()[key], stored.pop(key))
    assert "pip install 'loftshard[fla]'" in model.paths.text()
    save_file(stored, source / "model.safetensors")
    with pytest.raises(UserError, match=f"no tensor for {key}"):
        prepare(source, tmp_path / "again", calibration="none")


@torch.no_grad()
def test_a_tower_that_needs_another_package_is_carried_without_it(tmp_path):
    """Gemma 3n's needs timm. Its layers also have several residual streams, and share keys and values."""
    text = {
        **WHOLE_BLOCKS,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "head_dim": 16,
        "num_kv_shared_layers": 1,
        "vocab_size": 268,
        "vocab_size_per_layer_input": 260,
        "hidden_size_per_layer_input": 8,
        "layer_types": ["full_attention"] * 3,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0],
    }
    small = {"hidden_size": 32, "vocab_size": 4}
    config = AutoConfig.for_model(
        "gemma3n",
        text_config=text,
        vision_config=small | {"vocab_offset": 260, "architecture": "mobilenetv3_small_050"},
        audio_config=small | {"vocab_offset": 264, "conf_num_hidden_layers": 1},
    )
    with towers_optional(config):
        stock = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    source, key = tmp_path / "source", "model.vision_tower.timm_model.stem.weight"
    stock.save_pretrained(source)
    tiny_tokenizer().save_pretrained(source)
    stored = load_file(source / "model.safetensors") | {key: torch.randn(3, 5)}
    save_file(stored, source / "model.safetensors", {"format": "pt"})

    folder = ModelFolder(prepare(source, tmp_path / "loftq", bits=16, calibration="none"))
    model = assemble_whole(folder, ModelOptions(torch.device("cpu"), torch.bfloat16), folder.read)
    assert error(model.causal_lm(TEXT, use_cache=False).logits, stock(TEXT, use_cache=False).logits) < 0.02
    exported = load_file(export(ExportSettings(folder.path, out=tmp_path / "out")) / "model.safetensors")
    torch.testing.assert_close(exported, stored, atol=0, rtol=0)
