"""`train --objective grpo` on real ranks, against TRL's GRPOTrainer on a stock PEFT model with the same samples."""

import io
import json
import shutil
from collections import defaultdict
from contextlib import redirect_stderr
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

import loftshard
from loftshard.base.errors import UserError
from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from loftshard.run.folder import Run
from tests.support import rewards, runs, trl_reference
from tests.support.forked import forked
from tests.support.ranks import run_ranks
from tests.support.runs import column, read_metrics
from tests.support.shards import make_shards
from train.resolve import resolve_evaluation

PROMPTS, GENERATIONS, NEW_TOKENS, STEPS, TEMPERATURE = 3, 4, 9, 3, 0.7
SCORED = ("uneven", "by_length")
TIMED = ("tokens_per_second", "sampling_seconds", "peak_memory_bytes", "gathered_bytes", "logprob_gap")


def grpo(folder, out, *more_rewards, **values):
    """By default, each step takes all the prompts. The first stage has taught the model to stop at times."""
    usual = {"shards": folder / "shards", "data": str(folder / "prompts.jsonl"), "init_from": folder / "sft"}
    usual |= {"steps": STEPS, "batch_size": PROMPTS, "lr": 2e-3, "schedule": "constant", "seq_len": None}
    usual |= {"generations": GENERATIONS, "max_new_tokens": NEW_TOKENS, "temperature": TEMPERATURE}
    reward = rewards.named(*SCORED, *more_rewards)
    return {**usual, "objective": "grpo", "reward": reward, "out": folder / out, **values}


def learning(folder):
    data = {"data": str(folder / "many.jsonl"), "eval_split": 0.1, "eval_every": 4, "init_from": None}
    sizes = {"steps": 8, "batch_size": 2, "generations": 16, "max_new_tokens": 3, "temperature": 0.3}
    return grpo(folder, "learns", reward=rewards.named("digits"), lr=1e-2, **data, **sizes)


def set_fault(world, folder, *fault):
    if world.is_main:
        (folder / "notes" / "fault").write_text(json.dumps(fault))
    world.barrier()


def on_two_ranks(world, folder):
    sums = {"data": str(folder / "sums.jsonl"), "steps": 8, "lr": 2e-2}
    runs.train(world, shards=folder / "shards", out=folder / "sft", **sums)
    runs.train(world, **grpo(folder, "two", "recorded"))
    with patch("train.rollouts.policy.fits_whole", lambda _: world.is_main):
        runs.train(world, **grpo(folder, "streamed", packing=False, share_prefixes=False, recompute="all"))
    failures = []
    for step, culprit, kind in ((1, 0, "error"), (2, 2, "nan"), (None, None, None)):
        set_fault(world, folder, step, culprit, kind)
        try:
            runs.train(world, **grpo(folder, "mended", "faulty", resume=True, keep_gathered="1"))
        except UserError as error:
            failures.append((str(error), Run(folder / "mended").step_number("last")))
    runs.train(world, **learning(folder))
    given = {"shards": folder / "shards", "run": folder / "learns", "reward": rewards.named("digits")}
    return failures, runs.evaluate(world, seq_len=None, **given)


def on_one_rank(world, folder):
    runs.train(world, **grpo(folder, "one", micro_batch_size=1))
    others = {"optimizer": "badam", "switch_every": 1, "train_head": True}
    runs.train(world, **grpo(folder, "badam", **others))
    with redirect_stderr(io.StringIO()) as said:
        runs.train(world, **grpo(folder, "equal", reward=rewards.named("constant"), steps=2))
    return said.getvalue()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    make_shards(folder, world_size=2, model_details={"hidden_size": 64, "intermediate_size": 128})
    runs.write_pairs(folder / "sums.jsonl")
    (folder / "notes").mkdir()
    rows = rewards.write_prompts(folder / "prompts.jsonl", PROMPTS, notes=str(folder / "notes"))
    rewards.write_prompts(folder / "many.jsonl", 40)
    return folder, rows, run_ranks(2, on_two_ranks, folder), run_ranks(1, on_one_rank, folder)[0]


@pytest.fixture
def folder(trained):
    return trained[0]


def assert_same_run(found, expected):
    for own, other in zip(read_metrics(found), read_metrics(expected), strict=True):
        names = other.keys() - TIMED
        assert {name: own[name] for name in names} == pytest.approx(
            {name: other[name] for name in names}, rel=1e-4, abs=1e-6
        )
    samples = (read_metrics(run, "completions.jsonl") for run in (found, expected))
    own, other = ([[each["text"] for each in row["completions"]] for row in rows] for rows in samples)
    assert own == other and len(own) == STEPS


def test_losses_gradients_and_rewards_are_trls_on_the_same_samples(trained, tmp_path):
    folder, rows, *_ = trained
    sampled = defaultdict(list)
    for path in (folder / "notes").glob("*.json"):
        for prompt, ids in json.loads(path.read_text()):
            sampled[int(path.name.partition("-")[0]), prompt].append(ids)

    def replay(prompts, trainer):
        completions = [sampled[trainer.state.global_step, prompt].pop() for prompt in prompts]
        ids = trainer.processing_class(prompts)["input_ids"]
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None}

    given = {"reward_funcs": [getattr(rewards, name) for name in SCORED], "rollout_func": replay}
    options = {"max_steps": STEPS, "per_device_train_batch_size": PROMPTS * GENERATIONS}
    options |= {
        "num_generations": GENERATIONS,
        "max_completion_length": NEW_TOKENS,
        "temperature": TEMPERATURE,
    }
    shards = folder / "shards"
    model, log = trl_reference.train_stock("GRPO", shards, rows, tmp_path, folder / "sft", given, **options)
    metrics = read_metrics(folder / "two")
    for ours, theirs in {
        "loss": "loss",
        "grad_norm": "grad_norm",
        "reward": "reward",
        "rewards/uneven": "rewards/uneven/mean",
        "completion_length": "completions/mean_length",
        "cut_short": "completions/clipped_ratio",
    }.items():
        assert column(metrics, ours) == pytest.approx(column(log, theirs), rel=1e-4, abs=1e-6), ours
    for expected, found in trl_reference.factors(model, shards, folder / "two"):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    for case in ("cut_short", "equal_groups", "unscored"):  # The samples have some of each.
        assert any(0 < share < 1 for share in column(metrics, case)), case


