"""MoE models on two GPU ranks, fused and in bf16, beside the stock layer in float32 on the CPU."""

import os
import subprocess
import sys

import pytest

from tests.support import runs
from tests.support.runs import column
from tests.support.shards import make_shards

# Every token goes to both experts, so that no rounding can change the routing.
FAMILIES = {
    "gpt_oss": {"num_local_experts": 2, "head_dim": 64},
    "qwen3_moe": {"num_experts": 2, "head_dim": 64},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_follow_the_stock_layer(tmp_path, family):
    shards = make_shards(tmp_path, family, model_details=FAMILIES[family])
    data = runs.write_pairs(tmp_path / "pairs.jsonl", count=400)

    def start(name, flags, **variables):
        sizes = f"--steps 6 --batch-size 4 --seq-len 256 --lr 3e-3 {flags}".split()
        paths = ["--shards", shards, "--data", data, "--out", tmp_path / name]
        return subprocess.Popen([sys.executable, "-m", "train", *paths, *sizes], env=os.environ | variables)

    processes = (
        start("gpu", "--world-size 2 --recompute 1 --keep-gathered none"),
        start("cpu", "", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu"),
    )
    assert [process.wait() for process in processes] == [0, 0]
    assert '"name": "fused"' in (tmp_path / "gpu" / "settings.json").read_text()
    found, expected = (runs.read_metrics(tmp_path / name) for name in ("gpu", "cpu"))
    assert expected[-1]["loss"] < 0.98 * expected[0]["loss"]
    assert column(found, "loss") == pytest.approx(column(expected, "loss"), rel=2e-3)
    assert column(found, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=0.02)
