"""Any number of ranks from shards of any world size, in a folder or on the hub."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from loftshard.base.distributed import World
from loftshard.base.errors import FormatError, UserError
from loftshard.format.layout import rank_file_name
from loftshard.format.reader import ModelFolder
from tests.support import runs
from tests.support.commands import started
from tests.support.damage import DAMAGE
from tests.support.forked import forked
from tests.support.hub import serving
from tests.support.ranks import run_ranks
from tests.support.shards import make_shards, reshard
from train.zero import loading
from train.zero.init import agree_on_backend
from train.zero.loading import ShardLoader

SIZES = (1, 2, 3, 4, 7)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sizes")
    first = make_shards(folder)
    return {size: reshard(first, size, folder / f"shards-{size}") for size in SIZES}


def load(path, process_rank, world_size):
    return dict(ShardLoader(ModelFolder(path), World(process_rank, world_size)).partitions())


@pytest.mark.parametrize("stored", SIZES)
def test_a_rank_gets_the_bytes_that_resharding_would_have_given_it(shards, stored, monkeypatch):
    monkeypatch.setattr(loading, "_PIECE_BYTES", 5000)
    for size in SIZES:
        for process_rank in range(size):
            wanted = load_file(shards[size] / rank_file_name(process_rank, size))
            found = load(shards[stored], process_rank, size)
            assert {n: t.dtype for n, t in found.items()} == {n: t.dtype for n, t in wanted.items()}
            assert all(torch.equal(found[n].view(torch.uint8), wanted[n].view(torch.uint8)) for n in wanted)


@pytest.mark.parametrize(
    ("stored", "size", "needed"), [(4, 2, [2, 3]), (2, 4, [0]), (2, 3, [0, 1]), (1, 2, [0])]
)
def test_a_rank_needs_only_the_files_that_overlap_it_and_verifies_each(
    shards, tmp_path, stored, size, needed
):
    own = shutil.copytree(shards[stored], tmp_path / "own", ignore=shutil.ignore_patterns("rank-*"))
    names = [rank_file_name(stored_rank, stored) for stored_rank in needed]
    for name in names:
        shutil.copy(shards[stored] / name, own)
    load(own, 1, size)
    for name in names:
        DAMAGE["flip_a_bit"](own / name, None)
        with pytest.raises(FormatError, match=f"{name} is damaged"):
            load(own, 1, size)
        shutil.copy(shards[stored] / name, own)


def train_and_use(world, shards, data, out):
    import loftshard

    metrics = runs.train(world, shards=shards[2], data=data, steps=2, batch_size=3, out=out)
    loss = runs.evaluate(world, shards=shards[2], data=data, run=out).loss
    loftshard.save_adapter(loftshard.load_model(shards[3], run=out), out.with_name("api"), step=2)
    return metrics, loss


def test_training_evaluating_and_the_api_need_no_resharding(shards, tmp_path):
    data, native, out = runs.write_pairs(tmp_path / "pairs.jsonl"), tmp_path / "native", tmp_path / "run"
    metrics, loss = run_ranks(2, train_and_use, shards, data, native)[0]
    flags = ("--shards", shards[3], "--world-size", 2, "--data", data, "--seq-len", 64)
    steps = ("--steps", 2, "--batch-size", 3, "--lr", 3e-3, "--recompute", "none")
    with forked("train", *flags, *steps, "--out", out, cwd=tmp_path) as process:
        _, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    assert "leaves 1 of the 2 idle" in errors
    assert runs.column(runs.read_metrics(out), "loss") == runs.column(metrics, "loss")
    assert len({(run / "adapter.safetensors").read_bytes() for run in (native, out, tmp_path / "api")}) == 1
    with forked("train", "eval", *flags, "--run", out, "--json", cwd=tmp_path) as process:
        output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    assert json.loads(output)["loss"] == loss


# The hub's client reads its variables at import, so this runs in a new interpreter. It does not import torch.
ON_THE_SECOND_MACHINE = """
import sys
from loftshard.base.distributed import World
from loftshard.base.errors import UserError
from train.resolve import resolve_training

for name in sys.argv[1:]:
    try:
        job = resolve_training({"shards": name})
        job.check(World(1, 2))
        print(job.folder.path)
    except UserError as error:
        print(error)
"""


def test_a_machine_downloads_only_what_its_ranks_read_and_only_once(shards, tmp_path):
    names = ("hf:owner/name", "hf:owner/name@main", "hf:owner/other", "hf:name")
    with serving(shards[4], "owner/name") as (endpoint, downloaded):
        variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        variables |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hub"), "no_proxy": "127.0.0.1"}
        with started("python", "-c", ON_THE_SECOND_MACHINE, *names, env=variables) as process:
            output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    snapshot, again, unknown, misspelt = output.splitlines()
    small = [path.name for path in shards[4].iterdir() if not path.name.startswith("rank-")]
    assert sorted(downloaded) == sorted([*small, rank_file_name(2, 4), rank_file_name(3, 4)])
    assert again == snapshot and "hf auth login" in unknown and "OWNER/NAME" in misspelt
    assert load(tmp_path / snapshot, 1, 2).keys() == load(shards[2], 1, 2).keys()


def gpus(*ids, nccl_hosts=None):
    hosts = nccl_hosts or [None] * len(ids)
    return [{"type": "cuda", "id": id_, "nccl_host": host} for id_, host in zip(ids, hosts, strict=True)]


@pytest.mark.parametrize(
    ("devices", "backend", "sharing"),
    [
        (gpus("a/0", "a/1", "b/0"), "nccl", [1, 1, 1]),
        (gpus("a/0", "b/0", "b/0"), "gloo", [1, 2, 2]),
        (gpus("a/0", "a/0", "a/0", nccl_hosts="xyz"), "nccl", [3, 3, 3]),
    ],
)
def test_all_ranks_choose_one_backend_whatever_each_can_see(devices, backend, sharing):
    worlds = [
        agree_on_backend(World(r, 3, local_world_size=8, device_name="cuda:0"), devices) for r in range(3)
    ]
    assert {(world.backend, world.shares_accelerator) for world in worlds} == {(backend, backend == "gloo")}
    assert [world.ranks_per_device for world in worlds] == sharing


def test_a_machine_whose_gpus_are_not_visible_is_named():
    with pytest.raises(UserError, match="rank 1 on cpu"):
        agree_on_backend(World(0, 2), [*gpus("a/0"), {"type": "cpu", "id": "b/None", "nccl_host": None}])
