"""The `train` command with its own ranks and under other launchers: signals, deaths and damaged files.

Ranks start from a new interpreter only under torchrun here, and under our own launcher in test_faults.py.
"""

import base64
import ipaddress
import json
import os
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from loftshard.base.distributed import World, world_from_environment
from loftshard.base.errors import UserError
from loftshard.format.layout import rank_file_name
from tests.support import runs
from tests.support.commands import SCRIPTS, free_port, started, wait_for_steps
from tests.support.damage import DAMAGE, RANK_FILE
from tests.support.forked import forked
from tests.support.ranks import run_ranks
from tests.support.runs import column, read_metrics
from tests.support.shards import make_shards

STEPS = 16  # long enough to look at the sockets of a run
ENDLESS = ("--steps", 100000, "--schedule", "constant", "--warmup-steps", 0)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launch")
    flags = ("--data", runs.write_pairs(folder / "pairs.jsonl"), "--seq-len", 64, "--batch-size", 3)
    return make_shards(folder, world_size=2), flags


def assert_gone(processes):
    _, alive = psutil.wait_procs(processes, timeout=10)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def assert_on_loopback(launcher):
    family = (launcher, *launcher.children(recursive=True))
    addresses = {
        c.laddr.ip.removeprefix("::ffff:") for process in family for c in process.net_connections("inet")
    }
    assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses


def test_a_run_outlives_ctrl_c_a_dead_rank_and_a_dead_launcher(job, tmp_path):
    shards, flags = job
    out = tmp_path / "runs" / "run-001"
    with forked("train", "--shards", shards, *flags, *ENDLESS, cwd=tmp_path) as launcher:
        wait_for_steps(launcher, out, 3)
        ranks = launcher.children()
        assert len(ranks) == 2
        assert_on_loopback(launcher)
        os.killpg(launcher.pid, signal.SIGINT)  # as a terminal does
        output, errors = launcher.communicate(timeout=60)
        assert_gone(ranks)
    assert (launcher.returncode, output) == (130, ""), errors
    assert "Traceback" not in errors and "deepspeed" not in errors.lower()
    saved = len(read_metrics(out))
    assert (out / "checkpoints" / f"step-{saved:08d}.safetensors").exists() and (
        out / "adapter.safetensors"
    ).exists()

    (out / "checkpoints" / f"step-{saved + 1:08d}.safetensors").write_bytes(b"cut")
    with forked("train", "--resume", cwd=tmp_path) as launcher:
        wait_for_steps(launcher, out, saved + 3)
        ranks = launcher.children()
        (second,) = (
            p
            for p in ranks
            if any(file.path.endswith("log-1.txt") and file.fd == 1 for file in p.open_files())
        )
        second.kill()
        _, errors = launcher.communicate(timeout=60)
        assert_gone(ranks)
    assert launcher.returncode == 1
    assert "Falling back" in errors
    assert errors.count("Error") == errors.count("Rank 1 was killed") == 1 and "Traceback" not in errors

    logged = len(read_metrics(out))
    with forked("train", "--resume", cwd=tmp_path) as launcher:
        wait_for_steps(launcher, out, logged + 1)
        ranks = launcher.children()
        launcher.kill()
        assert_gone(ranks)
    steps = column(read_metrics(out), "step")
    assert steps == list(range(1, len(steps) + 1))


def test_damage_that_only_one_rank_can_see_stops_all_with_one_message(job, tmp_path):
    shards = shutil.copytree(job[0], tmp_path / "shards")
    DAMAGE["flip_a_bit"](shards / RANK_FILE, None)
    with forked("train", "--shards", shards, *job[1], cwd=tmp_path) as launcher:
        _, errors = launcher.communicate(timeout=300)
    assert launcher.returncode == 1
    assert errors.count(f"{RANK_FILE} is damaged") == 1 and "Traceback" not in errors
    assert not (tmp_path / "runs").exists()


def test_a_world_size_that_is_not_the_launchers_is_refused(job, tmp_path):
    variables = {"RANK": "0", "WORLD_SIZE": "1"}
    with forked("train", "--shards", job[0], "--world-size", 2, cwd=tmp_path, variables=variables) as process:
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 1 and "Leave --world-size out" in errors


def machine_folder(tmp_path, shards, node):
    """A folder that holds only this machine's rank file, as `out`."""
    out = shutil.copytree(shards, tmp_path / f"node-{node}" / "out", ignore=shutil.ignore_patterns("rank-*"))
    shutil.copy(shards / rank_file_name(node, 2), out)
    return out.parent


