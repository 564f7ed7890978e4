"""Spend this rank's free memory: first on keeping activations, then on keeping frozen weights gathered."""

import math
import resource
import sys
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import psutil
import torch

from loftshard.base.console import size_text, warn
from loftshard.base.distributed import World
from loftshard.base.errors import UserError
from loftshard.data.settings import USUAL_SEQ_LEN
from loftshard.hf.layer.attention import attention_implementation
from loftshard.hf.text_config import TextConfig
from loftshard.model.memory_estimate import (
    ModelShape,
    Savings,
    Workload,
    first_that_fits,
    footprint,
    offloaded_bytes,
    usable_bytes,
    usable_host_bytes,
    ways_to_save,
)
from train.batching import Passes
from train.optim import BlockPlan
from train.settings import TrainSettings, count_layers
from train.zero.init import accelerator
from train.zero.partitions import Partitions

# The estimate has been 12% too low, and keeping layers gathered must not be why a run is out of memory.
_ESTIMATE_MARGIN = 1.15
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def peak_memory_bytes(world: World) -> int:
    """Peak allocated GPU memory or, on CPU, the peak resident set size."""
    if world.device.type != "cpu":
        return int(accelerator().max_memory_allocated())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def spend_memory(
    settings: TrainSettings, partitions: Partitions, plan: BlockPlan, passes: Passes
) -> tuple[Savings, list[str]]:
    """Set the model up for training. Returns what it saves, and what it keeps gathered. Every rank calls this."""
    with partitions.world.sync_errors():
        savings = choose_savings(settings, partitions, plan, passes)
    partitions.model.train().recompute_first(savings.recomputed, savings.offloaded)
    partitions.model.set_tiling(savings.tiled)
    kept = choose_kept_gathered(settings, partitions, plan, passes, savings)
    partitions.keep_gathered(kept)
    return savings, kept


def choose_savings(
    settings: TrainSettings, partitions: Partitions, plan: BlockPlan, passes: Passes
) -> Savings:
    """What --recompute, --tiling and --offload-activations come to. `auto` takes the least with which a step fits."""
    world, every = partitions.world, len(partitions.model.layers)
    recomputed = count_layers(settings.memory.recompute, every)
    offloaded = count_layers(settings.memory.offload_activations, every)
    if recomputed is not None and offloaded:
        offloaded = min(offloaded, recomputed)
    tiled = {"on": True, "off": False}.get(settings.memory.tiling)
    shape, work = _workload(settings, partitions, plan, passes)
    on_gpu, memory, host = world.device.type != "cpu", _memory_for_this_rank(world), _host_memory(world)
    if offloaded and (needed := offloaded_bytes(shape, work, offloaded)) > host:
        raise UserError(
            f"Offloading the activations of {offloaded} layers takes {size_text(needed)} of host memory, and this "
            f"rank can use {size_text(host)}. Give --offload-activations auto, or a smaller number."
        )
    ways = ways_to_save(shape, work, host if on_gpu else 0, recomputed, tiled, offloaded)
    fitting = first_that_fits(shape, work, ways, memory)
    if not fitting and not settings.dataset.seq_len and passes.longest > USUAL_SEQ_LEN:
        # The run would fail whenever it first met that example. On CPU, `memory` is only half of what is free.
        needed = footprint(shape, work, *ways[-1]).total
        if on_gpu or needed > 2 * memory:
            raise UserError(
                f"The longest example has {passes.longest:,} tokens, and a step with it needs about "
                f"{size_text(needed)}, which this rank does not have. Remove or split such records, or use more GPUs "
                f"or --offload. Or give --seq-len: {passes.longest} tries them whole, and less cuts off their ends."
            )
    if not fitting and on_gpu and world.is_main:
        warn(
            f"A step may not fit: it needs about {size_text(footprint(shape, work, *ways[-1]).total)} of the GPU, of "
            f"which {size_text(max(usable_bytes(memory), 0))} is usable, "
            f"with {size_text(host)} of host memory to offload to."
        )
    return fitting or ways[-1]


def slowdown(
    settings: TrainSettings, partitions: Partitions, plan: BlockPlan, passes: Passes, tokens: int
) -> float:
    """How much recomputation would slow passes of `tokens`; infinite, unless they fit easily and with no offloading."""
    shape, work = _workload(settings, partitions, plan, replace(passes, tokens=tokens))
    every, tiled = len(shape.layers), {"on": True, "off": False}.get(settings.memory.tiling)
    ways = ways_to_save(shape, work, 0, count_layers(settings.memory.recompute, every), tiled, 0)
    fitting = first_that_fits(
        shape, work, ways, int(_memory_for_this_rank(partitions.world) / _ESTIMATE_MARGIN)
    )
    return 1 + 0.3 * fitting.recomputed / every if fitting else math.inf


