"""Each format on the original weights, from sources that are not plain 16-bit text models."""

import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file

from tests.support.low_precision import as_fp8
from tests.support.models import load_stock, save_tiny_model
from tests.support.stage_one import prepare

WIDE = {"hidden_size": 64, "intermediate_size": 128}


def published_in_fp8(source):
    """Returns the FP8 copy, and leaves its decoded weights in `source`."""
    published = as_fp8(shutil.copytree(source, source.with_name("fp8")), block=None)
    tensors = load_file(published / "model.safetensors")
    for key in [key.removesuffix("_scale_inv") for key in tensors if key.endswith("_scale_inv")]:
        tensors[key] = (tensors[key].float() * tensors.pop(f"{key}_scale_inv")).bfloat16()
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    return published


@pytest.mark.parametrize("kind", ["hybrid with a tower", "renamed with a tower", "FP8", "added tokens"])
@torch.no_grad()
def test_merged_adapter_and_w4a16_compute_the_source_plus_the_update(kind, train_prepared, solved, tmp_path):
    family = {"hybrid with a tower": "qwen3_5", "renamed with a tower": "gemma3"}.get(kind, "llama")
    tokens = ["<a>", "<b>"] if kind == "added tokens" else []
    source = save_tiny_model(tmp_path / "source", family, **WIDE, **({"vocab_size": 320} if tokens else {}))
    published = published_in_fp8(source) if kind == "FP8" else source
    prepared = prepare(published, tmp_path / "loftq", calibration="none", add_tokens=tokens)
    trained = train_prepared(prepared, also=("embed_tokens.weight",) if family == "gemma3" else ())
    weights = trained.weights_on_original()
    if tokens:
        trained.tokens = torch.tensor([[5, 260, 7, 261]])
        weights["model.embed_tokens.weight"] = trained.weights()["model.embed_tokens.weight"]

    def check(model, expected):
        expected = trained.logits_of(expected)
        assert (model(input_ids=trained.tokens).logits - expected).norm() < 1e-5 * expected.norm()

    check(load_stock(trained.export(tmp_path / "merged", base="original")), weights)
    adapter = trained.export(tmp_path / "peft", format="peft", base="original")
    if kind == "FP8":  # transformers decodes FP8 on a CPU in its own way, so the base is the decoded copy.
        config = adapter / "adapter_config.json"
        config.write_text(config.read_text().replace(str(published), str(source)))
    check(AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32), weights)
    out = trained.export(tmp_path / "w4a16", format="compressed-tensors", calibration_tokens=256)
    model, report = load_stock(out, output_loading_info=True)
    assert len(solved) >= 13 and not any(report.values())
    check(model, weights | solved)
