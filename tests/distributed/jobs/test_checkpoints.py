"""Resuming, and real faults: kills, a full disk, damage and divergence."""

import itertools
import json
import random
import shutil
import time
from pathlib import Path

import pytest
from safetensors import safe_open

from loftshard.base.errors import UserError
from loftshard.format import checksummed
from loftshard.format.safetensors_io import TensorFileWriter
from tests.support import runs
from tests.support.ranks import run_ranks, start_ranks
from tests.support.runs import column, read_metrics
from tests.support.shards import make_shards, reshard

STEPS = 8  # more than two epochs


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    shards = make_shards(folder, world_size=2)
    reshard(shards, 3, folder / "shards-3")
    make_shards(folder / "other", world_size=2, model_details={"seed": 1})
    data = runs.write_pairs(folder / "pairs.jsonl")
    runs.write_pairs(folder / "held-out.jsonl", 6, seed=2)
    return folder, {"shards": shards, "data": data, "steps": STEPS, "save_every": 2, "batch_size": 4}


def failure_of(world, **settings):
    with pytest.raises(UserError) as caught:
        runs.train(world, **settings)
    return str(caught.value)


def copy_run(world, origin, target):
    if world.is_main:
        shutil.copytree(origin, target)
    world.sum(0)
    return target


def stop_at(trainer, step, calls):
    """Only the last rank gets the signal."""
    count, world = itertools.count(1), trainer.world
    return lambda: (
        trainer.global_step == step and next(count) >= calls and world.process_rank == world.world_size - 1
    )


def scenarios(world, folder, common):
    found = {"whole": runs.train(world, out=folder / "whole", **common)}
    noisy = {
        **common,
        "lora_dropout": 0.2,
        "compute": "bf16",
        "eval_data": folder / "held-out.jsonl",
        "eval_every": 4,
    }
    runs.train(world, out=folder / "noisy-whole", report_to="tensorboard", **noisy)
    runs.train(world, 3, out=folder / "stopped", **common)
    assert len(runs.train(world, 5, out=folder / "noisy-resumed", **noisy)) == 5
    runs.train(world, out=folder / "noisy-resumed", resume=True, **noisy)
    # In the first evaluation, after a step that is due one, and in the last.
    for step, calls in ((0, 1), (4, 1), (STEPS, 2)):
        trainer = runs.trainer(world, out=folder / "evaluating", resume=True, **noisy)
        assert trainer.train(stop_at(trainer, step, calls)) is None and trainer.global_step == step
        trainer.close()
    runs.train(world, out=folder / "evaluating", resume=True, **noisy)

    damaged = copy_run(world, folder / "whole", folder / "damaged")
    if world.is_main:
        newest = damaged / "checkpoints" / f"step-{STEPS:08d}.safetensors"
        content = bytearray(newest.read_bytes())
        content[len(content) // 2] ^= 1
        newest.write_bytes(content)
        (damaged / "adapter.safetensors").unlink()
    runs.train(world, out=damaged, resume=True, **common)

    again = {**common, "out": folder / "whole"}
    other_data = runs.write_pairs(folder / f"other-{world.process_rank}.jsonl", seed=1)
    found["overwrite"] = failure_of(world, **again)
    found["other model"] = failure_of(world, resume=True, **{**again, "shards": folder / "other" / "shards"})
    found["other data"] = failure_of(world, resume=True, **{**again, "data": other_data})
    found["other batch"] = failure_of(world, resume=True, **{**again, "batch_size": 3})

    bare = copy_run(world, folder / "whole", folder / "bare")
    if world.is_main:
        shutil.rmtree(bare / "checkpoints")
    found["no checkpoint"] = failure_of(world, resume=True, **{**again, "out": bare})

    diverged = {**common, "out": copy_run(world, folder / "stopped", folder / "diverged"), "resume": True}
    found["diverged"] = failure_of(world, **{**diverged, "lr": 1e30, "save_every": 1, "keep_checkpoints": 1})
    runs.train(world, **diverged)
    return found


@pytest.fixture(scope="module")
def results(job):
    return run_ranks(2, scenarios, *job)


def assert_same_run(run, expected):
    for key in ("step", "loss", "lr", "grad_norm"):
        assert column(read_metrics(run), key) == column(read_metrics(expected), key)
    assert (run / "adapter.safetensors").read_bytes() == (expected / "adapter.safetensors").read_bytes()


def test_resuming_is_bit_for_bit_with_dropout_and_bf16(job, results):
    assert_same_run(job[0] / "noisy-resumed", job[0] / "noisy-whole")
    assert column(read_metrics(job[0] / "noisy-resumed", "eval.jsonl"), "step")[-1] == STEPS
    assert column(read_metrics(job[0] / "noisy-whole"), "loss") != column(results[0]["whole"], "loss")


def test_a_stop_in_any_evaluation_resumes_to_the_same_files(job, results):
    stopped, whole = job[0] / "evaluating", job[0] / "noisy-whole"
    assert_same_run(stopped, whole)
    for path in (whole / "eval.jsonl", whole / "loss.svg", *whole.glob("checkpoints/*")):
        assert (stopped / path.relative_to(whole)).read_bytes() == path.read_bytes()


def resume_run(world, settings):
    return runs.train(world, resume=True, **settings)


def test_resuming_at_another_world_size_agrees_within_rounding(job, results, tmp_path):
    folder, common = job
    out = shutil.copytree(folder / "stopped", tmp_path / "run")
    metrics = run_ranks(3, resume_run, {**common, "shards": folder / "shards-3", "out": out})[0]
    assert column(metrics, "loss") == pytest.approx(column(results[0]["whole"], "loss"), rel=1e-5)


def test_a_run_holds_only_the_last_checkpoints_and_only_trainable_state(job, results):
    run = job[0] / "noisy-whole"
    paths = sorted((run / "checkpoints").iterdir())
    assert [path.name for path in paths] == [f"step-{step:08d}.safetensors" for step in (4, 6, 8)]
    with safe_open(paths[-1], "pt") as file:
        assert {name.rpartition(".")[2] for name in file.keys()} == {"lora", "sha256"}  # noqa: SIM118
    assert column(read_metrics(run, "eval.jsonl"), "step") == [0, 4, 8]
    assert json.loads((run / "settings.json").read_text())["settings"]["lora_dropout"] == 0.2
    assert (run / "loss.svg").read_text().count("<polyline") == 2


def test_tensorboard_has_each_steps_loss(job, results):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(job[0] / "noisy-whole" / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx(
        column(read_metrics(job[0] / "noisy-whole"), "loss")
    )


def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(job, results):
    assert (job[0] / "damaged" / "checkpoints" / f"step-{STEPS:08d}.damaged").exists()
    assert_same_run(job[0] / "damaged", job[0] / "whole")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("overwrite", "never overwritten"),
        ("other model", "another base model"),
        ("other data", "other data"),
        ("other batch", "--batch-size 4"),
        ("no checkpoint", "would overwrite it"),
        ("diverged", "not finite"),
    ],
)
def test_every_rank_stops_with_the_cause(results, mistake, words):
    assert all(words in result[mistake] for result in results)


