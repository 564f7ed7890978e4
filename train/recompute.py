"""Spend this rank's free memory: first on keeping activations, then on keeping frozen weights gathered."""

import resource
import sys
from itertools import accumulate

import psutil
import torch

from prep.distributed import World
from prep.hf.activations import PartActivations
from prep.hf.attention import attention_implementation
from prep.hf.text_config import TextConfig
from prep.memory_estimate import ModelShape, Workload, footprint, layers_to_recompute, usable_bytes
from train.optim import BlockPlan
from train.settings import TrainSettings
from train.zero.init import accelerator
from train.zero.partitions import Partitions

# The estimate has been 12% too low, and keeping layers gathered must not be why a run is out of memory.
_ESTIMATE_MARGIN = 1.15


def peak_memory_bytes(world: World) -> int:
    """Peak allocated GPU memory or, on CPU, the peak resident set size."""
    if world.device.type != "cpu":
        return int(accelerator().max_memory_allocated())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def choose_recomputed(
    settings: TrainSettings, partitions: Partitions, plan: BlockPlan, micro_batch_size: int, accumulates: bool
) -> int:
    """The number of layers that --recompute comes to. `auto` takes the fewest with which a step fits."""
    every = len(partitions.model.layers)
    if settings.recompute != "auto":
        return int({"all": every, "none": 0}.get(settings.recompute, settings.recompute))
    shape, work = _workload(settings, partitions, plan, micro_batch_size, accumulates)
    count = layers_to_recompute(shape, work, _memory_for_this_rank(partitions.world))
    return every if count is None else count


def choose_kept_gathered(
    settings: TrainSettings,
    partitions: Partitions,
    plan: BlockPlan,
    micro_batch_size: int,
    accumulates: bool,
    recomputed: int,
) -> list[str]:
    """The parameters that --keep-gathered comes to, the same on every rank. Every rank calls this.

    `auto` takes what fits beside the step: the first layers' weights and, after all of them, the embeddings and head.
    """
    model, manifest, world = partitions.model, partitions.folder.manifest, partitions.world
    wanted = settings.keep_gathered or ("none" if settings.offload or world.device.type == "cpu" else "auto")
    names = [layer.packed_name for layer in manifest.layers if layer.packed_name not in model.options.trained]
    count = int(wanted) if wanted.isdecimal() else 0
    if wanted == "auto":
        in_layers = tuple(f"{layer.name}." for layer in manifest.layers)
        tables = (p.name for p in manifest.ordinary_parameters if len(p.shape) > 1)
        names += [n for n in tables if n not in model.options.trained and not n.startswith(in_layers)]
        shape, work = _workload(settings, partitions, plan, micro_batch_size, accumulates)
        needed = _ESTIMATE_MARGIN * footprint(shape, work, recomputed).total
        spare = usable_bytes(_memory_for_this_rank(world)) - needed
        sizes = (partitions.parameters[name].ds_tensor.nbytes * world.world_size for name in names)
        count = sum(total <= spare for total in accumulate(sizes))
    # Ranks that kept different parameters would make different collective calls.
    counts = world.sum(*(count * (r == world.process_rank) for r in range(world.world_size)))
    return names[: int(min(counts))] if partitions.gathers else []


def _workload(
    settings: TrainSettings, partitions: Partitions, plan: BlockPlan, micro_batch_size: int, accumulates: bool
) -> tuple[ModelShape, Workload]:
    model, manifest, world = partitions.model, partitions.folder.manifest, partitions.world
    shape, paths = ModelShape.stored_in(manifest, model.causal_lm), model.paths
    eager = attention_implementation(model.config) == "eager"
    groups_experts = (
        paths.gemm.reason is None and model.options.dtype.itemsize == 2 and not settings.lora_dropout
    )

    def fuses(index: int, part: PartActivations) -> bool:
        if part.experts:  # They are fused even within stock code.
            return groups_experts and not model.layers[index].full_weights
        words = paths.layers[index].name.split()  # such as "fused around mlp"
        return words[0] == "fused" and part.name not in words

    sizes = {name: manifest.parameter_by_name[name].elements for name in plan.names}
    work = Workload(
        world.world_size,
        micro_batch_size * settings.seq_len,
        trained_elements=max(sum(sizes[name] for name in block) for block in plan.blocks),
        largest_trained=max(sizes.values()),
        offload=settings.offload and world.device.type != "cpu",
        accumulates=accumulates,
        value_bytes=model.options.dtype.itemsize,
        fuses=fuses,
        scores=TextConfig.of(model.config).attention_heads * settings.seq_len if eager else 0,
        full_logits=paths.head.reason is not None,
        dropout=settings.lora_dropout > 0,
    )
    return shape, work


def _memory_for_this_rank(world: World) -> int:
    if world.device.type == "cpu":
        # The host's memory is shared with everything else, and running out of it ends in an OOM kill.
        return psutil.virtual_memory().available // (2 * world.ranks_per_device)
    hardware = accelerator()
    # Without pynvml, DeepSpeed's figure for a CUDA device leaves out what other processes hold.
    free = torch.cuda.mem_get_info()[0] if world.device.type == "cuda" else hardware.available_memory()
    return int(free // world.ranks_per_device + hardware.memory_reserved())
