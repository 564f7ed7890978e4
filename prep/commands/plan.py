"""`prep plan`: predict disk, RAM and GPU memory from a model's config alone, and say what fits."""

import json
import re
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

from prep.console import note, size_text
from prep.errors import UserError
from prep.format.layout import BIT_WIDTHS, MatrixSpec, lay_out
from prep.memory_estimate import (
    ModelShape,
    Workload,
    default_micro_batch_size,
    footprint,
    layers_to_recompute,
    split_batch,
    usable_bytes,
)
from prep.options import option, validate
from prep.settings import DEFAULT_MODEL, choose_model

_PROCESS_BYTES = 2 * 2**30  # Python, torch and a GPU's libraries, in RAM
_MOST_GPUS = 1024


@dataclass(frozen=True)
class PlanSettings:
    model: str | None = option(
        None,
        f"A Hugging Face id, or a folder with config.json. Default: $MODEL, else {DEFAULT_MODEL}.",
        metavar="ID_OR_DIR",
    )
    gpus: int = option(1, "How many GPUs will train.", minimum=1, metavar="N")
    gpu_memory: str = option("24GiB", "Each GPU's memory.", metavar="SIZE")
    bits: float = option(4, "As for `prep loftq`.", minimum=2, maximum=16)
    rank: int = option(64, "As for `prep loftq`.", minimum=0)
    seq_len: int = option(1024, "As for `train`.", minimum=2)
    batch_size: int = option(8, "As for `train`.", minimum=1)
    micro_batch_size: int | None = option(None, "As for `train`.", minimum=1)
    trust_remote_code: bool = option(False, "Run the Python code that comes with the model.")

    def __post_init__(self) -> None:
        validate(self)
        if 8 < self.bits < 16:
            raise UserError(f"--bits must be from 2 to 8, or 16, not {self.bits:g}.")
        if self.rank == 0 and self.bits < 16:
            raise UserError("--rank 0 leaves nothing to train, except with --bits 16. Give a --rank.")


def run_plan(settings: PlanSettings, as_json: bool) -> str:
    memory_bytes = parse_size(settings.gpu_memory)
    name, shown = choose_model(settings.model)
    note(f"Model: {shown}")
    plan = predict(_read_shape(name, settings), settings, memory_bytes)
    return json.dumps(plan, indent=1) if as_json else _as_text(plan, settings)


