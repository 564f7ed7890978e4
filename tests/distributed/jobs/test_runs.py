"""Second stages, the best step and --patience, on real ranks and against plain PEFT."""

import contextlib
import io
import shutil

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from loftshard.base.errors import UserError
from loftshard.format.reader import ModelFolder
from loftshard.run.folder import Run
from tests.support import reference, runs
from tests.support.models import load_stock
from tests.support.ranks import run_ranks
from tests.support.runs import column, read_metrics
from tests.support.shards import make_shards
from train.cli import main

EMBEDDINGS = "model.embed_tokens.weight"
# So few examples at so high a rate that the held-out loss soon rises again.
OVERFIT = {"eval_split": 0.4, "eval_every": 2, "save_every": 0, "keep_checkpoints": 1, "patience": 2}
OVERFIT |= {"steps": 60, "lr": 3e-2, "schedule": "constant", "warmup_steps": 0, "batch_size": 2}


def on_two_ranks(world, folder):
    shards, found = folder / "shards", {}
    runs.train(
        world, shards=shards, data=folder / "a.jsonl", steps=2, train_embeddings=True, out=folder / "first"
    )
    both = {"shards": shards, "data": [folder / "few.jsonl", folder / "fewer.jsonl"], **OVERFIT}
    with contextlib.redirect_stderr(io.StringIO()) as said:
        last = runs.train(world, out=folder / "overfit", **both)[-1]["step"]
    found["said"] = said.getvalue()
    # Just as the first evaluation after the best one is due.
    runs.train(world, last - 2, out=folder / "stopped", **both)
    found["best"] = runs.evaluate(world, shards=shards, run=folder / "overfit")
    return found


def on_one_rank(world, folder):
    shards, found = folder / "shards", {}
    both = {"shards": shards, "data": [folder / "few.jsonl", folder / "fewer.jsonl"], **OVERFIT}
    runs.train(world, out=folder / "stopped", resume=True, **both)
    shutil.copytree(folder / "stopped", folder / "changed")
    found["again"] = runs.train(world, out=folder / "stopped", resume=True, **both)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        runs.trainer(world, **{**both, "steps": 6}, init_from=folder / "overfit").close()
    found["said at the start"] = said.getvalue()
    changed = {**both, "steps": len(found["again"]) + 1, "eval_sequences": 1}
    runs.train(world, out=folder / "changed", resume=True, **changed)

    second = {"shards": shards, "data": folder / "b.jsonl", "steps": 3, "init_from": folder / "parent"}
    shutil.copytree(folder / "first", folder / "parent")
    runs.train(world, out=folder / "second", **second)
    badam = {**second, "optimizer": "badam", "switch_every": 2, "compute": "bf16"}
    runs.train(world, out=folder / "badam", **badam)
    runs.train(world, 1, out=folder / "badam-resumed", **badam)
    shutil.rmtree(folder / "parent")
    runs.train(world, out=folder / "badam-resumed", resume=True, **badam)
    with pytest.raises(UserError, match=r"started with --init-from .*parent"):
        runs.train(world, out=folder / "second", resume=True, **{**second, "init_from": folder / "first"})
    found["start"] = runs.evaluate(
        world, shards=shards, data=folder / "b.jsonl", run=folder / "second", step=0
    )
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    make_shards(folder, world_size=2)
    for seed, (name, count) in enumerate({"a": 23, "b": 23, "few": 6, "fewer": 4}.items()):
        runs.write_pairs(folder / f"{name}.jsonl", count, seed)
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return run_ranks(2, on_two_ranks, folder)[0] | run_ranks(1, on_one_rank, folder)[0]


