"""What --recompute, --tiling and --offload-activations come to, given the memory."""

# ruff: noqa: F811

from types import SimpleNamespace

import psutil
import pytest
import torch

from loftshard.base.distributed import World
from loftshard.base.errors import UserError
from loftshard.base.options import from_values, with_values
from loftshard.model.memory_estimate import footprint, offloaded_bytes
from tests.model.conftest import whole  # noqa: F401
from train import recompute
from train.batching import Passes
from train.optim import BlockPlan
from train.settings import TrainSettings

ROWS = 2


def sizes_in(folder):
    return lambda name: folder.manifest.parameter_by_name[name].elements


def test_auto_recomputes_only_if_it_must(whole, monkeypatch):
    model, folder = whole("llama", bits=4)
    partitions = SimpleNamespace(model=model, folder=folder, world=World(), elements=sizes_in(folder))
    plan, passes = BlockPlan((tuple(model.options.trained),)), Passes(ROWS, ROWS * 64, 64, False)
    for memory_bytes, recomputed in ((2**31, 0), (2**30, 2)):
        monkeypatch.setattr(recompute, "_memory_for_this_rank", lambda _, size=memory_bytes: size)
        assert recompute.choose_savings(
            from_values(TrainSettings, {"seq_len": 64}), partitions, plan, passes
        ) == (recomputed, False, 0)


def test_auto_tiles_and_offloads_as_memory_demands_and_within_the_cgroups_limit(
    whole, tmp_path, monkeypatch, capsys
):
    model, folder = whole("llama", num_hidden_layers=8)
    world = SimpleNamespace(device=torch.device("cuda"), world_size=1, ranks_per_host=2, is_main=True)
    job = (
        SimpleNamespace(model=model, folder=folder, world=world, elements=sizes_in(folder)),
        BlockPlan((tuple(model.options.trained),)),
        Passes(1, 2**20, 2**20, False),
    )
    settings = from_values(TrainSettings, {"seq_len": 2**20})
    shape, work = recompute._workload(settings, *job)
    (tmp_path / "own").write_text("0::/job/step\n")
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "job" / "step" / "memory.max").write_text("max\n")
    monkeypatch.setattr(recompute, "_CGROUPS", tmp_path)
    monkeypatch.setattr(recompute, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**40))

    def choice(room_for, **flags):
        memory_bytes = (footprint(shape, work, *room_for).total + 2**30 + 2**20) / 0.9
        monkeypatch.setattr(recompute, "_memory_for_this_rank", lambda _: memory_bytes)
        return recompute.choose_savings(with_values(settings, **flags), *job)

    for savings in ((8, False, 0), (8, True, 0), (8, True, 5)):
        assert choice(savings) == savings
    assert choice((0, False, 0), tiling="on", offload_activations="3") == (3, True, 3)
    assert "may not fit" not in capsys.readouterr().err
    share = psutil.Process().memory_info().rss + 3 * offloaded_bytes(shape, work, 1)
    (tmp_path / "job" / "memory.max").write_text(f"{2 * share}\n")
    assert choice((8, True, 5)) == (8, True, 2) and "may not fit" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"longest example has 1,048,576 tokens.*--seq-len"):
        choice((8, True, 5), seq_len=None)
    with pytest.raises(UserError, match="of host memory"):
        choice((8, True, 5), offload_activations="all")
    with pytest.raises(UserError, match="inputs of recomputed layers"):
        choice((8, True, 5), offload_activations="all", recompute="none")
