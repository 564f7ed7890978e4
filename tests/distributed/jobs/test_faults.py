"""What `train` does when it is hung up on, when a rank stops answering, and when the last step diverges."""

import itertools
import json
import os
import signal
import threading
from contextlib import ExitStack, suppress
from datetime import timedelta

import pytest

from loftshard.base.errors import UserError
from tests.support import runs
from tests.support.commands import free_port, started, wait_for_steps
from tests.support.forked import forked
from tests.support.ranks import run_ranks
from tests.support.shards import make_shards
from train.launcher.watchdog import Watchdog
from train.run.checkpoint import save_adapter

ENDLESS = ("--steps", 100000, "--schedule", "constant", "--warmup-steps", 0)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    shards, data = make_shards(folder), runs.write_pairs(folder / "pairs.jsonl")
    return "--shards", shards, "--data", data, "--seq-len", 64, "--batch-size", 2


def assert_saved(run):
    step = len(runs.read_metrics(run))
    assert (run / "checkpoints" / f"step-{step:08d}.safetensors").exists()
    assert (run / "adapter.safetensors").exists()


def test_two_runs_at_once_get_a_folder_each_and_save_on_sighup_and_sigusr1(job, tmp_path):
    folders = [tmp_path / "runs" / name for name in ("run-001", "run-002")]
    with ExitStack() as stack:
        first, second = (stack.enter_context(forked("train", *job, *ENDLESS, cwd=tmp_path)) for _ in folders)
        for process, folder in zip((first, second), folders, strict=True):
            wait_for_steps(process, folder, 2)
        os.killpg(first.pid, signal.SIGHUP)  # as a terminal that closes does
        second.send_signal(signal.SIGUSR1)
        errors = [process.communicate(timeout=60)[1] for process in (first, second)]
    assert [first.returncode, second.returncode] == [128 + signal.SIGHUP, 128 + signal.SIGUSR1], errors
    for folder in folders:
        assert_saved(folder)


def test_new_interpreters_load_weights_before_the_slow_imports_and_save_when_their_pipe_closes(job, tmp_path):
    """Python reports each import, of the launcher and then of its rank, as it ends."""
    reporting = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    with started("train", *job, *ENDLESS, "--out", tmp_path / "run", env=reporting) as process:
        lines = itertools.takewhile(lambda line: not line.startswith("Training:"), process.stderr)
        imported = [line.rpartition("|")[2].strip() for line in lines]
        process.stdout.close()
        process.stderr.close()
        process.stdout = process.stderr = None
        assert process.wait(timeout=60) == 143
    assert_saved(tmp_path / "run")
    packages = [name.partition(".")[0] for name in imported]
    assert imported.index("train.zero.loading") < min(map(packages.index, ("transformers", "deepspeed")))


def with_the_shortest_timeout(scenario, tmp_path):
    """On a busy machine, a short --timeout may end a job before the test has suspended anything."""
    for timeout in (4, 16):
        with suppress(EndedEarly):
            return scenario(timeout, tmp_path / f"run-{timeout}")
    return scenario(64, tmp_path / "run")


class EndedEarly(Exception):
    pass


def wait_until_training(process, run):
    try:
        wait_for_steps(process, run, 2)
    except AssertionError as failure:
        raise EndedEarly from failure


def test_a_suspended_rank_is_named(job, tmp_path):
    def scenario(timeout, run):
        flags = (*job, *ENDLESS, "--world-size", 2, "--timeout", timeout, "--out", run)
        with forked("train", *flags, cwd=tmp_path) as launcher:
            wait_until_training(launcher, run)
            ranks = launcher.children()
            next(
                p for p in ranks if any(f.path.endswith("log-1.txt") and f.fd == 1 for f in p.open_files())
            ).suspend()
            _, errors = launcher.communicate(timeout=60 + timeout)
            assert not any(rank.is_running() for rank in ranks)
        return launcher.returncode, errors

    status, errors = with_the_shortest_timeout(scenario, tmp_path)
    assert status == 1 and "Error: Rank 1 has " in errors and "Traceback" not in errors


def test_a_suspended_rank_that_hosts_the_rendezvous_is_named(job, tmp_path):
    def scenario(timeout, run):
        variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        flags = (*job, *ENDLESS, "--timeout", timeout, "--out", run)
        with ExitStack() as stack:
            first, second = (
                stack.enter_context(
                    forked("train", *flags, cwd=tmp_path, variables={**variables, "RANK": rank})
                )
                for rank in "01"
            )
            wait_until_training(first, run)
            first.suspend()
            _, errors = second.communicate(timeout=60 + timeout)
        return second.returncode, errors

    status, errors = with_the_shortest_timeout(scenario, tmp_path)
    assert status == 1 and "Error: Rank 0" in errors and "--timeout" in errors


def stall_one_rank(world):
    verdicts, judged = [], threading.Event()
    store = world.open_store(timedelta(minutes=1))
    watchdog = Watchdog(world, store, 1.5, lambda message: (verdicts.append(message), judged.set()))
    world.barrier()
    if world.process_rank == 2:
        judged.wait(60)
    world.barrier()
    judged.wait(60)
    watchdog.close()
    return verdicts[0]


def test_every_rank_names_one_that_is_alive_but_stuck():
    assert all(verdict.startswith("Rank 2 has kept") for verdict in run_ranks(3, stall_one_rank))


def diverge(world, shards, data, folder):
    messages = []
    for name, more in (("plain", {}), ("evaluated", {"eval_split": 0.2})):
        settings = {"shards": shards, "data": data, "out": folder / name, "keep_checkpoints": 1, **more}
        runs.train(world, steps=1, **settings)
        with pytest.raises(UserError) as caught:
            runs.train(world, steps=2, lr=1e30, schedule="constant", resume=True, **settings)
        messages.append(str(caught.value))
    trainer = runs.trainer(world, shards=shards, data=data, steps=1, lr=1e30)
    trainer.step()
    save_adapter(trainer.partitions, folder, 1)
    with pytest.raises(UserError, match="not finite"):
        runs.evaluate(world, shards=shards, data=data, run=folder)
    return messages


def test_diverging_on_the_last_step_fails_and_keeps_the_last_good_checkpoint(job, tmp_path):
    (messages,) = run_ranks(1, diverge, job[1], job[3], tmp_path)
    assert all("not finite after step 2" in message for message in messages)
    for run in (tmp_path / "plain", tmp_path / "evaluated"):
        assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-00000001.safetensors"]
        assert b'"step":"1"' in (run / "adapter.safetensors").read_bytes()
    lines = (tmp_path / "evaluated" / "eval.jsonl").read_text().splitlines()
    assert [json.loads(line, parse_constant=pytest.fail)["step"] for line in lines] == [0, 1]