def train(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def assert_export_is(model, folder, out, *flags):
    """W + ΔW, where ΔW is all that `model` has gained since the shards' init."""
    result = train(
        "export",
        "--shards",
        folder / "shards",
        "--base",
        "original",
        "--dtype",
        "float32",
        "--out",
        out,
        *flags,
    )
    assert result.exit_code == 0, result.stderr
    exported, source = (load_stock(path, dtype=torch.float32) for path in (out, folder / "source"))
    initial = reference.peft_model(folder / "shards")
    for matrix in ModelFolder(folder / "shards").manifest.matrices:
        now, before = (
            each.get_submodule(matrix.label).get_delta_weight("default") for each in (model, initial)
        )
        expected = source.get_parameter(matrix.name) + now - before
        torch.testing.assert_close(exported.get_parameter(matrix.name), expected, atol=1e-5, rtol=1e-5)
    assert torch.equal(exported.get_parameter(EMBEDDINGS), model.get_parameter(EMBEDDINGS))


def test_a_second_stage_is_a_fresh_adam_on_the_first_stages_weights(folder, found, tmp_path):
    model, metrics = (
        reference.peft_model(folder / "shards", folder / "first/adapter.safetensors"),
        read_metrics(folder / "second"),
    )
    steps = reference.examples_by_step(folder / "shards", folder / "b.jsonl", 3)
    expected, _ = reference.train_plainly(model, steps, column(metrics, "lr"))
    assert column(metrics, "loss") == pytest.approx(expected, rel=1e-5)
    # The embeddings that only the first stage trained are in every file of the second.
    first = load_file(folder / "first/adapter.safetensors")[EMBEDDINGS]
    for path in (folder / "second/adapter.safetensors", *Run(folder / "badam").checkpoints().values()):
        assert torch.equal(load_file(path)[EMBEDDINGS], first)
    trained = reference.peft_model(folder / "shards", folder / "second/adapter.safetensors")
    assert_export_is(trained, folder, tmp_path / "out", "--run", folder / "second")


def test_a_second_stage_resumes_after_its_parent_is_gone(folder, found):
    whole, resumed = (
        (folder / name / "adapter.safetensors").read_bytes() for name in ("badam", "badam-resumed")
    )
    assert whole == resumed


def test_step_0_is_the_model_as_the_run_started_and_token_accuracy_is_pefts(folder, found):
    model = reference.peft_model(folder / "shards", folder / "first/adapter.safetensors")
    (examples,) = reference.examples_by_step(folder / "shards", folder / "b.jsonl", 1, batch_size=99)
    hits = sum(
        (model(input_ids=ids[None]).logits[0, :-1].argmax(-1) == labels[1:]).sum() for ids, labels in examples
    )
    assert found["start"].loss == pytest.approx(reference.mean_loss(model, examples).item(), rel=1e-5)
    assert found["start"].token_accuracy == hits.item() / found["start"].tokens > 0


def test_the_best_checkpoint_is_kept_named_and_used(folder, found, tmp_path):
    run = folder / "overfit"
    rows = read_metrics(run, "eval.jsonl")
    best, last = min(rows, key=lambda row: row["loss"]), rows[-1]["step"]
    assert 0 < best["step"] == last - 4 and last < OVERFIT["steps"]
    assert list(Run(run).checkpoints()) == [last, best["step"]]
    assert f"Stopped early, after step {last}" in found["said"]
    assert f"The best step is {best['step']}," in found["said"] and "Next: train export" in found["said"]
    assert f"at its step {best['step']}.\n" in found["said at the start"]
    assert "cannot stop" in found["said at the start"] and "cannot stop" not in found["said"]
    assert (found["best"].loss, found["best"].token_accuracy) == (best["loss"], best["token_accuracy"])
    assert best["token_accuracy"] > rows[0]["token_accuracy"]
    model = reference.peft_model(folder / "shards", Run(run).checkpoints()[best["step"]])
    assert_export_is(model, folder, tmp_path / "out", "--run", run)
    model = reference.peft_model(folder / "shards", run / "adapter.safetensors")
    assert_export_is(model, folder, tmp_path / "last", "--run", run, "--step", "last")


def test_the_split_the_best_step_and_the_patience_outlive_a_resume_at_another_world_size(folder, found):
    whole, resumed = (read_metrics(folder / name, "eval.jsonl") for name in ("overfit", "stopped"))
    assert column(resumed, "step") == column(whole, "step")
    assert column(resumed, "loss") == pytest.approx(column(whole, "loss"), rel=1e-4)
    assert list(Run(folder / "stopped").checkpoints()) == list(Run(folder / "overfit").checkpoints())
    assert len(found["again"]) == whole[-1]["step"]


def test_losses_on_other_held_out_data_are_not_compared(folder, found):
    assert list(Run(folder / "changed").checkpoints()) == [len(found["again"]) + 1]


def test_weights_that_are_not_there_or_not_for_these_shards_are_refused(folder, found, tmp_path):
    other = make_shards(tmp_path, model_details={"seed": 1})
    assert (
        "another base model"
        in train("--shards", other, "--init-from", folder / "first", "--data", folder / "a.jsonl").stderr
    )
    assert (
        "needs its own data" in train("--shards", folder / "shards", "--init-from", folder / "first").stderr
    )
    first = ("--shards", folder / "shards", "--run", folder / "first")
    assert "no best step" in train("eval", *first, "--step", "best", "--data", folder / "a.jsonl").stderr
    assert "one of 0, 2." in train("export", *first, "--step", 1, "--out", tmp_path / "out").stderr
    checkpoint = Run(folder / "first").checkpoints()[2]
    for path, words in (
        (checkpoint, "first --init-step 2."),
        (checkpoint.parent, "first."),
        (folder / "first/adapter.safetensors", "first."),
        (folder / "shards", "do not serve."),
    ):
        assert train("--shards", folder / "shards", "--init-from", path).stderr.strip().endswith(words)
    assert "has no held-out data" in train("eval", *first).stderr
    lost = shutil.copytree(folder / "second", tmp_path / "lost", ignore=shutil.ignore_patterns("start.*"))
    assert "start.safetensors is missing" in train("--resume", "--out", lost).stderr
