"""`train --model` and a job's file, as commands."""

import json
import shutil
import signal
from pathlib import Path

import PIL.Image
import pytest
from safetensors.torch import load_file

import loftshard
from loftshard.format.manifest import read_manifest
from loftshard.run.logs import read_log
from prep.provide import Request
from tests.support.commands import wait_for_steps
from tests.support.forked import forked
from tests.support.images import CHATS, save_vision_model, write_records
from tests.support.models import save_tiny_model
from tests.support.runs import write_pairs
from train import pipeline

PIPELINES = Path(__file__).parents[3] / "pipelines"
JOB = """
[loftq]
model = "source"
rank = 4
calibration-tokens = 256
[pack]
gpus = 2
out = "shards"
[train]
data = ["pairs.jsonl@0.5"]
steps = 40
lr = 0.001
batch-size = 2
seq-len = 32
eval-split = 0.1
[export]
dtype = "float32"
"""


def command(folder, line, status=0):
    with forked(*line.split(), cwd=folder) as process:
        output, errors = process.communicate(timeout=240)
    assert process.returncode == status and "Traceback" not in errors, errors
    return output.split(), errors


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The job has been stopped in its training, and run again to its end."""
    folder = tmp_path_factory.mktemp("project")
    save_tiny_model(folder / "source")
    write_pairs(folder / "pairs.jsonl", count=60)
    (folder / "job.toml").write_text(JOB)
    with forked("train", "--config", "job.toml", cwd=folder) as process:
        wait_for_steps(process, folder / "runs/job", 1)
        process.send_signal(signal.SIGTERM)
        assert "Stopped and saved" in process.communicate(timeout=240)[1]
    assert process.returncode == 128 + signal.SIGTERM and not (folder / "exports").exists()
    output, errors = command(folder, "train --config job.toml")
    assert output == ["runs/job", "exports/job"] and "Using the shards of source in shards" in errors
    return folder


def test_a_job_goes_on_where_it_stopped_and_each_command_reads_its_own_table(project):
    assert list(read_log(project / "runs/job/metrics.jsonl")) == list(range(1, 41))
    manifest = read_manifest(project / "shards")
    assert (manifest.world_size, manifest.settings["calibration"]) == (2, "FILE")
    command(project, "train export --config job.toml --out alone")
    ours, theirs = (load_file(project / name / "model.safetensors") for name in ("alone", "exports/job"))
    assert all(tensor.equal(theirs[name]) and tensor.itemsize == 4 for name, tensor in ours.items())
    command(project, "prep pack --config job.toml --out repacked")
    assert read_manifest(project / "repacked") == manifest


def test_a_job_does_not_replace_its_export_with_a_run_that_got_worse(project, tmp_path):
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    log, weights = tmp_path / "runs/job/eval.jsonl", tmp_path / "exports/job/model.safetensors"
    log.write_text("".join(json.dumps(row | {"loss": 1.0 + n}) + "\n" for n, row in read_log(log).items()))
    written = weights.stat().st_mtime_ns
    output, errors = command(tmp_path, "train --config job.toml", status=1)
    assert "held-out loss of 1.0000" in errors and "train export --config" in errors
    assert output == ["runs/job"] and weights.stat().st_mtime_ns == written


def test_a_run_knows_its_shards_from_any_directory(project, tmp_path):
    output, _ = command(tmp_path, f"train eval --json --gpus 1 --run {project}/runs/job")
    best = min(row["loss"] for row in read_log(project / "runs/job/eval.jsonl").values())
    assert json.loads(" ".join(output))["loss"] == pytest.approx(best, rel=1e-5)
    command(tmp_path, f"train generate --run {project}/runs/job --prompt 1 --max-new-tokens 2")


@pytest.fixture
def resolved(project, tmp_path, monkeypatch):
    """The job with an edit, in a copy of its project, as far as its ranks would start. `prep` runs in this process."""
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MODEL", raising=False)
    monkeypatch.setattr(pipeline, "_ask_prep", lambda request: str(Request(**request).provide()))

    def resolve(old="", new="", job=JOB, **flags):
        assert old in job
        Path("job.toml").write_text(job.replace(old, new, 1))
        return pipeline.Pipeline(flags, Path("job.toml")).resolve().settings

    return resolve


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("lr = 0.001", "lr = 0.1", "with --lr 0.001, and the job now has --lr 0.1"),
        ("lr = 0.001", "", "with --lr 0.001, and the job now has --lr 0.0002"),
        ("batch-size = 2", "", "now has no --batch-size"),
        ("eval-split = 0.1", "", "now has no --eval-split"),
        ('data = ["pairs.jsonl@0.5"]', "", "now has no --data"),
        ("rank = 4", "rank = 8", "with --rank 4"),
        ("rank = 4\ncalibration-tokens = 256", "", "with --rank 4"),
        (
            "rank = 4",
            'rank = 4\ncalibration = "source/config.json"\ntext-column = "model_type"',
            "calibration tokens",
        ),
        ("steps = 40", "rank = 4", r"`rank` belongs under \[loftq\]"),
    ],
)
def test_an_edited_job_is_not_taken_for_done(resolved, old, new, words):
    with pytest.raises(loftshard.UserError, match=words):
        resolved(old, new)


def test_a_job_takes_no_setting_from_its_run_unless_it_is_told_to_resume(resolved):
    assert resolved("steps = 40").schedule.steps is None
    assert resolved("lr = 0.001", resume=True).schedule.lr == 0.001


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ('out = "exports/job"', "holds an export, and runs/new is a new run"),
        ('out = "source"', "`out` in that table"),
        ('out = "runs"', "would hold runs/new"),
        ('format = "bnb"\nbase = "original"', "has no --base original"),
    ],
)
def test_an_export_that_would_be_refused_is_refused_before_training(resolved, key, words):
    resolved(out="runs/new")
    with pytest.raises(loftshard.UserError, match=words):
        resolved("[export]", f"[export]\n{key}", out="runs/new")


def test_a_job_that_names_no_model_takes_its_shards_and_never_the_default_model(resolved):
    assert resolved('model = "source"').model.shards == Path("shards")
    with pytest.raises(loftshard.UserError, match="names no model"):
        resolved('model = "source"', shards="other", job=JOB.replace('out = "shards"', ""))


def test_the_default_rank_gives_way_to_a_tiny_model(resolved):
    job = JOB.replace('out = "shards"', "").replace("rank = 4", "")
    assert [resolved(job=job, out="new").model.shards for _ in range(2)] == [Path("out")] * 2
    manifest = read_manifest(Path("out"))
    assert {each.lora_rank for each in manifest.matrices} == {min(each.rows for each in manifest.matrices)}


def test_runs_that_start_at_once_prepare_their_shards_once(project, tmp_path):
    (tmp_path / "job.toml").write_text("[loftq]\nrank = 4\ncalibration-tokens = 256")
    line = f"train --config job.toml --model {project}/source --data {project}/pairs.jsonl --steps 1 --out"
    with forked(*line.split(), "first", cwd=tmp_path) as first:
        said = command(tmp_path, f"{line} second")[1] + first.communicate(timeout=240)[1]
    assert first.returncode == 0 and said.count("Preparing ") == said.count("Using the shards") == 1


def test_a_named_calibration_file_gives_no_held_out_record_and_the_shards_avoid_the_run(resolved):
    job = JOB.replace('out = "shards"', "").replace("rank = 4", 'rank = 4\ncalibration = "./pairs.jsonl"')
    assert resolved(job=job, out="out").model.shards == Path("out-2")
    assert read_manifest(Path("out-2")).model_id == read_manifest(Path("shards")).model_id
    write_pairs(Path("other.jsonl"))
    with pytest.raises(loftshard.UserError, match="is held out"):
        resolved(job=job, out="new", shards="third", data="other.jsonl", eval_data="pairs.jsonl")


def test_a_model_gets_its_own_shards_and_its_held_out_records_are_not_calibrated_on(project, tmp_path):
    for name, copy in (("source", "source"), ("shards", "out")):
        shutil.copytree(project / name, tmp_path / copy)
    shutil.copy(project / "pairs.jsonl", tmp_path)
    line = "train --model source --steps 1 --gpus 1 --data"
    assert "Using the shards of source in out: 4 bits, rank 4." in command(tmp_path, f"{line} pairs.jsonl")[1]

    config = json.loads((tmp_path / "source/config.json").read_text())
    (tmp_path / "source/config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    (tmp_path / "bad.jsonl").write_text('{"text": "a", "label": 1}\n')
    assert "--completion-column label" in command(tmp_path, f"{line} bad.jsonl", status=1)[1]
    assert not (tmp_path / "out-2").exists()

    (tmp_path / "job.toml").write_text("[loftq]\nrank = 4\ncalibration-tokens = 256")
    rows = (tmp_path / "pairs.jsonl").read_text().splitlines(keepends=True)
    held_out = '{"prompt": "held", "completion": "out"}\n'
    (tmp_path / "all.jsonl").write_text("".join([held_out, *rows]))
    (tmp_path / "held.jsonl").write_text(held_out)
    command(tmp_path, f"{line} all.jsonl --eval-data held.jsonl --config job.toml")
    command(tmp_path, "prep loftq --config job.toml --model source --calibration pairs.jsonl --out plain")
    ids = [read_manifest(tmp_path / name).model_id for name in ("out-2", "plain", "out")]
    assert ids[0] == ids[1] != ids[2]


def test_the_packaged_jobs_follow_each_other(tmp_path):
    save_tiny_model(
        tmp_path / "HuggingFaceTB" / "SmolLM2-360M-Instruct", hidden_size=128, num_hidden_layers=1
    )
    write_pairs(tmp_path / "train.jsonl", count=20)
    pairs = ({"prompt": f"{n}?", "chosen": "yes", "rejected": "no"} for n in range(20))
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    problems = ({"question": f"{n}?", "answer": n} for n in range(20))
    (tmp_path / "problems.jsonl").write_text("".join(json.dumps(each) + "\n" for each in problems))
    for name, file in (("chat", "model"), ("dpo", "adapter_model"), ("grpo", "adapter_model")):
        line = f"train --config {PIPELINES}/{name}.toml --steps 2"
        if name == "grpo":  # A random model solves no problem, so it learns nothing.
            errors = command(tmp_path, f"{line} --max-new-tokens 2", status=1)[1]
            assert "equal rewards" in errors and not (tmp_path / "exports/grpo").exists()
            line = errors.split("all the same: ")[1]
        command(tmp_path, line)
        assert (tmp_path / "exports" / name / f"{file}.safetensors").is_file()


def test_the_packaged_job_for_images_gives_a_run_that_sees_them(tmp_path, monkeypatch):
    source = tmp_path / "HuggingFaceTB" / "SmolVLM-256M-Instruct"
    save_vision_model(source, "idefics3", hidden_size=128, num_key_value_heads=4)
    write_records(tmp_path / "images.jsonl", CHATS)
    command(tmp_path, f"train --config {PIPELINES}/images.toml --steps 2 --gpus 1")
    assert (tmp_path / "exports/images/model.safetensors").is_file()
    monkeypatch.chdir(tmp_path)
    run, path = loftshard.open_run("runs/images"), "0.png"
    answers = [
        run.generate("What?", image=each, max_new_tokens=8) for each in (path, PIL.Image.open(path), None)
    ]
    assert answers[0] == answers[1] != answers[2]
    assert run.evaluate(generate=True, max_new_tokens=2, gpus=1)["prompts"] == 1


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("--config job.yaml", 1, "is not TOML"),
        ("job.yaml", 2, "train --config FILE"),
        ("--objective kto", 2, "TRL"),
        ("--model source --rank 8", 2, "under [loftq]"),
        ("--model source --data missing.jsonl", 1, "no such file"),
        ("--model source --data pairs.jsonl@0", 1, "a weight must be above 0"),
        ("--model source --data pairs.jsonl --init-from runs/none", 1, "does not exist"),
        ("--model source --resume --out runs/none", 1, "no run to resume"),
        ("--model source --data pairs.jsonl --out runs/job", 1, "already holds a run"),
        ("--model source --data pairs.jsonl --shards hf:owner/name", 1, "Give one of them"),
    ],
)
def test_a_wrong_turn_gets_its_hint_before_any_work(project, line, status, words):
    assert words in command(project, f"train {line}", status)[1]
    assert not (project / "out").exists()
