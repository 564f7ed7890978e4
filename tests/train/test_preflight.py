"""Mistakes are refused before any rank starts."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from loftshard.base.errors import UserError
from loftshard.base.options import plain_values
from loftshard.run.folder import Run
from tests.support.damage import DAMAGE, RANK_FILE
from tests.support.records import write_record
from tests.support.shards import make_shards
from train.cli import main
from train.launcher.failure import failure_from_exception
from train.pipeline import Pipeline
from train.resolve import resolve_training
from train.zero.config import merged, read_user_config


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preflight")
    make_shards(folder, world_size=2)
    make_shards(folder / "no-lora", world_size=2, rank=0, alpha=None)
    make_shards(folder / "full", bits=16, rank=0, alpha=None)
    return folder


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("train.launcher.spawn.launch", lambda *_: pytest.fail("ranks were started"))

    def run(*arguments):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code != 0
        assert not (tmp_path / "runs").exists()
        return result.stderr

    return run


@pytest.mark.parametrize(
    ("shards", "flags", "words"),
    [
        ("nowhere", "", "does not exist"),
        ("loftq", "", "prep pack"),
        ("shards", "--steps 3 --epochs 1", "one of them"),
        ("shards", "--lr nan", "finite"),
        ("shards", "--batch-size 0", "at least 1"),
        ("shards", "--recompute some", "--recompute"),
        ("shards", "--recompute 3", "2 layers"),
        ("shards", "--recompute " + "9" * 5000, "--recompute"),
        ("shards", "--batch-size " + "9" * 400, "out of range"),
        ("shards", "--epochs 1e308", "at most"),
        ("shards", "--keep-gathered some", "--keep-gathered"),
        ("shards", "--keep-gathered 3", "2 layers"),
        ("shards", "--world-size 4 --shard-size 3", "must divide the 4"),
        ("full/shards", "--world-size 2 --shard-size 1", "frozen"),
        ("shards", "--world-size 1000", "on one machine"),
        ("shards", "--switch-every 5", "--optimizer badam"),
        ("shards", "--optimizer badam --layers-per-block 3", "2 layers"),
        ("shards", "--data missing.jsonl", "missing.jsonl"),
        ("shards", "--eval-data missing.jsonl", "missing.jsonl"),
        ("shards", "--eval-split 1", "between 0 and 1"),
        ("shards", "--eval-split 0.1 --eval-data a.jsonl", "one of them"),
        ("shards", "--patience 2", "--eval-split"),
        ("shards", "--patience 2 --eval-split 0.1 --eval-every 0", "--eval-every"),
        ("shards", "--init-from nowhere", "Give --init-from"),
        ("shards", "--init-from here --out here", "itself"),
        ("shards", "--init-step best", "Add --init-from"),
        ("shards", "--init-from here --init-step first", "number, best or last"),
        ("shards", "--resume --out mistyped", "no run to resume"),
        ("no-lora/shards", "", "nothing to train"),
        ("full/shards", "--lora-dropout 0.1", "needs LoRA"),
        ("full/shards", "--compute fp8", "16 bits"),
    ],
    ids=lambda value: value[:40],
)
def test_options_that_cannot_work_are_named(made, refusal, shards, flags, words):
    assert words in refusal("--shards", made / shards, *flags.split())


@pytest.mark.parametrize("damage", [name for name in DAMAGE if name != "flip_a_bit"])
def test_a_bad_rank_file_is_named(made, refusal, tmp_path, damage):
    shards = shutil.copytree(made / "shards", tmp_path / "shards")
    words = DAMAGE[damage](shards / RANK_FILE, made / "no-lora" / "shards")
    message = refusal("--shards", shards)
    assert RANK_FILE in message and words in message


@pytest.mark.parametrize("name", ["chat_template.jinja", "added_tokens.json", "tokenizer_config.json"])
def test_a_tokenizer_file_that_an_export_would_lack_is_refused(made, refusal, tmp_path, name):
    shards = shutil.copytree(made / "shards", tmp_path / "shards")
    (shards / name).write_text("{}")
    message = refusal("--shards", shards)
    assert name in message and "--chat-template" in message


@pytest.mark.parametrize(("flag", "opening"), [("--deepspeed-config", '{"a":'), ("--config", "a={")])
def test_a_file_that_is_nested_absurdly_is_named(made, refusal, tmp_path, flag, opening):
    (tmp_path / "deep").write_text(opening * 5000 + "}" * 5000)
    assert "nested too deeply" in refusal("--shards", made / "shards", flag, "deep")


def test_a_strangers_folder_is_not_taken_for_a_run(made, refusal, tmp_path):
    (tmp_path / "thesis.txt").touch()
    assert "thesis.txt" in refusal("--shards", made / "shards", "--out", tmp_path, "--resume")


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"fp16": {"enabled": True}}, "fp16.enabled"),
        ({"zero_optimization": {"stage": 2}}, "stage"),
        ({"zero_optimization": {"stage3_use_all_reduce_for_fetch_params": True}}, "use_all_reduce"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "zero_quantized_weights"),
        ({"zero_optimization": {"zero_quantized_nontrainable_weights": True}}, "nontrainable"),
        ({"zero_optimization": {"zero_hpz_partition_size": 2}}, "hpz"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "--offload"),
    ],
)
def test_an_unsafe_deepspeed_setting_is_named(made, refusal, tmp_path, config, name):
    (tmp_path / "ds.json").write_text(json.dumps(config))
    assert name in refusal("--shards", made / "shards", "--deepspeed-config", "ds.json")


def test_a_usual_deepspeed_config_is_merged(tmp_path):
    zero = {
        "stage": 3,
        "reduce_bucket_size": "auto",
        "overlap_comm": False,
        "stage3_max_reuse_distance": 3,
        "offload_param": {"device": "none"},
    }
    config = {"fp16": {"enabled": "auto"}, "gradient_clipping": 5, "zero_optimization": zero}
    (tmp_path / "ds.json").write_text(json.dumps(config).replace("stage3_", ""))  # as Axolotl spells it
    user = read_user_config(tmp_path / "ds.json")
    extra, notes = user.values, user.notes
    assert merged({"zero_optimization": {"reduce_bucket_size": 7}}, extra) == {
        "zero_optimization": {**zero, "reduce_bucket_size": 7}
    }
    assert len(notes) == 2 and "--max-grad-norm" in notes[0] and "--keep-gathered" in notes[1]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--objective sft", "started with --objective dpo"),
        ("--optimizer adamw", "started with --optimizer badam"),
        ("--eval-data a.jsonl", "cannot resume with --eval-data"),
    ],
)
def test_a_refused_resume_blames_the_typed_flag_and_no_saved_one(refusal, tmp_path, flags, words):
    values = {"objective": "dpo", "beta": 0.2, "optimizer": "badam", "switch_every": 5, "eval_split": 0.1}
    write_record(tmp_path, data="a.jsonl", **values)
    (tmp_path / "metrics.jsonl").write_text("{}\n")
    assert words in refusal("--resume", "--out", tmp_path, *flags.split())


def test_typed_flags_override_the_file_which_overrides_a_resumed_run(made, tmp_path):
    write_record(tmp_path, shards=made / "shards", epochs=2, lr=1.0, seed=3, batch_size=2, out=tmp_path)
    (tmp_path / "train.toml").write_text("lr = 2\nsave-every = 7\nsteps = 9\nrecompute = 1\n")
    job = Pipeline({"resume": True, "save_every": 5, "out": tmp_path}, tmp_path / "train.toml").resolve()
    expected = {"seed": 3, "lr": 2.0, "save_every": 5, "steps": 9, "epochs": None, "recompute": "1"}
    assert plain_values(job.settings).items() >= expected.items()


def test_a_resumed_run_finds_its_files_from_another_directory_and_after_a_copy(tmp_path, monkeypatch):
    project = tmp_path / "project"
    for name in ("out", "sets", "run"):
        (project / name).mkdir(parents=True)
    monkeypatch.chdir(project)
    typed = {"data": "sets:train", "eval_data": "owner/name", "chat_template": "none", "out": "run"}
    write_record(Path("run"), **typed)

    def paths_from(directory, run):
        monkeypatch.chdir(directory)
        record = Run(Path(run)).record
        return (
            record.inputs.shards,
            *record.inputs.data,
            *record.inputs.eval_data,
            record.dataset.chat_template,
        )

    assert paths_from(tmp_path, "project/run") == (
        project / "out",
        f"{project}/sets:train",
        "owner/name",
        "none",
    )
    copy = shutil.copytree(project, tmp_path / "copy")
    assert paths_from(copy, "run") == (Path("out"), "sets:train", "owner/name", "none")


@pytest.mark.parametrize(("text", "words"), [("batch_sise = 4", "batch_size"), ('lr = "fast"', "a number")])
def test_a_mistake_in_the_settings_file_is_named(refusal, tmp_path, text, words):
    (tmp_path / "train.toml").write_text(text)
    assert words in refusal("--config", "train.toml")


def test_a_resume_trusts_nothing_on_the_runs_word(made, tmp_path):
    (config := tmp_path / "ds.json").write_text('{"flops_profiler": {"enabled": true, "output_file": "x"}}')
    write_record(tmp_path, shards=made / "shards", trust_remote_code=True, deepspeed_config=config)
    with pytest.raises(UserError, match="`flops_profiler` could act outside the run"):
        resolve_training({"resume": True, "out": tmp_path})
    settings = resolve_training({"resume": True, "out": tmp_path, "deepspeed_config": config}).settings
    assert not (settings.model.trust_remote_code or settings.dataset.trust_remote_code)
    assert not Run(tmp_path).record.dataset.trust_remote_code


@pytest.mark.parametrize(("gpus", "ranks"), [(0, 2), (1, 1), (8, 8)])
def test_there_is_a_rank_for_each_gpu_or_else_for_each_shard_file(made, monkeypatch, gpus, ranks):
    monkeypatch.setattr("train.zero.init.device_count", lambda: gpus)
    assert resolve_training({"shards": made / "shards"}).world_size == ranks


def test_running_out_of_memory_names_the_flags_that_help():
    import torch

    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    message = failure_from_exception(caught.value, 1).message
    assert all(flag in message for flag in ("--recompute", "--micro-batch-size", "--offload"))


def test_a_tilde_in_a_settings_file_is_the_home_folder(made, tmp_path, monkeypatch):
    (tmp_path / "shards").symlink_to(made / "shards")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "train.toml").write_text('shards = "~/shards"\nout = "~/run"\n')
    settings = Pipeline({}, Path("~/train.toml")).resolve().settings
    assert (settings.model.shards, settings.output.out) == (tmp_path / "shards", tmp_path / "run")
