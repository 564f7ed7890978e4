"""Spend this rank's free memory: on a larger share of the frozen weights, on activations, and on gathered layers.

Activations come before kept layers. Where the link is too slow for that, it pays to recompute more and keep more, or
to make the passes larger, up to a whole step: each layer is gathered once for all of a pass's tokens.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from loftshard.base.console import size_text, warn
from loftshard.base.distributed import World
from loftshard.base.errors import UserError
from loftshard.data.batch import Step
from loftshard.data.settings import USUAL_SEQ_LEN
from loftshard.model.memory_estimate import (
    ESTIMATE_MARGIN,
    Kept,
    ModelShape,
    Savings,
    Workload,
    first_that_fits,
    footprint,
    kept_layers,
    most_that_can_be_kept,
    offloaded_bytes,
    pass_scales,
    usable_bytes,
    ways_to_keep,
    ways_to_save,
)
from train.data.sizes import Passes
from train.memory.room import Room
from train.memory.speeds import Speeds
from train.memory.workload import forward_workload, training_workload
from train.optim import BlockPlan, trains_full_weights
from train.settings import JobSettings, RankSettings, TrainSettings, count_layers
from train.zero.init import collective_timeout
from train.zero.partitions import Partitions

_WORTH_A_CHANGE = 1.05  # The usual choice stands, unless it takes this much longer than the best.


@dataclass(frozen=True)
class Spending:
    scale: int  # of the default pass
    savings: Savings
    kept: Kept


def spend_memory(
    settings: TrainSettings,
    partitions: Partitions,
    plan: BlockPlan,
    passes_at: Callable[[int], Passes],
    step: Step,
) -> Spending:
    """Set the model up for training on steps like `step`. `passes_at` takes a scale. Every rank calls this."""
    world, room, usual = partitions.world, Room.of(partitions.world), passes_at(1)
    shape, work = training_workload(settings, partitions, plan, usual)
    _shard_frozen_weights(settings.ranks, partitions, shape, work, _ways(settings, shape, work, 0)[-1], room)
    work, count = replace(work, shard_size=partitions.shard_size), len(step.micro_batches)
    with world.sync_errors():
        savings = choose_savings(settings, shape, work, usual.longest, room, world.is_main)
    spending = Spending(1, savings, _kept(settings, shape, work, savings, room))
    if speeds := _measured(partitions, work):
        scales = [1] if settings.ranks.micro_batch_size else pass_scales(count)
        works = {scale: replace(work, tokens=passes_at(scale).tokens) for scale in scales}
        tokens = max(world.each(sum(batch.input_ids.numel() for batch in step.micro_batches)))

        def seconds(each: Spending) -> float:
            passes, kept = -(-count // each.scale), replace(works[each.scale], kept=each.kept)
            return passes * speeds.seconds_per_pass(shape, kept, each.savings, tokens / passes)

        choices = [spending, *leaner_choices(settings, shape, works, room)]
        spending = fastest(choices, seconds, world)
    # Ranks that kept different parameters would make different collective calls.
    layers, tables, adapter = (min(world.each(each)) for each in spending.kept)
    spending = replace(spending, kept=Kept(int(layers), bool(tables), bool(adapter)))
    partitions.model.train().recompute_first(spending.savings.recomputed, spending.savings.offloaded)
    partitions.model.set_tiling(spending.savings.tiled)
    partitions.keep_gathered(_kept_names(partitions, spending.kept))
    return spending


def shard_for_evaluation(settings: JobSettings, partitions: Partitions, passes: Passes) -> None:
    """What --shard-size comes to with no backward. Every rank calls this."""
    shape, work = forward_workload(settings, partitions, passes)
    savings = Savings(len(shape.layers), tiled=True)
    _shard_frozen_weights(settings.ranks, partitions, shape, work, savings, Room.of(partitions.world))


def choose_savings(
    settings: TrainSettings, shape: ModelShape, work: Workload, longest: int, room: Room, warns: bool = True
) -> Savings:
    """What --recompute, --tiling and --offload-activations come to. `auto` takes the least with which a step fits."""
    memory, host, on_gpu = room
    work = replace(work, kept=_given_kept(settings, shape, work, room) or Kept())
    ways = _ways(settings, shape, work, host if on_gpu else 0)
    if (needed := offloaded_bytes(shape, work, ways[0].offloaded)) > host:
        raise UserError(
            f"Offloading the activations of {ways[0].offloaded} layers takes {size_text(needed)} of host memory, and "
            f"this rank can use {size_text(host)}. Give --offload-activations auto, or a smaller number."
        )
    if fitting := first_that_fits(shape, work, ways, memory):
        return fitting
    needed = footprint(shape, work, *ways[-1]).total
    # The run would fail whenever it first met that example. On CPU, `memory` is only half of what is free.
    if not settings.dataset.seq_len and longest > USUAL_SEQ_LEN and (on_gpu or needed > 2 * memory):
        raise UserError(
            f"The longest example has {longest:,} tokens, and a step with it needs about "
            f"{size_text(needed)}, which this rank does not have. Remove or split such records, or use more GPUs "
            f"or --offload. Or give --seq-len: {longest} tries them whole, and less cuts off their ends."
        )
    if on_gpu and warns:
        warn(
            f"A step may not fit: it needs about {size_text(needed)} of the GPU, of which "
            f"{size_text(max(usable_bytes(memory), 0))} is usable, with {size_text(host)} of host memory to offload to."
        )
    return ways[-1]


def slowdown(
    settings: TrainSettings, partitions: Partitions, plan: BlockPlan, passes: Passes, tokens: int
) -> float:
    """How much recomputation would slow passes of `tokens`; infinite, unless they fit easily and with no offloading."""
    shape, work = training_workload(settings, partitions, plan, replace(passes, tokens=tokens))
    room = Room.of(partitions.world)
    work = replace(work, kept=_given_kept(settings, shape, work, room) or Kept())
    memory = int(room.device_bytes / (1 + ESTIMATE_MARGIN))
    fitting = first_that_fits(shape, work, _ways(settings, shape, work, 0), memory)
    return 1 + 0.3 * fitting.recomputed / len(shape.layers) if fitting else math.inf


def leaner_choices(
    settings: TrainSettings, shape: ModelShape, works: Mapping[int, Workload], room: Room
) -> Iterator[Spending]:
    """For each scale of the pass that fits: the least recomputation, all of it, and halfway between."""
    for scale, work in sorted(works.items()):
        work = replace(work, kept=_given_kept(settings, shape, work, room) or Kept())
        ways = _ways(settings, shape, work, room.host_bytes)
        ways = [way for way in ways if offloaded_bytes(shape, work, way.offloaded) <= room.host_bytes]
        if least := first_that_fits(shape, work, ways, room.device_bytes):
            more = [way for way in ways if way[1:] == least[1:] and way >= least]
            for savings in sorted({least, more[len(more) // 2], more[-1]}):
                yield Spending(scale, savings, _kept(settings, shape, work, savings, room))


def fastest(choices: list[Spending], seconds: Callable[[Spending], float], world: World) -> Spending:
    """The first that is about as fast as any. All ranks need one scale, and each has a choice at scale 1."""

    def first_good(among: list[Spending]) -> Spending:
        enough = _WORTH_A_CHANGE * min(map(seconds, among))
        return next(each for each in among if seconds(each) <= enough)

    scale = min(world.each(first_good(choices).scale))
    # A larger pass may fit where a smaller does not, since it can be tiled.
    scale = scale if all(world.each(any(each.scale == scale for each in choices))) else 1
    return first_good([each for each in choices if each.scale == scale])


def _measured(partitions: Partitions, work: Workload) -> Speeds | None:
    """A CPU is always slower than its link."""
    gathers = work.world_size > 1 or work.offload
    return Speeds.measure(partitions) if gathers and partitions.world.device.type != "cpu" else None


def _ways(settings: TrainSettings, shape: ModelShape, work: Workload, host_bytes: int) -> list[Savings]:
    memory, every = settings.memory, len(shape.layers)
    recomputed, offloaded = (count_layers(n, every) for n in (memory.recompute, memory.offload_activations))
    if recomputed is not None and offloaded:
        offloaded = min(offloaded, recomputed)
    tiled = {"on": True, "off": False}.get(memory.tiling)
    return ways_to_save(shape, work, host_bytes, recomputed, tiled, offloaded)


def _kept(settings: TrainSettings, shape: ModelShape, work: Workload, savings: Savings, room: Room) -> Kept:
    """What --keep-gathered comes to."""
    given = _given_kept(settings, shape, work, room)
    return given or most_that_can_be_kept(shape, work, savings, room.device_bytes)


def _given_kept(settings: TrainSettings, shape: ModelShape, work: Workload, room: Room) -> Kept | None:
    """None for auto."""
    wanted = settings.memory.keep_gathered
    if wanted is None:
        wanted = "auto" if room.on_gpu and not work.offload else "none"
    if wanted == "all":
        return ways_to_keep(shape, work)[-1]
    count = count_layers(wanted, len(shape.layers))
    return None if count is None else Kept(count)


def _kept_names(partitions: Partitions, kept: Kept) -> list[str]:
    manifest = partitions.folder.manifest
    layers = [manifest.layers[index] for index in kept_layers(kept.layers, len(manifest.layers))]
    names = [layer.packed_name for layer in layers]
    names += [
        layer.lora_name for layer in (manifest.layers if kept.adapter else layers) if layer.lora_elements
    ]
    return names + [parameter.name for parameter in manifest.ordinary_parameters if kept.tables]


def _shard_frozen_weights(
    settings: RankSettings,
    partitions: Partitions,
    shape: ModelShape,
    work: Workload,
    leanest: Savings,
    room: Room,
) -> None:
    """By default over one machine, if the machines are alike, each has neighbouring ranks, and a step fits."""
    world, size = partitions.world, settings.shard_size
    if trains_full_weights(partitions.folder.manifest):
        return
    if not size or world.world_size % size:
        size = world.local_world_size if world.local_world_size > 1 else world.ranks_per_host
        fits = first_that_fits(shape, replace(work, shard_size=size), [leanest], room.device_bytes)
        pinned = work.offload * sum(layer.packed_bytes for layer in shape.layers) * 4 // 3 // size
        in_order = world.world_size % size == 0 and (world.process_rank - world.local_rank) % size == 0
        sizes = {*world.each(size if fits and pinned <= room.host_bytes and in_order else 0)}
        size = size if sizes == {size} else world.world_size
    partitions.shard_over(size, collective_timeout(settings.timeout))
