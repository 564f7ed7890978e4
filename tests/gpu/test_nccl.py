"""Training on 2 and 3 real NCCL ranks, against one rank. One GPU is enough.

NCCL refuses two ranks on one GPU only if it takes them for one machine. With an NCCL_HOSTID each, they join by
sockets on loopback: the real asynchronous collectives, on a slow link.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch

from tests.support import runs
from tests.support.commands import free_port
from tests.support.ranks import run_ranks
from tests.support.runs import column, read_metrics
from tests.support.shards import make_shards, reshard

JOINED = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 64}
STEPS = {"steps": 4, "batch_size": 6, "seq_len": 512, "lr": 3e-3, "recompute": "none"}
BADAM = {"optimizer": "badam", "switch_every": 2, "block_order": "ascending"}
DEEP = 12
SECONDS = 300


def as_a_machine(process_rank):
    return {"NCCL_HOSTID": f"machine-{process_rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def train(world, folder, name, shards="dense", **values):
    paths = {"shards": folder / shards / "shards", "data": folder / "pairs.jsonl"}
    runs.train(world, out=folder / f"{name}-{world.world_size}", **paths, **STEPS | values)


def evaluated(folder):
    return {"eval_data": folder / "pairs.jsonl", "eval_sequences": 6}


def on_one_rank(world, folder):
    train(world, folder, "adamw", **evaluated(folder))
    train(world, folder, "badam", **BADAM)
    return released_layers(world, folder)


def on_two_ranks(world, folder):
    train(world, folder, "offload", offload=True, recompute="all", micro_batch_size=2, keep_gathered="1")
    train(world, folder, "badam", keep_gathered="none", **BADAM)
    return world.backend


def on_three_ranks(world, folder):
    train(world, folder, "adamw", stop_after=2, keep_gathered="none", **evaluated(folder))
    train(world, folder, "adamw", resume=True, keep_gathered="auto", **evaluated(folder))
    return world.backend


def released_layers(world, folder):
    """The most memory, in layers, that was freed and not yet reusable during a forward pass on a slow GPU.

    An offloaded layer arrives as an all-gathered one does: in new memory, on a stream that is not kept waiting.
    """
    paths = {"shards": folder / "deep" / "shards", "data": folder / "pairs.jsonl"}
    pending = []

    def slow_down(*_):
        stats = torch.cuda.memory_stats()
        pending.append(stats["active_bytes.all.current"] - stats["allocated_bytes.all.current"])
        torch.cuda._sleep(10**8)

    with patch("train.zero.engine.RELEASED_LIMIT_BYTES", 0):  # A real layer is about as large as the limit.
        trainer = runs.trainer(world, offload=True, **paths, **STEPS)
        for _ in range(3):  # ZeRO-3 prefetches from the third pass on
            trainer.step()
    torch.cuda.synchronize()
    for layer in trainer.model.layers:
        layer.module.register_forward_pre_hook(slow_down)
    trainer.step()
    assert len(pending) == DEEP
    return max(pending[2:]) / trainer.model.layers[0].spec.packed_bytes


def moe_command(folder, world_size, stack):
    """The `train` command, as each of several machines would run it."""
    command = [sys.executable, "-m", "train", "--shards", folder / "moe" / "three", "--timeout", 120]
    command += ["--data", folder / "pairs.jsonl", "--out", folder / f"moe-{world_size}"]
    command += [word for name, value in STEPS.items() for word in (f"--{name.replace('_', '-')}", value)]
    meeting = {"WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    for process_rank in range(world_size):
        variables = {**os.environ, **meeting, **as_a_machine(process_rank), "RANK": str(process_rank)}
        variables["OMP_NUM_THREADS"] = "1"
        with (folder / f"moe-{world_size}-{process_rank}.log").open("w") as log:
            process = subprocess.Popen(list(map(str, command)), env=variables, stdout=log, stderr=log)
        stack.callback(process.wait)
        stack.callback(process.kill)
        yield process, log.name


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """All the jobs run at once. A test asks for the results of those that it needs, so only they can fail it."""
    folder = tmp_path_factory.mktemp("nccl")
    runs.write_pairs(folder / "pairs.jsonl", count=600)
    make_shards(folder / "dense", model_details=JOINED)
    make_shards(folder / "deep", model_details={**JOINED, "num_hidden_layers": DEEP}, iters=1)
    experts = {**JOINED, "moe_intermediate_size": 128}
    reshard(make_shards(folder / "moe", "qwen3_moe", model_details=experts), 3, folder / "moe" / "three")
    details = {"on_gpu": True, "variables_of": as_a_machine, "timeout": SECONDS}
    with ThreadPoolExecutor(3) as threads, ExitStack() as stack:
        jobs = {
            size: threads.submit(run_ranks, size, function, folder, **details)
            for size, function in enumerate((on_one_rank, on_two_ranks, on_three_ranks), 1)
        }
        yield folder, jobs, [started for size in (1, 2) for started in moe_command(folder, size, stack)]


def assert_same(run, alone, name="metrics.jsonl"):
    found, expected = read_metrics(run, name), read_metrics(alone, name)
    assert column(found, "loss") == pytest.approx(column(expected, "loss"), rel=1e-3)
    if name == "metrics.jsonl":
        assert column(found, "step") == [1, 2, 3, 4]
        assert column(found, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=0.02)


def test_three_ranks_evaluate_stop_and_resume_as_one_trains(trained):
    folder, jobs, _ = trained
    assert jobs[3].result() == ["nccl"] * 3
    wait([jobs[1]])
    assert_same(folder / "adamw-3", folder / "adamw-1")
    assert_same(folder / "adamw-3", folder / "adamw-1", "eval.jsonl")
    before, after = column(read_metrics(folder / "adamw-1", "eval.jsonl"), "loss")
    assert after < 0.99 * before  # far more than the tolerance
    gathered = column(read_metrics(folder / "adamw-3"), "gathered_bytes")
    assert 0 < gathered[3] < gathered[1] / 2  # It resumed with --keep-gathered auto.


def test_two_ranks_offload_and_run_badam_as_one_does(trained):
    folder, jobs, _ = trained
    assert jobs[2].result() == ["nccl"] * 2
    wait([jobs[1]])
    assert_same(folder / "offload-2", folder / "adamw-1")
    assert_same(folder / "badam-2", folder / "badam-1")


def test_the_command_trains_moe_on_two_machines_from_shards_for_three(trained):
    folder, _, processes = trained
    for process, log in processes:
        code = process.wait(SECONDS)
        with open(log) as file:
            said = file.read()
        assert code == 0 and "ranks share" not in said, said
    assert_same(folder / "moe-2", folder / "moe-1")


def test_released_layers_do_not_pile_up_when_the_gpu_is_slower_than_the_link(trained):
    (layers,) = trained[1][1].result()
    assert layers < 4  # With no limit, nearly all `DEEP` of them would.
