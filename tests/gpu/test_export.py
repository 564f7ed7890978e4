"""Low-bit exports whose solver ran on a GPU. The files are read, and their KL measured, in float32 on the CPU."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.stage_one import folder_bytes
from tests.support.trained import (
    kl,
    plainly_rounded,
    record_solved,
    record_windows,
    reported_kl,
    train_randomly,
)

SIZES = {"hidden_size": 64, "intermediate_size": 128}
DETAILS = {"llama": SIZES, "qwen3_moe": {**SIZES, "moe_intermediate_size": 64, "norm_topk_prob": True}}


def trained_on(family, folder):
    return train_randomly(folder / "trained", family, 1, model_details=DETAILS[family])


def export_on_gpu(trained, out, capsys, **settings):
    folder = trained.export(out, calibration="synthetic", calibration_tokens=4096, **settings)
    assert "Quantizing on cuda" in capsys.readouterr().err
    return folder


@pytest.mark.parametrize("family", DETAILS)
def test_w4a16_loads_beats_rounding_and_repeats_exactly(family, tmp_path, monkeypatch, capsys):
    pytest.importorskip("compressed_tensors")
    trained, solved, windows = (
        trained_on(family, tmp_path),
        record_solved(monkeypatch),
        record_windows(monkeypatch),
    )
    out, again = (
        export_on_gpu(trained, tmp_path / name, capsys, format="compressed-tensors") for name in "ab"
    )
    assert folder_bytes(out)["model.safetensors"] == folder_bytes(again)["model.safetensors"]

    trained.tokens, weights = windows[0][1], trained.weights_on_original()
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(out)(trained.tokens).logits
    expected, full = trained.logits_of(weights | solved), trained.logits_of(weights)
    assert (logits - expected).norm() < 1e-5 * expected.norm()
    rounded = plainly_rounded(weights, solved)
    assert kl(full, logits) < 0.8 * kl(full, trained.logits_of(weights | rounded))
    assert reported_kl(out) == pytest.approx(kl(full, logits), rel=0.15)  # It was measured in bf16.


@pytest.mark.parametrize(
    ("family", "quant", "rival"),
    [("llama", "IQ4_NL", "Q4_0"), ("qwen3_moe", "Q4_0", "Q4_0"), ("llama", "Q8_0", "Q8_0")],
)
def test_a_gguf_file_holds_the_solvers_weights_and_beats_ggufs_rounding(
    family, quant, rival, tmp_path, monkeypatch, capsys
):
    gguf = pytest.importorskip("gguf")
    trained, solved, windows = (
        trained_on(family, tmp_path),
        record_solved(monkeypatch),
        record_windows(monkeypatch),
    )
    (path,) = export_on_gpu(trained, tmp_path / "out", capsys, format="gguf", quant=quant.lower()).glob(
        "*.gguf"
    )
    stored = [
        t for t in gguf.GGUFReader(path).tensors if t.name.startswith("blk.") and t.tensor_type.name == quant
    ]
    # The file orders and splits the rows in llama.cpp's way, which the tests on a CPU check.
    values = torch.cat([torch.tensor(gguf.dequantize(t.data, t.tensor_type)).flatten() for t in stored])
    assert torch.equal(values.sort().values, torch.cat([w.flatten() for w in solved.values()]).sort().values)

    trained.tokens, weights, kind = (
        windows[0][1],
        trained.weights_on_original(),
        gguf.GGMLQuantizationType[rival],
    )
    rounded = {
        name: torch.tensor(gguf.dequantize(gguf.quantize(weights[name].float().numpy(), kind), kind))
        for name in solved
    }
    ours, plain = (
        kl(trained.logits_of(weights), trained.logits_of(weights | each)) for each in (solved, rounded)
    )
    assert ours < 0.8 * plain
