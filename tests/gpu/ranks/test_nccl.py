"""Training on 2 and 3 real NCCL ranks, against one rank. One GPU is enough.

NCCL refuses two ranks on one GPU only if it takes them for one machine. With an NCCL_HOSTID each, they join by
sockets on loopback: the real asynchronous collectives, on a slow link.
"""

import faulthandler
import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from tests.support import runs, trl_reference
from tests.support.commands import free_port
from tests.support.random_shards import SHAPES, DrawnShard
from tests.support.ranks import run_ranks
from tests.support.runs import column, read_metrics
from tests.support.shards import make_shards, reshard
from train.resolve import resolve_training
from train.trainer import Trainer

pytestmark = pytest.mark.xdist_group("nccl")  # so that one worker runs `trained`

JOINED = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 64}
STEPS = {"steps": 4, "batch_size": 6, "seq_len": 512, "lr": 3e-3, "recompute": "none"}
BADAM = {"optimizer": "badam", "switch_every": 2, "block_order": "ascending"}
OFFLOAD = {"offload": True, "recompute": "all", "micro_batch_size": 1, "keep_gathered": "1"}
LONG_CONTEXT = {"recompute": "all", "tiling": "on", "offload_activations": "all", "keep_gathered": "none"}
# Each run on several ranks, and the run on one rank that it must match.
REFERENCES = {"adamw": "adamw", "offload": "adamw", "badam": "badam", "long-context": "adamw"}
SECONDS = 170


def as_a_machine(process_rank):
    return {
        "NCCL_HOSTID": f"machine-{process_rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_DEBUG": "WARN",
        "OMP_NUM_THREADS": "1",
    }


def train_each(world, folder):
    """The shards are packed for one rank, but the MoE's for three."""
    faulthandler.dump_traceback_later(SECONDS - 40)  # where a rank hangs
    began, size = time.monotonic(), world.world_size

    def train(name, shards="dense/shards", **values):
        paths = {
            "shards": folder / shards,
            "data": str(folder / "pairs.jsonl"),
            "out": folder / f"{name}-{size}",
        }
        runs.train(world, **paths | STEPS | values)
        print(
            f"rank {world.process_rank} of {size}: {name} ended after {time.monotonic() - began:.0f} s",
            flush=True,
        )

    evaluated = {
        "eval_data": runs.write_pairs(folder / f"held-out-{size}-{world.process_rank}.jsonl", 400, seed=1),
        "eval_sequences": 6,
    }
    if size == 1:
        train("adamw", **evaluated)
    else:
        train("adamw", stop_after=2, keep_gathered="none", **evaluated)
        train("adamw", resume=True, keep_gathered="auto", **evaluated)
        train("offload", **OFFLOAD)
    train("badam", keep_gathered="none", **BADAM)
    preferences = {"objective": "dpo", "data": str(folder / "preferences.jsonl")}
    if size < 3:
        train("dpo", **preferences)
    if size == 1:
        train("second-stage", init_from=folder / "adamw-1", lora_dropout=0.1, **preferences)
    if size == 3:
        train("moe", "moe/three", keep_gathered="none")
    if size > 1:
        with patch("loftshard.model.causal_lm.TILE_TOKENS", 384):
            train("long-context", **LONG_CONTEXT)
    return world.backend


def released_bytes(world, folder):
    """Peak active less peak allocated memory on a slow GPU: with the limit on released layers, and without.

    An offloaded layer arrives as an all-gathered one does on a fast link: in new memory, on a stream that does not
    wait for compute.
    """
    shape = SHAPES["llama-8b"] | {"num_hidden_layers": 16, "vocab_size": 512}
    shard = DrawnShard(folder / "8b", shape, 4, 16, world.device)
    values = {
        "shards": shard.path,
        "data": str(folder / "pairs.jsonl"),
        "offload": True,
        "seq_len": 512,
        "batch_size": 1,
        "recompute": "all",
    }
    job = replace(resolve_training(values), folder=shard)
    trainer = Trainer(job, world, job.tokenize()[0], loader=shard)

    def measure():
        for _ in range(3):  # ZeRO-3 prefetches from the third pass on
            trainer.step()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        with trainer.model.layers[0].module.register_forward_pre_hook(
            lambda *_: torch.cuda._sleep(2 * 10**9)
        ):
            trainer.step()
        trainer.close()
        stats = torch.cuda.memory_stats()
        return stats["active_bytes.all.peak"] - stats["allocated_bytes.all.peak"]

    limited = measure()
    with patch("train.zero.engine.RELEASED_LIMIT_BYTES", 2**50):
        return limited, measure()


