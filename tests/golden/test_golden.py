"""What a release stored must open in every later one. Each sample was written once, and is never written again.

`v1/` holds a one-layer model with random weights and a matrix at each width, and a run stopped after step 2 of 4.
`v2/` holds one from an FP8 source, with an added token and carried tensors.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from prep.commands.inspect import run_verify
from prep.format.manifest import read_manifest
from tests.support import runs
from tests.support.ranks import run_ranks
from tests.support.shards import reshard
from train.export.command import export
from train.export.settings import ExportSettings

V1, V2 = Path(__file__).with_name("v1"), Path(__file__).with_name("v2")


@pytest.mark.parametrize("sample", [V1, V2], ids=["v1", "v2"])
def test_the_folders_are_whole_and_pack_to_the_same_bytes(tmp_path, sample):
    assert "is whole" in run_verify(sample / "loftq") and "is whole" in run_verify(sample / "shards")
    for path in reshard(sample / "loftq", 2, tmp_path / "out").iterdir():
        assert path.read_bytes() == (sample / "shards" / path.name).read_bytes()


@pytest.mark.parametrize("damaged", [False, True], ids=["whole", "settings cut short"])
def test_version_1_shards_and_adapter_give_the_same_logits(tmp_path, capsys, damaged):
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    if damaged:
        os.truncate(run / "settings.json", 100)
    merged = export(ExportSettings(shards=V1 / "shards", run=run, out=tmp_path / "merged", dtype="float32"))
    assert capsys.readouterr().err.count("settings.json is damaged") == damaged
    expected = load_file(V1 / "logits.safetensors")
    logits = AutoModelForCausalLM.from_pretrained(merged)(expected["input_ids"]).logits
    torch.testing.assert_close(logits, expected["logits"], atol=1e-5, rtol=1e-5)


def test_version_2_shards_give_the_same_logits_and_carried_tensors(tmp_path):
    manifest = read_manifest(V2 / "shards")
    assert (manifest.source.quantization, manifest.added_tokens) == ("FP8", {"<|new|>": 260})
    merged = export(ExportSettings(shards=V2 / "shards", out=tmp_path / "merged", dtype="float32"))
    expected, found = load_file(V2 / "expected.safetensors"), load_file(merged / "model.safetensors")
    found["logits"] = AutoModelForCausalLM.from_pretrained(merged)(expected.pop("input_ids")).logits
    torch.testing.assert_close({key: found[key] for key in expected}, expected, atol=1e-5, rtol=1e-5)


def resume(world, run):
    return runs.train(
        world, shards=V1 / "shards", data=str(V1 / "pairs.jsonl"), steps=4, out=run, resume=True
    )


def test_a_version_1_checkpoint_resumes_to_the_same_losses(tmp_path):
    metrics = run_ranks(2, resume, shutil.copytree(V1 / "run", tmp_path / "run"))[0]
    assert runs.column(metrics, "loss") == pytest.approx(
        json.loads((V1 / "losses.json").read_text()), rel=1e-5
    )
