"""BAdam on full weights on a GPU: offloaded, and with two ranks sharing it, against plain PyTorch on the CPU."""

import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import reference, runs
from tests.support.runs import column
from tests.support.shards import make_shards, reshard

STEPS, K, RATE = 6, 2, 1e-3
# Each layer is larger than the usual reduce bucket.
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 64}
FLAGS = (
    f"--optimizer badam --switch-every {K} --block-order ascending --steps {STEPS} --save-every 3 "
    f"--batch-size 5 --seq-len 64 --lr {RATE} --schedule constant --compute bf16"
)


def test_full_weights_follow_plain_pytorch(tmp_path):
    one = make_shards(tmp_path, model_details=WIDE, bits=16, rank=0, alpha=None)
    variants = {"offloaded": [one, "--offload"], "two ranks": [reshard(one, 2, tmp_path / "two")]}
    data = runs.write_pairs(tmp_path / "pairs.jsonl")
    command = [sys.executable, "-m", "train", "--data", data, *FLAGS.split()]
    processes = [
        subprocess.Popen([*command, "--out", tmp_path / name, "--shards", *more])
        for name, more in variants.items()
    ]
    assert [process.wait() for process in processes] == [0, 0]

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "source", dtype=torch.float32)
    blocks = [list(layer.parameters()) for layer in model.model.layers]
    steps = reference.examples_by_step(one, data, STEPS)
    losses, norms = reference.train_plainly(model, steps, [RATE] * STEPS, lambda visit: blocks[visit % 2], K)
    for name in variants:
        metrics = runs.read_metrics(tmp_path / name)
        assert column(metrics, "loss") == pytest.approx(losses, rel=3e-3), name
        assert column(metrics, "grad_norm") == pytest.approx(norms, rel=3e-2), name