def test_a_refused_resume_leaves_the_run_as_it_was(job, results):
    assert_same_run(job[0] / "bare", job[0] / "whole")


def test_a_diverged_run_resumes_from_its_last_good_checkpoint(job, results):
    assert_same_run(job[0] / "diverged", job[0] / "whole")


def fill_the_disk(world, settings):
    """From the third step on, the next checkpoint goes to a device that is always full."""
    trainer, steps = runs.trainer(world, **settings), iter(range(1, 100))

    def between_steps():
        if next(steps) == 3 and world.is_main:
            checksummed.TensorFileWriter = lambda _, *header: TensorFileWriter(Path("/dev/full"), *header)
        return False

    trainer.train(between_steps)


def test_a_full_disk_is_named_and_loses_no_checkpoint(job, results, tmp_path):
    settings = {**job[1], "out": tmp_path / "run"}
    with pytest.raises(AssertionError, match=r"No space left on device.*--resume"):
        run_ranks(2, fill_the_disk, settings)
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == [
        "step-00000002.safetensors"
    ]
    run_ranks(2, resume_run, settings)
    assert_same_run(tmp_path / "run", job[0] / "whole")


def test_kill_9_at_random_moments_and_during_saves_loses_nothing(job, results, tmp_path):
    run, draw, killed_in_a_save = tmp_path / "run", random.Random(0), False
    settings = {**job[1], "out": run, "save_every": 1}
    for attempt in range(4):
        (tmp_path / str(attempt)).mkdir()
        stale = set(run.glob("checkpoints/.*.partial"))
        ranks = start_ranks(2, tmp_path / str(attempt), resume_run, settings)
        while not (set(run.glob("checkpoints/.*.partial")) - stale) and ranks[0].is_alive():
            time.sleep(0.0005)
            stale = {path for path in stale if path.exists()}
        if attempt % 2:
            time.sleep(draw.uniform(0, 0.1))
        for process in ranks:
            process.kill()
        for process in ranks:
            process.join()
        killed_in_a_save |= any(run.glob("checkpoints/.*.partial"))
    run_ranks(2, resume_run, settings)
    assert killed_in_a_save
    assert_same_run(run, job[0] / "whole")
