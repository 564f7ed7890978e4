"""What --recompute, --tiling, --offload-activations and --keep-gathered come to, given the memory and the link."""

import json
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from loftshard.base.distributed import World
from loftshard.base.errors import UserError
from loftshard.base.options import from_values
from loftshard.model.memory_estimate import (
    Kept,
    Workload,
    footprint,
    kept_layers,
    offloaded_bytes,
    usable_bytes,
)
from prep.commands.plan import read_shape
from prep.settings import PlanSettings
from tests.support.random_shards import SHAPES
from train.memory.room import Room
from train.memory.speeds import Speeds
from train.memory.spending import choose_savings, fastest, leaner_choices
from train.settings import TrainSettings

LAYERS, GIB = 8, 2**30


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shape")
    (folder / "config.json").write_text(json.dumps(SHAPES["llama-70b"] | {"num_hidden_layers": LAYERS}))
    return read_shape(str(folder), PlanSettings())


def workload(shape, world_size, tokens):
    sizes = [layer.lora_elements for layer in shape.layers]
    return Workload(world_size, tokens, sum(sizes), max(sizes))


def room_for(shape, work, *savings):
    return Room(int((footprint(shape, work, *savings).total + GIB + 2**20) / 0.9), 2**40)


def test_auto_recomputes_tiles_and_offloads_as_memory_demands(shape, capsys):
    work = workload(shape, 1, 2**18)

    def choice(savings, host_bytes=2**40, **flags):
        room = room_for(shape, work, *savings)._replace(host_bytes=host_bytes)
        return choose_savings(
            from_values(TrainSettings, {"seq_len": 2**18, **flags}), shape, work, 2**18, room
        )

    for savings in ((0, False, 0), (8, False, 0), (8, True, 0), (8, True, 5)):
        assert choice(savings) == savings
    assert choice((0, False, 0), tiling="on", offload_activations="3") == (3, True, 3)
    assert "may not fit" not in capsys.readouterr().err
    little = offloaded_bytes(shape, work, 2)
    assert choice((8, True, 5), little) == (8, True, 2) and "may not fit" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"longest example has 262,144 tokens.*--seq-len"):
        choice((8, True, 5), little, seq_len=None)
    with pytest.raises(UserError, match="of host memory"):
        choice((8, True, 5), little, offload_activations="all")
    with pytest.raises(UserError, match="inputs of recomputed layers"):
        choice((8, True, 5), offload_activations="all", recompute="none")


@pytest.mark.parametrize(
    ("gb_per_second", "gib", "scale", "kept"),
    [(330, 13, 1, False), (12, 13, 4, False), (12, 80, 1, True), (1, 80, 4, True)],
)
def test_passes_grow_only_where_the_link_is_the_limit(shape, gb_per_second, gib, scale, kept):
    """A step of four passes of 4,096 tokens, on GPUs like an H100. On the slowest link, the adapter is the limit."""
    works, room = {n: workload(shape, 8, n * 4096) for n in (1, 2, 4)}, Room(gib * GIB, 2**40)
    speeds = Speeds(1e9 * gb_per_second, 1e9 * gb_per_second / (8 if gb_per_second == 1 else 1), 7e14)

    def seconds(each):
        work = replace(works[each.scale], kept=each.kept)
        return speeds.seconds_per_pass(shape, work, each.savings, work.tokens) / each.scale

    chosen = fastest(list(leaner_choices(TrainSettings(), shape, works, room)), seconds, World())
    assert (chosen.scale, chosen.kept == Kept(LAYERS, tables=True)) == (scale, kept)
    needed = footprint(shape, replace(works[scale], kept=chosen.kept), *chosen.savings).total
    assert needed <= usable_bytes(room.device_bytes)


def test_kept_layers_are_spread_between_the_others():
    assert (
        kept_layers(2, 8) == {0, 4} and kept_layers(4, 8) == {0, 2, 4, 6} and len(kept_layers(61, 61)) == 61
    )


def test_a_rank_pins_no_more_than_its_share_of_the_cgroups_limit(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/job/step\n")
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "job" / "step" / "memory.max").write_text("max\n")
    monkeypatch.setattr("train.memory.room._CGROUPS", tmp_path)
    monkeypatch.setattr("train.memory.room._OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**40))
    world = World(ranks_per_host=2)
    assert Room.of(world).host_bytes == int(0.85 * 2**39)
    (tmp_path / "job" / "memory.max").write_text(f"{2 * (psutil.Process().memory_info().rss + 10 * GIB)}\n")
    assert Room.of(world).host_bytes == pytest.approx(8.5 * GIB, rel=0.01)