@pytest.mark.parametrize("name", ["one", "streamed", "mended"])
def test_a_step_is_the_same_on_one_rank_with_streamed_weights_and_after_a_failure(folder, name):
    assert_same_run(folder / name, folder / "two")


def test_the_sampler_has_the_trainers_latest_weights(folder):
    for name in ("one", "two", "streamed", "mended", "badam", "learns"):
        gaps = column(read_metrics(folder / name), "logprob_gap")
        assert 0 < max(gaps) < 1e-4, name
    gathered = [read_metrics(folder / name)[-1]["gathered_bytes"] for name in ("two", "streamed")]
    assert gathered[0] < gathered[1] / 2


def test_a_failing_reward_names_itself_and_the_record_on_every_rank_and_the_work_is_saved(trained):
    for (error, nan), _ in trained[2]:
        assert "`faulty` failed on" in error[0] and "prompts.jsonl, line 1: KeyError" in error[0]
        assert "`faulty` gave nan for" in nan[0] and "prompts.jsonl, line 3" in nan[0]
    assert [step for _, step in trained[2][0][0]] == [1, 2]


def test_a_model_learns_a_reward_and_the_held_out_reward_picks_the_best_step(trained):
    run, (_, evaluation) = Run(trained[0] / "learns"), trained[2][0]
    held_out = {row["step"]: row for row in read_metrics(run.path, "eval.jsonl")}
    best = held_out[run.best_checkpoint()]
    assert held_out[0]["reward"] < 0.2 and best["reward"] == max(column(held_out.values(), "reward")) > 0.8
    assert {"step": best["step"], **evaluation.row()} == pytest.approx(best, rel=1e-4)


def test_a_reward_knows_the_runs_step_and_logs_as_under_trl(folder):
    for name in ("metrics.jsonl", "eval.jsonl"):
        rows, updates = read_metrics(folder / "learns", name), name == "metrics.jsonl"
        assert column(rows, "logged/steps_left") == [8 - row["step"] + updates for row in rows]
    samples = [e for row in read_metrics(folder / "learns", "completions.jsonl") for e in row["completions"]]
    assert column(samples, "logged") == [{"characters": len(each["text"])} for each in samples]


def test_equal_rewards_change_nothing_and_the_run_says_so(trained):
    folder, said = trained[0], trained[3]
    assert "equal rewards" in said and "Done" not in said
    before, after = (load_file(folder / name / "adapter.safetensors") for name in ("sft", "equal"))
    assert all(torch.equal(after[name], before[name]) for name in before if name.endswith(".lora"))


def test_a_killed_run_resumes_once_its_reward_files_are_named_again(folder, tmp_path):
    def train(*arguments):
        with forked("train", "--out", tmp_path / "run", *arguments, cwd=tmp_path) as process:
            return process.communicate(120)[1], process.returncode

    values = grpo(folder, "", "faulty", world_size=1, save_every=1)
    named = [word for each in values.pop("reward") for word in ("--reward", each)]
    flags = [
        f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value and name != "out"
    ]
    (folder / "notes" / "fault").write_text(json.dumps([2, 0, "kill"]))
    assert "was killed" in train(*flags, *named)[0]
    (folder / "notes" / "fault").unlink()
    said, status = train("--resume")
    assert status and " ".join(named) + " again" in said
    said, status = train("--resume", *named[:2])
    assert status and "cannot resume with uneven" in said
    said, status = train("--resume", *named)
    assert status == 0 and "after step 2" in said, said
    assert_same_run(tmp_path / "run", folder / "two")


def test_a_received_run_exports_and_its_reward_file_is_not_run(folder, tmp_path):
    run, reward = shutil.copytree(folder / "learns", tmp_path / "run"), tmp_path / "reward.py"
    reward.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    record = run / "settings.json"
    record.write_text(record.read_text().replace(rewards.__file__, str(reward)))
    paths = {"shards": folder / "shards", "run": run}
    for more in ({}, {"data": str(folder / "many.jsonl")}):
        with pytest.raises(UserError, match="If you trust it, give --reward"):
            resolve_evaluation(paths | more)
    settings = ExportSettings(
        format="compressed-tensors", calibration_tokens=128, out=tmp_path / "out", **paths
    )
    card = (export(settings) / "README.md").read_text()
    assert "(GRPO)" in card and "tokens of the training data" in card and "reward.py" not in card
    assert not (tmp_path / "ran").exists()


def test_finetune_takes_a_function_with_the_values_that_it_uses(folder, tmp_path):
    offset = 0.25
    values = grpo(folder, "", reward=lambda number: [offset + each for each in number], steps=1, world_size=1)
    run = loftshard.finetune(**values | {"out": tmp_path / "run"})
    assert column(read_metrics(run.path), "rewards/lambda") == [1.25]