def torchrun(node, port):
    return "python", Path(runs.__file__).with_name("loopback_torchrun.py"), node, port, SCRIPTS / "train"


def deepspeed_launcher(node, port):
    """What `deepspeed --hostfile ...` runs on each machine."""
    machines = base64.urlsafe_b64encode(json.dumps({"first": [0], "second": [0]}).encode()).decode()
    flags = f"--world_info={machines} --node_rank={node} --master_addr=127.0.0.1 --master_port={port}"
    return "python", "-m", "deepspeed.launcher.launch", *flags.split(), SCRIPTS / "train"


def train_here(world, settings):
    return runs.train(world, **settings)


@pytest.fixture(scope="module")
def own_adapter(job, tmp_path_factory):
    """The bytes that the same run gives on one machine."""
    (shards, flags), out = job, tmp_path_factory.mktemp("own") / "run"
    run_ranks(
        2, train_here, {"shards": shards, "data": flags[1], "batch_size": 3, "steps": STEPS, "out": out}
    )
    return (out / "adapter.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("launcher_of", "start"),
    [(torchrun, started), (deepspeed_launcher, forked)],
    ids=["torchrun", "deepspeed"],
)
def test_two_launchers_with_separate_folders_train_one_run(job, own_adapter, tmp_path, launcher_of, start):
    shards, flags = job
    port = free_port()
    folders = [machine_folder(tmp_path, shards, node) for node in range(2)]
    out = folders[0] / "runs" / "run-001"
    with ExitStack() as stack:
        launchers = [
            stack.enter_context(
                start(*launcher_of(node, port), *flags, "--steps", STEPS, "--lr", 3e-3, cwd=folder)
            )
            for node, folder in enumerate(folders)
        ]
        wait_for_steps(launchers[0], out, 1)
        assert_on_loopback(launchers[0])
        for launcher in launchers:
            _, errors = launcher.communicate(timeout=300)
            assert launcher.returncode == 0, errors
    assert not (folders[1] / "runs").exists()
    assert (out / "adapter.safetensors").read_bytes() == own_adapter


def open_mpi_task(number):
    """It sees only its own GPU, so that its device's index is not its local rank."""
    sizes = {"RANK": number, "SIZE": 2, "LOCAL_RANK": number, "LOCAL_SIZE": 2}
    variables = {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in sizes.items()}
    return variables | {"PMIX_NAMESPACE": str(os.getpid()), "LOCAL_RANK": "0"}


def test_tasks_of_mpirun_train_one_run(job, own_adapter, tmp_path):
    flags = ("--shards", job[0], *job[1], "--steps", STEPS, "--lr", 3e-3)
    with ExitStack() as stack:
        tasks = [
            stack.enter_context(forked("train", *flags, cwd=tmp_path, variables=open_mpi_task(n)))
            for n in (0, 1)
        ]
        for task in tasks:
            _, errors = task.communicate(timeout=300)
            assert task.returncode == 0, errors
    assert [path.read_bytes() for path in tmp_path.glob("runs/*/adapter.safetensors")] == [own_adapter]


def test_only_the_tasks_of_an_srun_step_are_ranks(monkeypatch):
    def world(**variables):
        monkeypatch.setattr(
            os, "environ", {"SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NTASKS": "8"} | variables
        )
        return world_from_environment()

    step = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2"}
    assert world() is None and world(**step, SLURM_PTY_PORT="1") is None  # a batch script, and a shell
    assert world(**step, MASTER_ADDR="127.0.0.1") == World(5, 8, 1)
    assert world(**step, RANK="0", WORLD_SIZE="1").world_size == 1
    with pytest.raises(UserError, match="Set MASTER_ADDR"):
        world(**step)


def test_a_machine_with_a_missing_file_stops_the_other(job, tmp_path):
    folders = [machine_folder(tmp_path, job[0], node) for node in range(2)]
    (folders[1] / "out" / RANK_FILE).unlink()
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                forked("train", *job[1], cwd=folder, variables={**variables, "RANK": str(node)})
            )
            for node, folder in enumerate(folders)
        ]
        for process in ranks:
            _, errors = process.communicate(timeout=300)
            assert process.returncode == 1 and errors.count(f"{RANK_FILE} is missing") == 1, errors
