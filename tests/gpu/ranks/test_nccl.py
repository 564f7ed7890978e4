"""Training on 2 and 4 real NCCL ranks, against one rank. One GPU is enough.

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
from contextlib import ExitStack, redirect_stderr, suppress
from unittest.mock import patch

import pytest
import torch

from tests.support import rewards, runs, trl_reference
from tests.support.commands import free_port
from tests.support.ranks import run_ranks
from tests.support.runs import column, read_metrics
from tests.support.shards import make_shards, reshard
from train.zero.link import Link

pytestmark = pytest.mark.xdist_group("nccl")  # so that one worker runs `trained`

JOINED = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 64}
DENSE = JOINED | {"num_hidden_layers": 3}  # The third layer takes the first one's buffer.
STEPS = {"steps": 4, "batch_size": 6, "seq_len": 512, "lr": 3e-3, "recompute": "none"}
BADAM = {"optimizer": "badam", "switch_every": 2, "block_order": "ascending"}
OFFLOAD = {"offload": True, "recompute": "all", "micro_batch_size": 1, "keep_gathered": "1"}
LONG_CONTEXT = {"recompute": "all", "tiling": "on", "offload_activations": "all", "keep_gathered": "none"}
# Each run on several ranks, and the run on one rank that it must match.
REFERENCES = {"adamw": "adamw", "offload": "adamw", "badam": "badam", "long-context": "adamw"}
GRPO = {"objective": "grpo", "reward": rewards.named("digits"), "max_new_tokens": 12, "temperature": 0.3}
GRPO |= {"steps": 12, "batch_size": 4, "lr": 5e-3, "schedule": "constant"}
SECONDS = 400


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
    from loftshard.model.fused.layer import FusedLayer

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
    train("dpo", **preferences)
    if size == 1:
        train("second-stage", init_from=folder / "adamw-1", lora_dropout=0.1, **preferences)
    if size == 4:
        train("moe", "moe/three", keep_gathered="none")
        train("groups", shard_size=2, keep_gathered="none")
        train("groups-offloaded", shard_size=2, offload=True)
    else:
        streamed = {"offload": size == 1, "keep_gathered": "none"}
        with held_up(Link, "_run"):
            train("slow-link", **streamed)
        with held_up(FusedLayer, "forward"), held_up(FusedLayer, "backward"):
            train("slow-gpu", **streamed)
    if size > 1:
        with patch("loftshard.model.causal_lm.TILE_TOKENS", 384):
            train("long-context", **LONG_CONTEXT)
    if size < 4:  # On two ranks, the weights are gathered anew for each step's samples.
        with (folder / f"grpo-{size}-{world.process_rank}.log").open("w") as log, redirect_stderr(log):
            train("grpo", **GRPO, keep_gathered="none", eval_split=0.02)
    if size == 2:
        with patch("train.rollouts.policy.fits_whole", lambda _: False):
            train("grpo-streamed", **GRPO | {"steps": 2, "max_new_tokens": 3}, keep_gathered="none")
    return world.backend


def held_up(owner, name):
    """Each call first stalls its stream for about 10 ms, so that a stream that fails to wait gets ahead."""
    stock = getattr(owner, name)
    return patch.object(owner, name, lambda *a, **k: torch.cuda._sleep(2 * 10**7) or stock(*a, **k))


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
    with ExitStack() as stack, ThreadPoolExecutor(3) as threads:
        make_shards(folder / "dense", model_details=DENSE)
        moe = make_shards(folder / "moe", "qwen3_moe", model_details={**JOINED, "moe_intermediate_size": 128})
        reshard(moe, 3, folder / "moe" / "three")
        jobs = {size: threads.submit(run_ranks, size, train_each, folder, **details) for size in (1, 2, 4)}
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


@pytest.mark.parametrize("size", [2, 4])
def test_the_ranks_choose_nccl(trained, size):
    assert trained[1][size].result() == ["nccl"] * size


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", REFERENCES)
def test_several_ranks_train_as_one_does(trained, name, size):
    assert_same(trained, name, size, REFERENCES[name])


@pytest.mark.parametrize("size", [2, 4])
def test_they_evaluate_as_one_does_across_a_stop_and_keep_layers_gathered_after_it(trained, size):
    assert_same(trained, "adamw", size, "adamw", "eval.jsonl")
    run = trained[0] / f"adamw-{size}"
    before, after = column(read_metrics(run, "eval.jsonl"), "loss")
    assert after < 0.99 * before  # far more than the tolerance
    gathered = column(read_metrics(run), "gathered_bytes")
    assert 0 < gathered[3] < gathered[1] / 2, gathered  # It resumed with --keep-gathered auto.


def test_dpo_starts_at_ln_2_and_trains_as_on_one_rank(trained):
    for size in (2, 4):
        assert_same(trained, "dpo", size, "dpo")
    for run in ("dpo-1", "dpo-2", "dpo-4", "second-stage-1"):
        first, *_, last = column(read_metrics(trained[0] / run), "loss")
        assert first == pytest.approx(math.log(2), abs=1e-5) and last != first, run


@pytest.mark.parametrize("name", ["grpo-1", "grpo-2", "grpo-streamed-2"])
def test_grpo_samples_from_the_weights_that_it_trains_and_learns(trained, name):
    """A CUDA graph that read old weights would widen the gap."""
    run, job = trained[0] / name, trained[1][int(name[-1])]
    assert (run / "adapter.safetensors").exists(), job.exception()
    gaps = column(read_metrics(run), "logprob_gap")
    print(name, "gaps", gaps, "rewards", column(read_metrics(run), "reward"))
    assert 0 < max(gaps) < 0.1
    if "streamed" not in name:
        assert "Decoding: CUDA graphs." in (said := (trained[0] / f"{name}-0.log").read_text()), said
        before, after = column(read_metrics(run, "eval.jsonl"), "reward")
        assert before < 0.3 and after > 0.7


def test_moe_trains_as_a_command_on_two_machines_and_on_four_ranks(trained):
    said = "\n".join(
        f"{log.name}, status {process.returncode}:\n{log.read_text()}" for process, log in trained[2]
    )
    assert not any(process.returncode for process, _ in trained[2]) and "ranks share" not in said, said
    for size in (2, 4):
        assert_same(trained, "moe", size, "moe")


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", ["slow-link", "slow-gpu"])
def test_neither_the_gathers_nor_compute_overtake_the_other(trained, name, size):
    assert_same(trained, name, size, "adamw")


def test_four_ranks_keep_their_frozen_weights_in_two_groups(trained):
    for name in ("groups", "groups-offloaded"):
        assert_same(trained, name, 4, "adamw")
