"""Preparing again into the same folder costs no run its base."""

import pytest
from click.testing import CliRunner

from tests.support import runs
from tests.support.ranks import run_ranks
from tests.support.shards import make_shards
from train.cli import main


def train_once(world, shards, data, run):
    runs.train(world, shards=shards, data=data, out=run, steps=2)
    return runs.evaluate(world, shards=shards, data=data, run=run).loss


def evaluate(world, shards, data, run):
    return runs.evaluate(world, shards=shards, data=data, run=run).loss


def load_for_own_loop(_, shards):
    import loftshard

    loftshard.load_model(shards)


@pytest.fixture(autouse=True)
def nothing_trained_on(tmp_path, monkeypatch):
    monkeypatch.setenv("LOFTSHARD_CACHE", str(tmp_path / "cache"))


def test_a_run_still_works_and_is_told_where_its_shards_went(tmp_path):
    shards, data, run = make_shards(tmp_path), runs.write_pairs(tmp_path / "pairs.jsonl"), tmp_path / "run"
    before = run_ranks(1, train_once, shards, data, run)
    make_shards(tmp_path, bits=3)
    (kept,) = shards.glob("replaced-*")
    assert run_ranks(1, evaluate, kept, data, run) == before
    for command in (["--resume", "--out", run], ["export", "--run", run, "--out", tmp_path / "model"]):
        result = CliRunner().invoke(main, [*map(str, command), "--shards", str(shards)])
        assert result.exit_code == 1 and f"give --shards {kept}" in result.stderr


def test_shards_that_a_program_loaded_are_kept_too(tmp_path):
    shards = make_shards(tmp_path)
    run_ranks(1, load_for_own_loop, shards)
    make_shards(tmp_path, bits=3)
    assert len(list(shards.glob("replaced-*"))) == 1