def parse_size(text: str) -> int:
    """Cards are sold in binary units whatever the label says, so GB and a bare number both mean GiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([mgt])(?:i?b)?)?", text.strip().lower())
    if not match or not float(match[1]):
        raise UserError(f"--gpu-memory must be a size such as 24GiB, not {text!r}.")
    return int(float(match[1]) * 1024 ** {"m": 2, "g": 3, "t": 4}[match[2] or "g"])


def _read_shape(name: str, settings: PlanSettings) -> ModelShape:
    from prep.hf.hub import locate
    from prep.hf.source import SourceModel

    source = SourceModel(
        locate(name, trust_remote_code=settings.trust_remote_code), settings.trust_remote_code
    )
    sites = source.structure.layers
    # An average between two widths is modelled as some layers at each.
    lower = max(bits for bits in BIT_WIDTHS if bits <= settings.bits)
    upper = min(bits for bits in BIT_WIDTHS if bits >= settings.bits)
    wide_layers = round(len(sites) * (settings.bits - lower) / max(upper - lower, 1))
    layers = []
    for index, site in enumerate(sites):
        details: dict[str, Any] = {
            "bits": upper if index < wide_layers else lower,
            "lora_rank": settings.rank,
        }
        layers.append(
            lay_out(
                site.name,
                [MatrixSpec(**vars(m), **details, codebook=None, lora_scale=1) for m in site.matrices],
            )
        )
    ordinary = [*source.structure.outer, *(name for site in sites for name in site.ordinary)]
    elements = sum(source.meta_model.get_parameter(name).numel() for name in ordinary)
    return ModelShape.of(tuple(layers), elements, source.config)


def predict(shape: ModelShape, settings: PlanSettings, memory_bytes: int) -> dict[str, Any]:
    layers = shape.layers
    weights = [sum(matrix.weight_count for matrix in layer.matrices) for layer in layers]
    stored = (
        sum(layer.packed_bytes + 4 * layer.lora_elements for layer in layers) + 2 * shape.ordinary_elements
    )
    ways = []
    for flags, work in _workloads(shape, settings, settings.gpus).items():
        recomputed = layers_to_recompute(shape, work, memory_bytes)
        ways.append(
            {
                "flags": flags,
                "fits": recomputed is not None,
                "recomputed_layers": recomputed,
                "gpu_bytes_all_recomputed": footprint(shape, work, len(layers)).total,
                "gpu_bytes_none_recomputed": footprint(shape, work, 0).total,
                # Pinned host memory comes in powers of two, which wastes a third on average.
                "ram_bytes_per_rank": _PROCESS_BYTES
                + (stored * 4 // 3 // settings.gpus if work.offload else 0),
            }
        )

    def is_enough(gpus: int) -> bool:
        return footprint(shape, _workloads(shape, settings, gpus)[""], len(layers)).total <= usable_bytes(
            memory_bytes
        )

    # One GPU gathers nothing, so it may be enough where two are not.
    fewest = 1 if is_enough(1) else 2 + bisect_left(range(2, _MOST_GPUS + 1), True, key=is_enough)
    return {
        "parameters": sum(weights) + shape.ordinary_elements,
        "layers": len(layers),
        "disk_bytes": {
            "source": 2 * (sum(weights) + shape.ordinary_elements),
            "stage_one": stored,
            "shards": stored,
        },
        "stage_one": _stage_one(shape, max(weights)),
        "usable_gpu_bytes": usable_bytes(memory_bytes),
        "training": ways,
        "fits": any(way["fits"] for way in ways),
        "fewest_gpus": fewest if fewest <= _MOST_GPUS else None,
    }


def _workloads(shape: ModelShape, settings: PlanSettings, gpus: int) -> dict[str, Workload]:
    """Each way to train, by the flags that choose it, from the fastest to the leanest."""
    micro_batch_size = settings.micro_batch_size or default_micro_batch_size(settings.seq_len)
    rows, accumulates = split_batch(settings.batch_size, micro_batch_size, gpus)
    trained = [layer.lora_elements or layer.packed_bytes // 2 for layer in shape.layers]
    adamw = Workload(
        gpus,
        rows * settings.seq_len,
        sum(trained),
        max(trained),
        accumulates=accumulates,
        fused=shape.gated,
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
    # One layer, a few float32 square matrices of the widest input, and working copies of the largest matrix.
    # The factors are set to the peaks that benchmarks/stage_one.py measured at the 8B and 70B shapes.
    device = 2 * layer_weights + 14 * widest**2 + 24 * largest
    table = shape.vocab_size * shape.hidden_size
    return {"gpu_bytes": device, "ram_bytes": _PROCESS_BYTES + 3 * layer_weights + 2 * table}


def _as_text(plan: dict[str, Any], settings: PlanSettings) -> str:
    disk, one = plan["disk_bytes"], plan["stage_one"]
    lines = [
        f"Predictions for {plan['parameters'] / 1e9:.2f} billion parameters at {settings.bits:g} bits, rank "
        f"{settings.rank}, on {settings.gpus} × {settings.gpu_memory}:",
        "",
        f"Disk        source {size_text(disk['source'])}, stage one {size_text(disk['stage_one'])}, "
        f"shards {size_text(disk['shards'])}",
        f"prep loftq  {size_text(one['gpu_bytes'])} on one GPU (or in RAM, with none), "
        f"{size_text(one['ram_bytes'])} of RAM",
        "",
        f"{'':35}{'Memory per GPU, recomputing':<28}RAM",
        f"{'':35}{'every layer':<14}{'none':<14}{'per rank':<12}Fits",
    ]
    for way in plan["training"]:
        verdict = (
            f"yes, recomputing {way['recomputed_layers']} of {plan['layers']} layers" if way["fits"] else "no"
        )
        lines.append(
            f"{'train ' + way['flags']:<35}{size_text(way['gpu_bytes_all_recomputed']):<14}"
            f"{size_text(way['gpu_bytes_none_recomputed']):<14}{size_text(way['ram_bytes_per_rank']):<12}{verdict}"
        )
    fewest = plan["fewest_gpus"]
    lines += [
        "",
        f"About {size_text(max(plan['usable_gpu_bytes'], 0))} of each GPU is usable. "
        + (
            f"Plain `train` needs at least {fewest} such GPU(s)."
            if fewest
            else "No number of them is enough for plain `train`."
        ),
    ]
    if not plan["fits"]:
        lines.append(
            "It does not fit. Use more GPUs, fewer --bits, or a smaller --micro-batch-size, --seq-len or --rank."
        )
    return "\n".join(lines)
