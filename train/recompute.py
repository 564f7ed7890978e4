"""Activation checkpointing: choose how many layers to recompute in backward, from this rank's free memory."""

import resource
import sys

import psutil

from prep.distributed import World
from prep.hf.attention import attention_implementation
from prep.hf.text_config import TextConfig
from prep.memory_estimate import ModelShape, Workload, layers_to_recompute
from train.optim import BlockPlan
from train.settings import TrainSettings
from train.zero.init import accelerator
from train.zero.partitions import Partitions


def peak_memory_bytes(world: World) -> int:
    """Peak allocated GPU memory or, on CPU, the peak resident set size."""
    if world.device.type != "cpu":
        return int(accelerator().max_memory_allocated())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def choose_recomputed(
    settings: TrainSettings, partitions: Partitions, plan: BlockPlan, micro_batch_size: int, accumulates: bool
) -> int:
    """The number of layers that --recompute comes to. `auto` takes the fewest with which a step fits."""
    model, manifest, world = partitions.model, partitions.folder.manifest, partitions.world
    every = len(manifest.layers)
    if settings.recompute != "auto":
        return int({"all": every, "none": 0}.get(settings.recompute, settings.recompute))
    ordinary_elements = sum(parameter.elements for parameter in manifest.ordinary_parameters)
    shape = ModelShape.of(manifest.layers, ordinary_elements, model.config)
    sizes = {name: manifest.parameter_by_name[name].elements for name in plan.names}
    work = Workload(
        world.world_size,
        micro_batch_size * settings.seq_len,
        trained_elements=max(sum(sizes[name] for name in block) for block in plan.blocks),
        largest_trained=max(sizes.values()),
        offload=settings.offload and world.device.type != "cpu",
        accumulates=accumulates,
        value_bytes=model.options.dtype.itemsize,
        fused=all(layer.fused for layer in model.layers) and not settings.lora_dropout,
    )
    # The estimate does not cover attention that materializes its score matrix, so that recomputes all.
    if attention_implementation(model.config) == "eager" or TextConfig.of(model.config).attention_softcap:
        return every
    count = layers_to_recompute(shape, work, _memory_for_this_rank(world))
    return every if count is None else count


def _memory_for_this_rank(world: World) -> int:
    if world.device.type == "cpu":
        # The host's memory is shared with everything else, and running out of it ends in an OOM kill.
        return psutil.virtual_memory().available // (2 * world.ranks_per_device)
    hardware = accelerator()
    return int(hardware.available_memory() // world.ranks_per_device + hardware.memory_reserved())
