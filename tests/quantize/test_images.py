"""Calibration on records with images, and the commands that follow a run on them."""

import json

import pytest
import torch
from click.testing import CliRunner

from loftshard.base.errors import UserError
from loftshard.data.tokenize.tokenizer import load_tokenizer
from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from loftshard.hf.hub import locate
from loftshard.hf.source import SourceModel
from loftshard.quantize.calibration.layerwise import hidden_of
from loftshard.quantize.calibration.samples import calibration_windows
from loftshard.quantize.settings import LoftqSettings
from tests.support.images import (
    CHATS,
    make_vision_shards,
    noise,
    save_vision_model,
    stock_inputs,
    write_records,
)
from tests.support.matrices import error
from tests.support.models import load_stock
from tests.support.stage_one import prepare
from train.cli import main


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
@torch.no_grad()
def test_each_layer_is_calibrated_on_what_the_stock_model_gives_it(tmp_path, family):
    source, data = (
        save_vision_model(tmp_path / "source", family),
        write_records(tmp_path / "a.jsonl", CHATS[-1:]),
    )
    model, settings = SourceModel(locate(str(source))), LoftqSettings(calibration=data, calibration_tokens=64)
    stock, expected = load_stock(source, dtype=torch.float32), []
    for site in model.structure.layers:
        stock.get_submodule(site.name).register_forward_hook(
            lambda _, __, output: expected.append(hidden_of(output))
        )
    stock(**stock_inputs(source, CHATS[-1], tmp_path))
    calibration = calibration_windows(model, settings).open(model, settings, torch.device("cpu"), True)
    for index, site in enumerate(model.structure.layers):
        weights = {
            name: stock.get_parameter(name) for name in (*(m.name for m in site.matrices), *site.ordinary)
        }
        calibration.advance(index, weights, weights)
        assert error(hidden_of(calibration._quantized[-1].output), expected[index]) < 1e-5


def test_prep_export_and_generate_take_images(tmp_path, monkeypatch):
    data, sizes = (
        write_records(tmp_path / "data.jsonl", CHATS),
        {"hidden_size": 128, "intermediate_size": 128},
    )
    calibrated = {"calibration": data, "calibration_tokens": 512}
    shards = make_vision_shards(tmp_path, "qwen3_vl", text=sizes, **calibrated)
    merged = load_stock(
        export(ExportSettings(shards, base="quantized", out=tmp_path / "merged")), dtype=torch.float32
    )
    low_bit = export(ExportSettings(shards, out=tmp_path / "low", format="compressed-tensors", **calibrated))
    inputs, other = (stock_inputs(shards, CHATS[n][1:2], tmp_path, prompt=True) for n in (0, 2))
    with torch.no_grad():
        source = load_stock(tmp_path / "source", dtype=torch.float32)
        seen, unseen = (source(**each).logits[0, -1] for each in (inputs, other))
        assert error(load_stock(low_bit, dtype=torch.float32)(**inputs).logits[0, -1], seen) < error(
            unseen, seen
        )

    monkeypatch.chdir(tmp_path)
    flags = ["generate", "--shards", str(shards), "--max-new-tokens", "6", "--output", "answers.jsonl"]
    done = CliRunner().invoke(main, [*flags, "--prompt", "What is it?", "--image", "0.png"])
    assert done.exit_code == 0, done.output
    written = merged.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
    row = json.loads((tmp_path / "answers.jsonl").read_text())
    assert row["answer"] == load_tokenizer(shards).decode(written, skip_special_tokens=True) != ""
    assert row["prompt"][0]["content"][0] == {"type": "image", "path": str(tmp_path / "0.png")}
    done = CliRunner().invoke(main, [*flags[:-2], "--prompt", "What?", "--image", "gone.png"])
    assert done.exit_code and "gone.png cannot be read" in done.output

    noise(7, (24, 16)).save(tmp_path / "0.png")
    with pytest.raises(UserError, match="calibration tokens"):
        prepare(
            tmp_path / "source", tmp_path / "loftq", rank=4, alpha=8, iters=1, overwrite=False, **calibrated
        )
