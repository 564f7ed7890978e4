"""Trained token rows, weight decay and `--base original` on a GPU, against the same job on the CPU."""

import pytest

from tests.support import runs
from tests.support.ranks import run_ranks
from tests.support.shards import make_shards


def train_and_score(world, shards, data, out):
    metrics = runs.train(world, shards=shards, data=data, out=out, steps=4, weight_decay=10.0)
    scores = (
        runs.evaluate(world, shards=shards, data=data, run=out, base=base)
        for base in ("quantized", "original")
    )
    return [*runs.column(metrics, "loss"), *(each.loss for each in scores)]


def test_a_gpu_follows_the_cpu(tmp_path):
    shards = make_shards(
        tmp_path, model_details={"hidden_size": 64, "intermediate_size": 128}, add_tokens=("<|new|>",)
    )
    data = tmp_path / "data.jsonl"
    data.write_text("".join(f'{{"prompt": "{n}<|new|>", "completion": "<|new|>{n}"}}\n' for n in range(40)))
    (expected,), (found,) = (
        run_ranks(1, train_and_score, shards, data, tmp_path / f"{on_gpu}", on_gpu=on_gpu)
        for on_gpu in (False, True)
    )
    assert expected[0] - expected[3] > 0.02 * expected[0]  # far more than the tolerance
    assert found == pytest.approx(expected, rel=3e-3)
