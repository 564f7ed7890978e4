"""What a release stored must open in every later one. Each sample was written once, and is never written again.

`v1/` holds a one-layer model with random weights and a matrix at each width, and a run stopped after step 2 of 4.
`v2/` holds one from an FP8 source, with an added token and carried tensors. Its run, stopped at the same step, is DPO
on two files, with a held-out split and its own chat template. The run that it started from was not kept.
`run-v2/` holds a run of format version 2 on the shards of `v2/`. It has that added token's rows, the default length and
batch, weight decay, and held-out data that overlaps its own.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from loftshard.base.errors import UserError
from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from loftshard.format.local_paths import without_local_paths
from loftshard.format.manifest import read_manifest
from prep.commands.inspect import run_verify
from tests.support import runs
from tests.support.ranks import run_ranks
from tests.support.shards import reshard
from train.resolve import resolve_training
from train.trainer import Trainer

V1, V2 = Path(__file__).with_name("v1"), Path(__file__).with_name("v2")
RUN_V2 = Path(__file__).with_name("run-v2")


@pytest.mark.parametrize("sample", [V1, V2], ids=["v1", "v2"])
def test_the_folders_are_whole_and_pack_to_the_same_bytes(tmp_path, sample):
    assert "is whole" in run_verify(sample / "loftq") and "is whole" in run_verify(sample / "shards")
    out = reshard(sample / "loftq", 2, tmp_path / "out")
    assert read_manifest(out) == without_local_paths(read_manifest(sample / "shards"))
    for path in set(out.iterdir()) - {out / "manifest.json"}:
        assert path.read_bytes() == (sample / "shards" / path.name).read_bytes()


@pytest.mark.parametrize("damaged", [False, True], ids=["whole", "settings cut short and moved away"])
def test_version_1_shards_and_adapter_give_the_same_logits(tmp_path, damaged):
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    settings = ExportSettings(
        shards=V1 / "shards", run=run, base="quantized", out=tmp_path / "merged", dtype="float32"
    )
    if damaged:
        os.truncate(run / "settings.json", 100)
        with pytest.raises(UserError, match=r"settings\.json is damaged.*move the file away"):
            export(settings)
        (run / "settings.json").rename(tmp_path / "away.json")
    merged = export(settings)
    expected = load_file(V1 / "logits.safetensors")
    logits = AutoModelForCausalLM.from_pretrained(merged)(expected["input_ids"]).logits
    torch.testing.assert_close(logits, expected["logits"], atol=1e-5, rtol=1e-5)


def test_version_2_shards_give_the_same_logits_and_carried_tensors(tmp_path):
    manifest = read_manifest(V2 / "shards")
    assert (manifest.source.quantization, manifest.added_tokens) == ("FP8", {"<|new|>": 260})
    merged = export(
        ExportSettings(shards=V2 / "shards", base="quantized", out=tmp_path / "merged", dtype="float32")
    )
    expected, found = load_file(V2 / "expected.safetensors"), load_file(merged / "model.safetensors")
    found["logits"] = AutoModelForCausalLM.from_pretrained(merged)(expected.pop("input_ids")).logits
    torch.testing.assert_close({key: found[key] for key in expected}, expected, atol=1e-5, rtol=1e-5)


def test_version_2_token_rows_are_the_same_in_an_export(tmp_path):
    merged = export(
        ExportSettings(
            V2 / "shards", RUN_V2 / "run", out=tmp_path / "merged", dtype="float32", base="quantized"
        )
    )
    expected = load_file(RUN_V2 / "logits.safetensors")
    logits = AutoModelForCausalLM.from_pretrained(merged)(expected["input_ids"]).logits
    torch.testing.assert_close(logits, expected["logits"], atol=1e-5, rtol=1e-5)


def resume(world, samples):
    for sample in samples:
        os.chdir(sample)
        job = resolve_training({"out": "run", "resume": True})
        job.check(world)
        trainer = Trainer(job, world, *job.tokenize())
        trainer.train()
        trainer.close()


def test_the_runs_resume_from_their_own_settings_to_the_same_losses(tmp_path):
    first, *later = (shutil.copytree(sample, tmp_path / sample.name) for sample in (V1, V2, RUN_V2))
    run_ranks(2, resume, (first, *later))
    expected = {first / "run" / "metrics.jsonl": json.loads((V1 / "losses.json").read_text())}
    for sample in later:
        expected |= {
            sample / "run" / n: v for n, v in json.loads((sample / "losses.json").read_text()).items()
        }
    for log, losses in expected.items():
        assert runs.column(runs.read_metrics(log.parent, log.name), "loss") == pytest.approx(losses, rel=1e-5)
