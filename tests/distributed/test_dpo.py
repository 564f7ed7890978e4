"""`train --objective dpo` on real ranks, after an SFT run, against TRL's DPOTrainer on a stock PEFT model."""

import io
import itertools
import math
import shutil
from contextlib import redirect_stderr

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from loftshard.base.errors import UserError
from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from tests.support import runs, trl_reference
from tests.support.ranks import run_ranks
from tests.support.runs import column
from tests.support.shards import make_shards

PAIRS, STEPS, BETA, LN_2 = 9, 3, 0.3, math.log(2)
TRL_NAMES = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "reward_accuracy": "rewards/accuracies",
    "reward_margin": "rewards/margins",
    "reward_chosen": "rewards/chosen",
    "logp_rejected": "logps/rejected",
}


def dpo(folder, out, **values):
    """By default, each step takes all the pairs."""
    usual = {"shards": folder / "shards", "data": str(folder / "pairs.jsonl"), "init_from": folder / "sft"}
    usual |= {"steps": STEPS, "batch_size": PAIRS, "lr": 2e-3, "schedule": "constant", "seq_len": 32}
    return {**usual, "objective": "dpo", "beta": BETA, "out": folder / out, **values}


def in_parts(folder, out, **values):
    """Five steps to an epoch, and held-out pairs."""
    held_out = str(folder / "held-out.jsonl")
    return dpo(
        folder, out, **{"batch_size": 2, "packing": False, "eval_data": held_out, "steps": 6, **values}
    )


def on_two_ranks(world, folder):
    shards = folder / "shards"
    runs.train(world, shards=shards, data=str(folder / "sums.jsonl"), out=folder / "sft", steps=4, lr=2e-2)
    runs.train(world, **dpo(folder, "two"))
    runs.train(world, **dpo(folder, "unpacked", packing=False, micro_batch_size=2, recompute="all"))
    runs.train(world, **in_parts(folder, "whole"))
    stopped, calls = runs.trainer(world, **in_parts(folder, "parts", steps=3)), itertools.count(1)
    assert not stopped.train(lambda: world.process_rank == 1 and next(calls) == 2)
    if world.is_main:
        shutil.copy(folder / "parts" / "reference.safetensors", folder / "interrupted.safetensors")
        (folder / "sft").rename(folder / "moved")
    world.barrier()
    with redirect_stderr(io.StringIO()) as said:
        runs.train(world, **in_parts(folder, "parts", steps=3, resume=True))
    if world.is_main:
        assert "log-probabilities of 7 pair(s)" in said.getvalue()  # of 6 and 5 held out, 4 are done
        (folder / "moved").rename(folder / "sft")
    given = {"shards": shards, "run": folder / "whole", "seq_len": 32}
    return [
        runs.evaluate(world, data=str(folder / name), **given) for name in ("held-out.jsonl", "sums.jsonl")
    ]


def on_one_rank(world, folder):
    runs.train(world, **dpo(folder, "one", micro_batch_size=3))
    shutil.copy(folder / "parts" / "reference.safetensors", folder / "three-steps.safetensors")
    (folder / "sft").rename(folder / "moved")
    runs.train(world, **in_parts(folder, "parts", resume=True))
    (folder / "moved").rename(folder / "sft")
    # An attempt that takes no step leaves a reference, which a run from another model must not use.
    assert not runs.trainer(world, **dpo(folder, "badam", init_from=None)).train(lambda: True)
    others = {"optimizer": "badam", "switch_every": 1, "lora_dropout": 0.1, "train_head": True}
    runs.train(world, **dpo(folder, "badam", **others))
    for change, cause in (
        ({"beta": 0.1}, "--beta 0.3"),
        ({"objective": "sft", "beta": None}, "--objective dpo"),
    ):
        with pytest.raises(UserError, match=f"was started with {cause}"):
            runs.trainer(world, **dpo(folder, "one", resume=True, **change))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dpo")
    make_shards(folder, world_size=2, model_details={"hidden_size": 64, "intermediate_size": 128})
    runs.write_pairs(folder / "sums.jsonl")
    trl_reference.write_preferences(folder / "pairs.jsonl", PAIRS)
    trl_reference.write_preferences(folder / "held-out.jsonl", 5, seed=1)
    evaluations = run_ranks(2, on_two_ranks, folder)[0]
    run_ranks(1, on_one_rank, folder)
    return folder, evaluations


@pytest.fixture
def folder(trained):
    return trained[0]


def test_losses_gradients_and_rewards_are_trls_at_any_world_size_and_packing(folder, tmp_path):
    shards, rows = folder / "shards", trl_reference.preferences(PAIRS)
    options = {"max_steps": STEPS, "per_device_train_batch_size": PAIRS, "beta": BETA}
    model, log = trl_reference.train_stock("DPO", shards, rows, tmp_path, folder / "sft", **options)
    assert log[-1]["loss"] < 0.8 * LN_2
    for name in ("one", "two", "unpacked"):
        metrics = runs.read_metrics(folder / name)
        assert metrics[0]["loss"] == pytest.approx(LN_2, abs=1e-6)
        for ours, theirs in TRL_NAMES.items():
            assert column(metrics, ours) == pytest.approx(column(log, theirs), rel=1e-4, abs=1e-6), (
                name,
                ours,
            )
        for expected, found in trl_reference.factors(model, shards, folder / name):
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_run_that_is_interrupted_extended_and_moved_to_one_rank_keeps_its_reference(folder):
    def stored(path):
        return next(value for name, value in load_file(path).items() if name.startswith("train/"))

    paths = ("interrupted.safetensors", "three-steps.safetensors", "parts/reference.safetensors")
    stages = [stored(folder / path) for path in paths]
    assert [int(np.isfinite(stage).all(1).sum()) for stage in stages] == [4, 6, PAIRS]
    for earlier, later in itertools.pairwise(stages):
        assert (earlier == later)[np.isfinite(earlier)].all()
    whole, parts = (runs.read_metrics(folder / name) for name in ("whole", "parts"))
    assert column(parts, "loss") == pytest.approx(column(whole, "loss"), rel=1e-4)


def test_held_out_pairs_have_the_same_reference_in_training_and_in_eval(trained):
    folder, (pairs, plain) = trained
    first, last = runs.read_metrics(folder / "whole", "eval.jsonl")
    assert first["loss"] == pytest.approx(LN_2, abs=1e-6) and first["reward_margin"] == 0
    assert last["loss"] < 0.9 * LN_2 and last["reward_accuracy"] > 0.5
    assert {"step": 6, **pairs.row()} == pytest.approx(last, rel=1e-4)
    chosen = sum(len(row["chosen"]) + 1 for row in trl_reference.preferences(5, seed=1))
    assert pairs.tokens == chosen
    assert pairs.perplexity == pytest.approx(math.exp(-5 * last["logp_chosen"] / chosen), rel=1e-4)
    assert plain.perplexity == pytest.approx(math.exp(plain.loss)) and not plain.details


def test_badam_dropout_and_a_trained_head_start_from_ln_2(folder):
    losses = column(runs.read_metrics(folder / "badam"), "loss")
    assert losses[0] == pytest.approx(LN_2, abs=1e-5) and losses[-1] < 0.95 * LN_2


def test_an_export_calibrates_on_the_pairs_and_names_the_objective(folder, tmp_path):
    paths = {"shards": folder / "shards", "run": folder / "two", "out": tmp_path / "out"}
    settings = ExportSettings(format="compressed-tensors", calibration_tokens=128, **paths)
    card = (export(settings) / "README.md").read_text()
    assert "direct preference optimization" in card and "tokens of the training data" in card
