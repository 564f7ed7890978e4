"""Measure a rank's memory, and choose how many layers to recompute."""

import resource
import sys

import psutil

from prep.distributed import World
from prep.memory_estimate import ModelShape, Workload, layers_to_recompute
from train.optim import BlockPlan
from train.settings import TrainSettings
from train.zero.init import accelerator
from train.zero.partitions import Partitions


def peak_memory_bytes(world: World) -> int:
    """The most that this rank has held: on its accelerator or, on CPU, resident."""
    if world.device.type != "cpu":
        return int(accelerator().max_memory_allocated())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def choose_recomputed(
    settings: TrainSettings, partitions: Partitions, plan: BlockPlan, tokens: int, accumulates: bool
) -> int:
    model, manifest, world = partitions.model, partitions.folder.manifest, partitions.world
    every = len(manifest.layers)
    if settings.recompute != "auto":
        return int({"all": every, "none": 0}.get(settings.recompute, settings.recompute))
    ordinary_elements = sum(parameter.elements for parameter in manifest.ordinary_parameters)
    shape = ModelShape.of(manifest.layers, ordinary_elements, model.config)
    sizes = {name: manifest.parameter_by_name[name].elements for name in plan.names}
    work = Workload(
        world.world_size,
        tokens,
        trained_elements=max(sum(sizes[name] for name in block) for block in plan.blocks),
        largest_trained=max(sizes.values()),
        offload=settings.offload and world.device.type != "cpu",
        accumulates=accumulates,
        value_bytes=model.options.dtype.itemsize,
        fused=all(layer.fused for layer in model.layers) and not settings.lora_dropout,
    )
    # The estimate does not cover attention that holds its whole score matrix, so such a model recomputes.
    if model.config._attn_implementation == "eager" or getattr(model.config, "attn_logit_softcapping", None):
        return every
    count = layers_to_recompute(shape, work, _memory_for_this_rank(world))
    return every if count is None else count


def _memory_for_this_rank(world: World) -> int:
    if world.device.type == "cpu":
        # The host's memory is shared with everything else, and running out of it ends in a kill.
        return psutil.virtual_memory().available // (2 * world.ranks_per_device)
    hardware = accelerator()
    return int(hardware.available_memory() // world.ranks_per_device + hardware.memory_reserved())
