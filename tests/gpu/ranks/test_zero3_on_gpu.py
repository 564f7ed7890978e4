"""`train` on a GPU, alone and with two ranks sharing it, against stock PEFT in float32 on the CPU."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support import reference, runs
from tests.support.runs import column
from tests.support.shards import make_shards, reshard

STEPS, BATCH, LENGTH = 4, 4, 512
JOINED = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 64}
# World size, flags, and the relative tolerances of the loss and of the gradients' norm.
VARIANTS = {
    "one rank": (1, "--recompute none", 1e-3, 0.01),
    "one rank, fp8": (1, "--recompute 1 --compute fp8", 0.01, 0.05),
    "one rank, slow streams": (1, "--recompute none", 1e-3, 0.01),
    "one rank, offloaded": (1, "--recompute all --offload", 1e-3, 0.01),
    "one rank, dropout": (1, "--recompute 1 --lora-dropout 0.1", 0.003, 0.05),
    "one rank, heavy dropout": (1, "--recompute 1 --lora-dropout 0.6", 0.01, 0.1),
    "two ranks": (2, "--recompute none", 1e-3, 0.01),
    "two ranks, int8": (2, "--recompute 1 --compute int8", 0.003, 0.02),
    "two ranks, slow streams": (2, "--recompute none", 1e-3, 0.01),
    "two ranks, recomputed and accumulated": (2, "--recompute all --micro-batch-size 1", 1e-3, 0.01),
}
# Holds the reductions and Adam up for a second each, so that a stream that does not wait gets stale values.
SLOW_STREAMS = """
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from train.zero.init import import_deepspeed

import_deepspeed()
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Zero

def hold_up(*_):
    torch.cuda._sleep(2 * 10**9)

Zero.partition_grads = lambda *args, stock=Zero.partition_grads: hold_up() or stock(*args)
register_optimizer_step_pre_hook(hold_up)
"""


def follow_stock_peft(tmp_path, model_details, variants):
    """Returns each variant's metrics, and PEFT's losses."""
    shards = {1: make_shards(tmp_path, model_details=model_details)}
    shards[2] = reshard(shards[1], 2, tmp_path / "two")
    data = runs.write_pairs(tmp_path / "pairs.jsonl", count=400)
    held_out = runs.write_pairs(tmp_path / "held-out.jsonl", count=40, seed=1)
    has_fp8 = torch.cuda.get_device_capability() >= (8, 9)
    (tmp_path / "sitecustomize.py").write_text(SLOW_STREAMS)
    slowed = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    processes = {}
    for name in variants:
        world_size, flags, *_ = VARIANTS[name]
        if has_fp8 or "fp8" not in flags:
            paths = ["--shards", shards[world_size], "--data", data, "--out", tmp_path / name]
            paths += ["--eval-data", held_out] if name in ("one rank", "one rank, fp8") else []
            sizes = f"--steps {STEPS} --batch-size {BATCH} --seq-len {LENGTH} --lr 3e-3 {flags}".split()
            command = [sys.executable, "-m", "train", *paths, *sizes]
            processes[name] = subprocess.Popen(command, env=slowed if "slow" in name else None)
    assert {name: process.wait() for name, process in processes.items()} == dict.fromkeys(processes, 0)

    metrics = {name: runs.read_metrics(tmp_path / name) for name in processes}
    steps = reference.examples_by_step(shards[1], data, STEPS, LENGTH, BATCH)
    losses, norms = reference.train_plainly(
        reference.peft_model(shards[1]), steps, column(metrics["one rank"], "lr")
    )
    assert losses[0] - losses[-1] > 0.02 * losses[0]  # far more than any tolerance
    for name, found in metrics.items():
        loss_tolerance, norm_tolerance = VARIANTS[name][2:]
        assert column(found, "loss") == pytest.approx(losses, rel=loss_tolerance), name
        assert column(found, "grad_norm") == pytest.approx(norms, rel=norm_tolerance), name
    return metrics, losses


def test_every_variant_follows_stock_peft(tmp_path):
    metrics, losses = follow_stock_peft(tmp_path, JOINED, VARIANTS)
    assert metrics["one rank, dropout"][-1]["loss"] != metrics["one rank"][-1]["loss"]
    assert metrics["one rank, heavy dropout"][-1]["loss"] != pytest.approx(losses[-1], rel=1e-3)
    if "one rank, fp8" in metrics:  # It scores its held-out data without FP8, as its export computes.
        names = ("one rank", "one rank, fp8")
        plain, fp8 = (runs.read_metrics(tmp_path / name, "eval.jsonl") for name in names)
        assert plain[0] == fp8[0] and metrics[names[0]][0]["loss"] != metrics[names[1]][0]["loss"]
