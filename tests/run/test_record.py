"""A run's record and logs, and the settings that commands resolve from them."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from loftshard.base.errors import UserError
from loftshard.data.settings import RecordKind
from loftshard.data.tokenize.encode import ENCODER_VERSION
from loftshard.objectives.dpo import DPO
from loftshard.objectives.sft import SFT
from loftshard.run import record
from loftshard.run.folder import Run
from loftshard.run.logs import read_log
from tests.support.records import write_record
from train.cli import main
from train.resolve import resolve_evaluation, resolve_training

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Enters a copy of a golden sample, with its record edited."""

    def enter(version, settings=(), **changes):
        monkeypatch.chdir(shutil.copytree(GOLDEN / version, tmp_path / version))
        document = json.loads(Path("run/settings.json").read_text())
        document["settings"] |= dict(settings)
        Path("run/settings.json").write_text(json.dumps(document | changes))

    return enter


def test_the_first_releases_record_reads_in_todays_terms(stored):
    stored("v1", {"tensorboard": True})
    found = Run(Path("run")).record
    assert (found.objective, found.inputs.data, found.info.encoder_version) == (SFT(), ("pairs.jsonl",), 5)
    settings = resolve_training({"out": "run", "resume": True}).settings
    assert (settings.output.trackers, settings.dataset.text_unit) == (["tensorboard"], "line")


@pytest.mark.parametrize(
    "command",
    [
        "--resume --out run",
        "--shards shards --init-from run",
        "eval --shards shards --run run --data pairs.jsonl",
        "generate --shards shards --run run --prompt a",
        "export --shards shards --run run --out export",
    ],
)
def test_every_command_refuses_a_damaged_record_alike(stored, command):
    stored("v1", packing="perhaps")
    message = CliRunner().invoke(main, command.split(), catch_exceptions=False).stderr
    assert "settings.json is damaged (`packing`" in message and "move the file away" in message


@pytest.mark.parametrize(
    "damage",
    [
        *({"settings": each} for each in ({"seq_len": "long"}, {"data": [1]}, {"objective": ["dpo"]})),
        *({"settings": each} for each in ({"chat_template_kwargs": "{"}, {"shards": 3}, {"beta": -1})),
        {"directory": None},
        {"first_compared_step": "x"},
    ],
)
def test_a_wrong_value_anywhere_in_it_is_damage(stored, damage):
    stored("v2", **damage)
    assert "settings.json is damaged" in CliRunner().invoke(main, ["--resume", "--out", "run"]).stderr


def test_a_command_reads_the_record_once(stored, monkeypatch):
    stored("v2")
    reads, read = [], record.read_json
    monkeypatch.setattr(record, "read_json", lambda *given: reads.append(given) or read(*given))
    resolve_training({"out": "run", "resume": True}).check()
    assert len(reads) == 1
    resolve_evaluation({"shards": "shards", "run": "run", "step": "best"}).check()
    assert len(reads) == 2


def test_the_default_rate_is_the_objectives_and_a_run_keeps_its_own(stored):
    stored("v2")

    def lr(**values):
        return resolve_training(
            {"shards": "shards", "data": "preferred.jsonl", **values}
        ).settings.schedule.lr

    assert (lr(), lr(objective="dpo"), lr(objective="dpo", lr=2e-4)) == (2e-4, 1e-5, 2e-4)
    assert resolve_training({"out": "run", "resume": True}).settings.schedule.lr == 3e-3


def test_eval_takes_the_runs_objective_where_the_data_suits_it(stored):
    stored("v2", {"beta": 0.4})

    def chosen(**values):
        settings = resolve_evaluation({"shards": "shards", "run": "run", **values}).settings
        return settings.objective, settings.dataset.kind

    assert chosen() == chosen(data="preferred.jsonl") == (DPO(0.4), RecordKind.PAIRS)
    assert chosen(beta=0.2)[0] == DPO(0.2)
    assert chosen(data=str(GOLDEN / "v1" / "pairs.jsonl")) == (SFT(), RecordKind.ANSWERS)