def moe_command(folder, world_size, stack):
    """The `train` command, as each of several machines would run it."""
    command = [sys.executable, "-m", "train", "--shards", folder / "moe" / "three", "--timeout", 120]
    command += ["--data", folder / "pairs.jsonl", "--out", folder / f"moe-{world_size}"]
    command += [word for name, value in STEPS.items() for word in (f"--{name.replace('_', '-')}", value)]
    meeting = {"WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    for process_rank in range(world_size):
        variables = {**os.environ, **meeting, **as_a_machine(process_rank), "RANK": str(process_rank)}
        log = folder / f"moe-{world_size}-{process_rank}.log"
        with log.open("w") as file:
            process = subprocess.Popen(list(map(str, command)), env=variables, stdout=file, stderr=file)
        stack.callback(process.wait)
        stack.callback(process.kill)
        yield process, log


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """All the jobs run at once, to their ends. A test looks only at the runs that it needs."""
    folder = tmp_path_factory.mktemp("nccl")
    runs.write_pairs(folder / "pairs.jsonl", count=600)
    trl_reference.write_preferences(folder / "preferences.jsonl", 600)
    details = {"on_gpu": True, "variables_of": as_a_machine, "timeout": SECONDS}
    with ExitStack() as stack, ThreadPoolExecutor(4) as threads:
        jobs = {"memory": threads.submit(run_ranks, 1, released_bytes, folder, **details)}
        make_shards(folder / "dense", model_details=JOINED)
        moe = make_shards(folder / "moe", "qwen3_moe", model_details={**JOINED, "moe_intermediate_size": 128})
        reshard(moe, 3, folder / "moe" / "three")
        jobs |= {size: threads.submit(run_ranks, size, train_each, folder, **details) for size in (1, 2, 3)}
        commands = [started for size in (1, 2) for started in moe_command(folder, size, stack)]
        deadline = time.monotonic() + SECONDS
        for process, _ in commands:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
    return folder, jobs, commands


def assert_same(trained, name, size, reference, file="metrics.jsonl"):
    folder, jobs, _ = trained
    paths = folder / f"{name}-{size}", folder / f"{reference}-1"
    for path, job in zip(paths, (jobs[size], jobs[1]), strict=True):
        assert (path / "adapter.safetensors").exists(), f"{path.name} did not end: {job.exception()}"
    found, expected = (read_metrics(path, file) for path in paths)
    print(name, size, file, column(found, "loss"), "against", column(expected, "loss"))
    assert column(found, "loss") == pytest.approx(column(expected, "loss"), rel=1e-3), jobs[size].exception()
    if file == "metrics.jsonl":
        assert column(found, "step") == [1, 2, 3, 4]
        assert column(found, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=0.02)


@pytest.mark.parametrize("size", [2, 3])
def test_the_ranks_choose_nccl(trained, size):
    assert trained[1][size].result() == ["nccl"] * size


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("name", REFERENCES)
def test_several_ranks_train_as_one_does(trained, name, size):
    assert_same(trained, name, size, REFERENCES[name])


@pytest.mark.parametrize("size", [2, 3])
def test_they_evaluate_as_one_does_across_a_stop_and_keep_layers_gathered_after_it(trained, size):
    assert_same(trained, "adamw", size, "adamw", "eval.jsonl")
    run = trained[0] / f"adamw-{size}"
    before, after = column(read_metrics(run, "eval.jsonl"), "loss")
    assert after < 0.99 * before  # far more than the tolerance
    gathered = column(read_metrics(run), "gathered_bytes")
    assert 0 < gathered[3] < gathered[1] / 2, gathered  # It resumed with --keep-gathered auto.


def test_dpo_starts_at_ln_2_and_trains_as_on_one_rank(trained):
    assert_same(trained, "dpo", 2, "dpo")
    for run in ("dpo-1", "dpo-2", "second-stage-1"):
        first, *_, last = column(read_metrics(trained[0] / run), "loss")
        assert first == pytest.approx(math.log(2), abs=1e-5) and last != first, run


def test_moe_trains_as_a_command_on_two_machines_and_on_three_ranks(trained):
    said = "\n".join(
        f"{log.name}, status {process.returncode}:\n{log.read_text()}" for process, log in trained[2]
    )
    assert not any(process.returncode for process, _ in trained[2]) and "ranks share" not in said, said
    for size in (2, 3):
        assert_same(trained, "moe", size, "moe")


def test_released_layers_do_not_pile_up_when_the_gpu_is_slower_than_the_link(trained):
    ((limited, unlimited),) = trained[1]["memory"].result()
    print(f"active over allocated: {limited / 2**30:.2f} GiB, and {unlimited / 2**30:.2f} without the limit")
    assert limited < 2**30 < unlimited
