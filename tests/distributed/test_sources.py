"""Sources as they are published train, resume and export on real ranks."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from loftshard.format.reader import ModelFolder
from loftshard.run.folder import Run
from prep.commands.inspect import run_inspect
from tests.support import reference, runs
from tests.support.low_precision import as_fp8, as_int4, as_mxfp4
from tests.support.models import save_tiny_model
from tests.support.ranks import run_ranks
from tests.support.shards import reshard
from tests.support.stage_one import prepare

LOW_PRECISION = {"FP8": ("mixtral", as_fp8), "MXFP4": ("gpt_oss", as_mxfp4), "INT4": ("qwen2", as_int4)}
TOKENS = ("+1", " 10", "<|unused|>")  # in prompts only, in answers, and nowhere


def train_each(world, root, data):
    found = {}
    for kind in LOW_PRECISION:
        values = {"shards": root / kind / "shards", "data": data, "steps": 2}
        runs.train(world, stop_after=1, out=root / kind / "run", **values)
        metrics = runs.train(world, resume=True, out=root / kind / "run", **values)
        found[kind] = (
            metrics,
            runs.evaluate(world, shards=values["shards"], run=root / kind / "run", data=data),
        )
    for name, flags in {"frozen": {}, "trained": {"train_embeddings": True, "train_head": True}}.items():
        runs.train(world, shards=root / "added/shards", data=data, out=root / name, steps=2, **flags)
    return found


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    for kind, (family, publish) in LOW_PRECISION.items():
        source = publish(
            save_tiny_model(root / kind / "source", family, hidden_size=64, intermediate_size=64)
        )
        reshard(prepare(source, root / kind / "loftq", calibration_tokens=256), 2, root / kind / "shards")
    source = save_tiny_model(root / "added/source", "qwen2")
    reshard(
        prepare(source, root / "added/loftq", calibration="none", add_tokens=TOKENS), 2, root / "added/shards"
    )
    data = runs.write_pairs(root / "pairs.jsonl", count=12)
    return root, data, run_ranks(2, train_each, root, data)[0]


@pytest.mark.parametrize("kind", LOW_PRECISION)
def test_a_low_precision_source_resumes_and_exports_as_a_plain_model(job, kind):
    root, data, found = job
    shards, (metrics, result) = root / kind / "shards", found[kind]
    assert runs.column(metrics, "step") == [1, 2]
    assert f"published in {kind}" in run_inspect(shards, as_json=False)
    merged = export(
        ExportSettings(
            shards=shards, run=root / kind / "run", base="quantized", out=root / kind / "out", dtype="float32"
        )
    )
    assert not any(
        "quantization_config" in json.loads((f / "config.json").read_text()) for f in (shards, merged)
    )
    model, report = AutoModelForCausalLM.from_pretrained(merged, output_loading_info=True)
    assert not any(report.values())
    export(
        ExportSettings(shards=shards, run=root / kind / "run", base="original", out=root / kind / "original")
    )
    assert f"| published in | `{kind}` |" in (root / kind / "original/README.md").read_text()
    (examples,) = reference.examples_by_step(shards, data, 1, batch_size=12, packing=False)
    with torch.no_grad():
        assert reference.mean_loss(model, examples).item() == pytest.approx(result.loss, rel=1e-4)


@pytest.mark.parametrize("run", ["frozen", "trained"])
def test_the_added_tokens_that_the_data_needs_are_trained_and_exported(job, run):
    root, shards = job[0], ModelFolder(job[0] / "added/shards")
    name, (read, written, unused) = "model.embed_tokens.weight", map(shards.manifest.added_tokens.get, TOKENS)
    rows = Run(root / run).record.info.token_rows
    assert {read, written} <= {*rows[name]} and unused not in rows[name]
    assert written in rows["lm_head.weight"] and read not in rows["lm_head.weight"]
    merged = export(ExportSettings(shards=shards.path, run=root / run, out=root / f"{run}-merged"))
    assert not torch.equal(load_file(merged / "model.safetensors")[name][read], shards.read(name)[read])