def choose_kept_gathered(
    settings: TrainSettings,
    partitions: Partitions,
    plan: BlockPlan,
    passes: Passes,
    savings: Savings,
) -> list[str]:
    """The parameters that --keep-gathered comes to, the same on every rank. Every rank calls this.

    `auto` takes what fits beside the step: the first layers' weights and, after all of them, the embeddings and head.
    """
    model, manifest, world = partitions.model, partitions.folder.manifest, partitions.world
    wanted = settings.memory.keep_gathered
    if wanted is None:
        wanted = "none" if settings.ranks.offload or world.device.type == "cpu" else "auto"
    names = [layer.packed_name for layer in manifest.layers if layer.packed_name not in model.options.trained]
    if (count := count_layers(wanted, len(names))) is None:
        in_layers = tuple(f"{layer.name}." for layer in manifest.layers)
        tables = (p.name for p in manifest.ordinary_parameters if len(p.shape) > 1)
        names += [n for n in tables if n not in model.options.trained and not n.startswith(in_layers)]
        shape, work = _workload(settings, partitions, plan, passes)
        needed = _ESTIMATE_MARGIN * footprint(shape, work, *savings).total
        spare = usable_bytes(_memory_for_this_rank(world)) - needed
        sizes = (partitions.parameters[name].ds_tensor.nbytes * world.world_size for name in names)
        count = sum(total <= spare for total in accumulate(sizes))
    # Ranks that kept different parameters would make different collective calls.
    counts = world.sum(*(count * (r == world.process_rank) for r in range(world.world_size)))
    return names[: int(min(counts))] if partitions.gathers else []


def _workload(
    settings: TrainSettings, partitions: Partitions, plan: BlockPlan, passes: Passes
) -> tuple[ModelShape, Workload]:
    model, manifest, world = partitions.model, partitions.folder.manifest, partitions.world
    shape, paths = ModelShape.stored_in(manifest, model.causal_lm), model.paths
    eager = attention_implementation(model.config) == "eager"
    sizes = {name: partitions.elements(name) for name in plan.names}
    trained = max(sum(sizes[name] for name in block) for block in plan.blocks)
    work = Workload(
        world.world_size,
        passes.tokens,
        # Weight decay's anchors add 4 bytes to the 14 of a trained value.
        trained_elements=trained * 18 // 14 if settings.optimizer.weight_decay else trained,
        largest_trained=max(sizes.values()),
        offload=settings.ranks.offload and world.device.type != "cpu",
        accumulates=passes.accumulates,
        value_bytes=model.options.dtype.itemsize,
        fuses=model.fuses,
        compiles=paths.compiles,
        dequantizes=paths.dequantizes,
        scores=TextConfig.of(model.config).attention_heads * passes.longest if eager else 0,
        full_logits=paths.head.reason is not None,
        dropout=settings.trainable.lora_dropout > 0,
    )
    return shape, work


def _host_memory(world: World) -> int:
    """What this rank may pin. A container or a Slurm job is killed at its cgroup's limit, however much is free."""
    free = psutil.virtual_memory().available // world.ranks_per_host
    used = psutil.Process().memory_info().rss
    return usable_host_bytes(
        min([free, *(limit // world.ranks_per_host - used for limit in _cgroup_limits())])
    )


def _cgroup_limits() -> list[int]:
    """The memory limits of this process's cgroup and of those above it, in either version of cgroups."""
    limits = []
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        for group in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents):
            name = "memory.limit_in_bytes" if controller else "memory.max"
            with suppress(OSError, ValueError):  # No such file, or "max".
                limits.append(int((_CGROUPS / controller / group / name).read_text()))
    return limits


def _memory_for_this_rank(world: World) -> int:
    if world.device.type == "cpu":
        # The host's memory is shared with everything else, and running out of it ends in an OOM kill.
        return psutil.virtual_memory().available // (2 * world.ranks_per_device)
    hardware = accelerator()
    # Without pynvml, DeepSpeed's figure for a CUDA device leaves out what other processes hold.
    free = torch.cuda.mem_get_info()[0] if world.device.type == "cuda" else hardware.available_memory()
    return int(free // world.ranks_per_device + hardware.memory_reserved())
