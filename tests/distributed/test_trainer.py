"""What the trainer tells a log and records in settings.json, and an objective other than SFT."""

import io
import json
import re
from contextlib import redirect_stderr

import pytest

from loftshard.base import console
from loftshard.objectives.sft import SFT
from tests.support import runs
from tests.support.ranks import run_ranks
from tests.support.shards import make_shards
from train.resolve import resolve_evaluation


class TripledSum(SFT):
    """Three times SFT's loss, summed and not averaged, and weighted token by token."""

    def terms(self, logprobs, batch, reference):
        return {"loss": (logprobs * logprobs.new_full(logprobs.shape, -3.0)).sum()}

    def normalizer(self, step):
        return 1


def train_and_step(world, folder, shards, data):
    common = {"shards": shards, "data": data, "steps": 3, "train_head": True}
    console._LOG_INTERVAL_SECONDS = 0
    with redirect_stderr(io.StringIO()) as log:
        metrics = runs.train(world, out=folder / "run", eval_data=data, **common)
    trainer = runs.trainer(world, out=folder / "unused", **common)
    trainer.batches.objective = TripledSum()
    return log.getvalue(), metrics[0], trainer.step(), trainer.batches.sampler.step(0).label_count


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    shards, data = make_shards(folder, world_size=2), runs.write_pairs(folder / "pairs.jsonl", seed=7)
    return folder, run_ranks(2, train_and_step, folder, shards, data)


def test_a_log_gets_the_rate_and_the_time_left(job):
    main, other = (log for log, *_ in job[1])
    rate_and_time = r" .*(s/\w+|\w+s/s), \d\d:\d\d elapsed, \d\d:\d\d left"
    assert re.search(rf"^Training: 2/3{rate_and_time}, loss [\d.]+, [\d,]+ tokens/s$", main, re.M)
    assert re.search(rf"^Evaluating:{rate_and_time}$", main, re.M)
    assert re.search(rf"^Tokenizing:{rate_and_time}$", main + other, re.M)  # by whichever rank came first
    assert "Training" not in other and "Evaluating" not in other and "\r" not in main


def test_eval_finds_the_records_that_were_taken_out_of_the_data(job):
    folder, results = job
    (held_out,) = resolve_evaluation({"shards": folder / "shards", "run": folder / "run"}).tokenize()
    assert held_out.counts.supervised_tokens == runs.read_metrics(folder / "run", "eval.jsonl")[0]["tokens"]
    assert "so 1 of them are held out" in results[0][0]


def test_the_slow_path_and_its_reason_are_printed_and_recorded(job):
    folder, results = job
    record = json.loads((folder / "run" / "settings.json").read_text())
    gemm = record["paths"]["gemm"]
    assert gemm["name"] == "PyTorch" and gemm["reason"]  # These ranks are on the CPU.
    assert f"PyTorch ({gemm['reason']})" in results[0][0]
    assert record.keys() >= {
        *("loftshard_run_version", "model_id", "data_fingerprint", "world_size", "total_steps"),
        *("warmup_steps", "micro_batch_size", "packing", "dtype", "recomputed_layers"),
        *("gathered_bytes_per_step", "directory", "settings"),
    }


def test_the_objective_decides_the_loss_and_its_gradient(job):
    folder, results = job
    for _, sft, tripled, labels in results:
        assert tripled.loss == pytest.approx(3 * labels * sft["loss"], rel=1e-5)
        assert tripled.grad_norm == pytest.approx(3 * labels * sft["grad_norm"], rel=1e-4)
    assert not (folder / "unused").exists()