def test_a_stored_run_whose_data_is_refused_goes_on_with_mended_data(stored):
    stored("v1")
    Path("pairs.jsonl").write_text('{"prompt": "a"}')
    with pytest.raises(UserError, match="Mend that, and resume with --relabel"):
        resolve_training({"out": "run", "resume": True}).tokenize()
    Path("pairs.jsonl").write_text('{"prompt": "a", "completion": "b"}')
    job = resolve_training({"out": "run", "resume": True, "relabel": True})
    mended = replace(
        job.began, data_fingerprint=job.tokenize()[0].fingerprint, encoder_version=ENCODER_VERSION
    )
    job.out.check_same_data(job.settings, mended)


def test_a_stored_run_keeps_the_placeholders_that_it_took_for_text(stored):
    stored("v1", began_in_version=2, encoder_version=7)
    Path("pairs.jsonl").write_text('{"prompt": "<image>1+1=", "completion": "2", "images": []}')
    with pytest.raises(UserError, match="no image to fill it"):
        resolve_training({"shards": "shards", "data": ("pairs.jsonl",), "out": "new"}).tokenize()
    assert len(resolve_training({"out": "run", "resume": True}).tokenize()[0]) == 1


def test_a_stored_run_reads_its_data_as_it_began_to_until_it_is_relabelled(stored):
    stored("v1")
    rows = map(json.loads, Path("pairs.jsonl").read_text().splitlines())
    unread = {"context": "1", "history": [["1=", "1"]], "label": 0}
    Path("pairs.jsonl").write_text("".join(json.dumps(row | unread) + "\n" for row in rows))
    job = resolve_training({"out": "run", "resume": True})
    assert job.tokenize()[0].fingerprint == job.began.data_fingerprint
    with pytest.raises(UserError, match="`label` is 0"):
        resolve_training({"out": "run", "resume": True, "relabel": True}).tokenize()


def test_a_stored_runs_split_is_scored_under_corrected_labels_if_its_files_are_untouched(stored, capsys):
    stored("v2", eval_fingerprint="of other labels")
    assert len(resolve_evaluation({"shards": "shards", "run": "run"}).tokenize()[0])
    assert "labels it differently" in capsys.readouterr().err
    os.utime("run/settings.json", (0, 0))
    with pytest.raises(UserError, match="Restore the data"):
        resolve_evaluation({"shards": "shards", "run": "run"}).tokenize()


def test_a_second_stage_holds_out_nothing_that_the_first_was_trained_on(stored):
    stored("v1")
    second = {"shards": "shards", "init_from": "run", "data": ["pairs.jsonl"], "out": "second"}
    for held_out in ({"eval_split": 0.5}, {"eval_data": ["pairs.jsonl"]}):
        with pytest.raises(UserError, match=r"run was trained on (\d+) of the \1 records"):
            resolve_training(second | held_out)
    Path("new.jsonl").write_text('{"prompt": "1=", "completion": "new"}')
    resolve_training(second | {"eval_data": ["new.jsonl"]})
    Path("between").mkdir()
    write_record(Path("between"), init_from="run", data="new.jsonl", out="between")
    with pytest.raises(UserError, match="run was trained on"):
        resolve_training(second | {"init_from": "between", "eval_split": 0.5})
    Path("pairs.jsonl").rename("moved.jsonl")
    resolve_training(second | {"data": ["moved.jsonl"], "eval_data": ["new.jsonl"]})


@pytest.mark.parametrize("command", ["--resume --out run", "export --run run --base quantized --out export"])
def test_no_other_template_takes_the_place_of_a_runs_lost_one(stored, command):
    stored("v2", {"chat_template": "private.txt"})
    Path("run/chat_template.jinja").rename("private.txt")
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert (
        result.exit_code == 1 and "run/chat_template.jinja" in result.stderr and not Path("export").exists()
    )


def test_a_stored_run_keeps_the_defaults_that_it_began_with(stored):
    stored("v2", {"init_step": None})
    job = resolve_training({"out": "run", "resume": True})
    assert (job.settings.init_step, job.began.began_in_version, job.began.token_rows) == ("last", 1, {})


def test_a_log_keeps_the_last_whole_row_of_each_step(tmp_path):
    lines = b'{"step": 1, "loss": 3}\n[]\n\xff\n{"step": 2}\n{"step": 1, "loss": 2, "lr": 1}\n{"step": 3, "lo'
    (tmp_path / "log").write_bytes(lines)
    assert read_log(tmp_path / "log") == {1: {"step": 1, "loss": 2.0, "lr": 1}}
