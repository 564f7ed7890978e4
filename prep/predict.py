"""What `prep plan` predicts: disk, stage one's memory, and which ways to train fit."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

from loftshard.data.settings import DataSettings
from loftshard.model.memory_estimate import (
    Kept,
    ModelShape,
    Savings,
    Workload,
    default_micro_batch_size,
    first_that_fits,
    footprint,
    most_that_can_be_kept,
    offloaded_bytes,
    pass_scales,
    sampling_bytes,
    split_batch,
    usable_bytes,
    usable_host_bytes,
    ways_to_save,
)
from loftshard.objectives.table import OBJECTIVES
from prep.settings import PlanSettings

_PROCESS_BYTES = 2 * 2**30  # Python, torch and a GPU's libraries, in RAM
_MOST_GPUS = 1024


def predict(
    shape: ModelShape, settings: PlanSettings, memory_bytes: int, ram_bytes: int | None = None
) -> dict[str, Any]:
    """What `prep plan --json` prints, for GPUs of `memory_bytes` each, and with `ram_bytes` for each."""
    layers, reading = shape.layers, OBJECTIVES[settings.objective]().reading(DataSettings())
    settings = replace(settings, batch_size=settings.batch_size * reading.group_size)
    weights = [sum(matrix.weight_count for matrix in layer.matrices) for layer in layers]
    stored = (
        sum(layer.packed_bytes + 4 * layer.lora_elements for layer in layers) + 2 * shape.ordinary_elements
    )

    tower = 2 * shape.tower_elements

    def ram_without_activations(work: Workload) -> int:
        # Pinned host memory comes in powers of two, which wastes a third on average.
        return _PROCESS_BYTES + (stored * 4 // 3 // work.frozen_ranks if work.offload else 0)

    def choices(work: Workload) -> list[Savings]:
        free = None if ram_bytes is None else usable_host_bytes(ram_bytes - ram_without_activations(work))
        return ways_to_save(shape, work, free)

    def way(flags: str, work: Workload) -> dict[str, Any]:
        fitting = first_that_fits(shape, work, choices(work), memory_bytes)
        chosen = fitting or choices(work)[-1]
        keeps = work.world_size > 1 and not work.offload
        kept = most_that_can_be_kept(shape, work, chosen, memory_bytes) if keeps else Kept()
        ram = ram_without_activations(work) + offloaded_bytes(shape, work, chosen.offloaded)
        samples_whole = not work.gathers_frozen or sampling_bytes(shape, work) <= usable_bytes(memory_bytes)
        return {
            "flags": flags,
            "fits": fitting is not None and (ram_bytes is None or ram <= ram_bytes),
            "recomputed_layers": fitting.recomputed if fitting else None,
            "tiled": chosen.tiled,
            "offloaded_layers": chosen.offloaded,
            "kept_gathered_layers": kept.layers,
            "gpu_bytes": footprint(shape, replace(work, kept=kept), *chosen).total,
            # These two keep nothing gathered.
            "gpu_bytes_all_recomputed": footprint(shape, work, len(layers)).total,
            "gpu_bytes_none_recomputed": footprint(shape, work, 0).total,
            "ram_bytes_per_rank": ram,
            **({"samples_with_whole_model": samples_whole} if reading.reads_tasks else {}),
        }

    workloads = _workloads(shape, settings, settings.gpus)
    ways = [way(flags, work) for flags, work in workloads.items()]

    def widest(flags: str) -> dict[str, Any] | None:
        """The largest pass that `train` may choose on a slow link, if one beyond the default fits."""
        work, row_len = workloads[flags], OBJECTIVES[settings.objective]().row_len(settings.seq_len)
        if settings.micro_batch_size or (work.world_size == 1 and not work.offload):
            return None
        usual, share = work.tokens // row_len, -(-settings.batch_size // settings.gpus)
        for scale in pass_scales(-(-share // usual))[:0:-1]:
            rows = min(scale * usual, share)
            if (wider := way(flags, replace(work, tokens=rows * row_len)))["fits"]:
                return wider | {"micro_batch_size": rows}
        return None

    def is_enough(gpus: int) -> bool:
        work = replace(_workloads(shape, settings, gpus)[""], shard_size=None)
        return first_that_fits(shape, work, choices(work)[-1:], memory_bytes) is not None

    # One GPU gathers nothing, so it may be enough where two are not.
    fewest = 1 if is_enough(1) else 2 + bisect_left(range(2, _MOST_GPUS + 1), True, key=is_enough)
    return {
        "parameters": sum(weights) + shape.ordinary_elements,
        "layers": len(layers),
        "disk_bytes": {
            "source": 2 * (sum(weights) + shape.ordinary_elements) + tower,
            "stage_one": stored + tower,
            "shards": stored + tower,
        },
        "stage_one": _stage_one(shape, max(weights)),
        "usable_gpu_bytes": usable_bytes(memory_bytes),
        "training": ways,
        "widest_pass": next((widest(way["flags"]) for way in ways if way["fits"]), None),
        "vision_tower_bytes": tower,
        "with_images": way("", replace(workloads[""], images=True)) if tower else None,
        "fits": any(way["fits"] for way in ways),
        "fewest_gpus": fewest if fewest <= _MOST_GPUS else None,
    }


def _workloads(shape: ModelShape, settings: PlanSettings, gpus: int) -> dict[str, Workload]:
    """Each way to train, by the flags that choose it, from the fastest to the leanest."""
    row_len = OBJECTIVES[settings.objective]().row_len(settings.seq_len)
    micro_batch_size = settings.micro_batch_size or default_micro_batch_size(row_len)
    rows, accumulates = split_batch(settings.batch_size, micro_batch_size, gpus)
    trained = [layer.lora_elements or layer.packed_bytes // 2 for layer in shape.layers]
    adamw = Workload(
        gpus,
        rows * row_len,
        sum(trained),
        max(trained),
        accumulates=accumulates,
        shard_size=settings.shard_size,
    )
    badam = replace(adamw, trained_elements=max(trained))
    return {
        "": adamw,
        "--optimizer badam": badam,
        "--offload": replace(adamw, offload=True),
        "--offload --optimizer badam": replace(badam, offload=True),
    }


def _stage_one(shape: ModelShape, layer_weights: int) -> dict[str, int]:
    matrices = [matrix for layer in shape.layers for matrix in layer.matrices]
    widest = max(matrix.columns for matrix in matrices)
    largest = max(matrix.rows * matrix.columns for matrix in matrices)
    # One layer, a few float32 Hessians of the widest input, and working copies of the largest matrix.
    # The factors are set to the peaks that benchmarks/stage_one.py measured at the 8B and 70B shapes.
    device = 2 * layer_weights + 14 * widest**2 + 24 * largest
    table = shape.vocab_size * shape.hidden_size
    return {"gpu_bytes": device, "ram_bytes": _PROCESS_BYTES + 3 * layer_weights + 2 * table}
