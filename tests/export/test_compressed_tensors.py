"""W4A16 exports, loaded by transformers with compressed-tensors; and the calibration that low-bit exports share."""

import contextlib
import json

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from loftshard.base.errors import UserError
from loftshard.run.folder import Run
from tests.support.records import write_record
from tests.support.stage_one import write_text_data
from tests.support.trained import kl, plainly_rounded, record_windows, reported_kl

WIDE = {"hidden_size": 64, "intermediate_size": 128}


def export(trained, out, **settings):
    return trained.export(out, format="compressed-tensors", **{"calibration_tokens": 512, **settings})


@pytest.fixture
def windows(monkeypatch):
    return record_windows(monkeypatch)


@pytest.mark.parametrize(
    ("family", "details", "count"),
    [
        ("llama", WIDE, 14),
        ("qwen2", {"hidden_size": 64}, 12),  # down_proj has 136 inputs
        ("qwen2_moe", {**WIDE, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}, 18),
        ("mixtral", {"hidden_size": 64, "intermediate_size": 64}, 12),
        ("qwen3_moe", {"hidden_size": 64}, 8),  # the experts' down_proj has 48
        ("gpt_oss", {"hidden_size": 64, "intermediate_size": 64}, 8),
    ],
)
def test_transformers_computes_with_the_solvers_weights(
    family, details, count, train, solved, windows, tmp_path
):
    trained = train(family, model_details=details, also=("embed_tokens.weight",))
    out = export(trained, tmp_path / "out", max_shard_size="40KB")
    model, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert len(solved) == count and not any(report.values())
    weights = trained.weights_on_original()
    with torch.no_grad():
        logits, expected = model(trained.tokens).logits, trained.logits_of(weights | solved)
        assert (logits - expected).norm() < 1e-5 * expected.norm()

        trained.tokens = windows[0][1]
        measured = kl(trained.logits_of(weights), model(trained.tokens).logits)
    card = (out / "README.md").read_text()
    assert reported_kl(out) == pytest.approx(measured, rel=0.01)
    assert ("stored unquantized" in card) == (count < len(trained.shards.manifest.matrices))
    assert not list(out.glob(".*"))


def test_the_layout_is_what_marlin_and_machete_take_and_calibration_beats_rounding(train, solved, tmp_path):
    trained = train("mixtral", model_details={**WIDE, "num_local_experts": 2})
    out = export(trained, tmp_path / "out", dtype="bfloat16", calibration_tokens=4096)
    scheme = json.loads((out / "config.json").read_text())["quantization_config"]
    grid = scheme["config_groups"]["group_0"]["weights"]
    assert (scheme["format"], grid["num_bits"], grid["group_size"]) == ("pack-quantized", 4, 64)
    assert {"lm_head", "model.layers.1.block_sparse_moe.gate"} <= set(scheme["ignore"])
    tensors, key = load_file(out / "model.safetensors"), "model.layers.1.block_sparse_moe.experts.1.w3.weight"
    scales = tensors[f"{key}_scale"]
    assert scales.dtype == torch.bfloat16 and scales.min() > 0
    codes = unpack_from_int32(tensors[f"{key}_packed"], 4, tensors[f"{key}_shape"])
    assert torch.equal(codes * scales.float(), solved["model.layers.1.mlp.experts.gate_up_proj"][1, 128:])

    weights = trained.weights_on_original()
    rounded = plainly_rounded(weights, solved)
    ours, plain = (kl(trained.logits_on_original, trained.logits_of(weights | w)) for w in (solved, rounded))
    assert ours < 0.8 * plain


def test_calibration_is_on_the_runs_data_as_the_run_read_it(train, windows, tmp_path):
    trained = train(model_details={**WIDE, "num_hidden_layers": 1})
    data = tmp_path / "mine.csv"
    data.write_text("junk,body\n" + "".join(f"zzzz,row {n} of mine\n" for n in range(200)))
    settings = {"data": "mine.csv", "text_column": "body", "out": "run"}
    with contextlib.chdir(tmp_path):
        write_record(trained.run, **settings)
    tokenizer = AutoTokenizer.from_pretrained(trained.shards.path)

    def calibration_text(**settings):
        export(trained, tmp_path / "out", **settings)
        return tokenizer.decode(windows[-1][0].flatten())

    text = calibration_text()
    assert "of mine" in text and "zzzz" not in text
    assert "Why was the wall" in calibration_text(calibration=write_text_data(tmp_path))
    moved = data.rename(tmp_path / "moved.csv")
    with pytest.raises(UserError, match=r"mine\.csv: no such file.*--calibration FILE"):
        calibration_text()
    assert calibration_text(calibration=str(moved)) == text
    assert "of mine" not in calibration_text(calibration="synthetic")

    names = [str(moved), str(tmp_path / "more.csv")]
    moved.write_text("body\n" + "".join(f"<{n}>\n" for n in range(10)))
    (tmp_path / "more.csv").write_text("body\n" + "".join(f"<{n}>\n" for n in range(10, 20)))
    settings |= {"data": names, "eval_split": 0.25}
    write_record(trained.run, **settings)
    record = Run(trained.run).record
    held_out = {each.text for stream in record.sources()[1].records(record.dataset) for each in stream}
    text = calibration_text()
    assert {f"<{n}>" for n in range(20) if f"<{n}>" not in text} == held_out and len(held_out) == 5


def test_a_model_with_nothing_to_quantize_is_refused(family_run, tmp_path):
    for family, reason in (("gpt2", "only `nn.Linear`"), ("llama", "groups of 64")):
        with pytest.raises(UserError, match=f"{reason}.*--format merged"):
            export(family_run(family), tmp_path / "out")
