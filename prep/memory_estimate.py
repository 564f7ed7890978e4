"""Estimates of memory and disk: one rank's GPU memory in training, and the rest of what `prep plan` reports.

`train --recompute auto` chooses by the same estimate how many layers get activation checkpointing.
It counts what PyTorch allocates. The driver's context and the allocator's slack come on top.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from prep.format.layout import LayerSpec
from prep.format.manifest import Manifest
from prep.hf.activations import PartActivations, Shapes, layer_activations
from prep.hf.text_config import TextConfig
from prep.settings import PlanSettings

_PROCESS_BYTES = 2 * 2**30  # Python, torch and a GPU's libraries, in RAM
_MOST_GPUS = 1024
# Gathered layers that the host has released and the GPU has yet to run take at most this, or one layer.
RELEASED_LIMIT_BYTES = 2**28
# A stack of experts is dequantized whole only up to this size.
LARGEST_DEQUANTIZED_BYTES = 2**31


@dataclass(frozen=True)
class ModelShape:
    layers: tuple[LayerSpec, ...]
    parts: tuple[tuple[PartActivations, ...], ...]  # of each layer
    ordinary_elements: int  # embeddings, head, norms and the like
    hidden_size: int
    vocab_size: int

    @classmethod
    def of(cls, layers: tuple[LayerSpec, ...], ordinary: Shapes, model: Any) -> "ModelShape":
        """`ordinary` has the shape of each parameter that is not quantized. `model` is transformers'."""
        from prep.hf.mixers import find_mixers  # It imports torch, which the command line must not.

        text, parts = TextConfig.of(model.config), []
        found = set(find_mixers(model))
        mixers = {name for name, module in model.named_modules() if module in found}
        for layer in layers:
            prefix = f"{layer.name}."
            own = {
                name.removeprefix(prefix): shape
                for name, shape in ordinary.items()
                if name.startswith(prefix)
            }
            parts.append(layer_activations(layer, own, mixers, text))
        elements = sum(map(math.prod, ordinary.values()))
        return cls(layers, tuple(parts), elements, text.hidden_size, text.vocab_size)

    @classmethod
    def stored_in(cls, manifest: Manifest, model: Any) -> "ModelShape":
        return cls.of(manifest.layers, {p.name: p.shape for p in manifest.ordinary_parameters}, model)


@dataclass(frozen=True)
class Workload:
    world_size: int
    tokens: int  # in one micro-batch
    trained_elements: int  # at one time: the largest block under BAdam
    largest_trained: int  # elements of the largest trained parameter
    offload: bool = False
    accumulates: bool = False  # several micro-batches a step, whose gradients add up in float32
    value_bytes: int = 2
    # Whether a part of the layer with this index is fused, and so keeps less for backward than stock code.
    fuses: Callable[[int, PartActivations], bool] = lambda _, part: part.likely_fused
    scores: int = 0  # for each token of a layer, if attention keeps its whole score matrix
    full_logits: bool = False
    dropout: bool = False  # which keeps a copy of the stored adapter


@dataclass(frozen=True)
class Footprint:
    weights: int
    optimizer: int
    activations: int
    workspace: int

    @property
    def total(self) -> int:
        return self.weights + self.optimizer + self.activations + self.workspace


def default_micro_batch_size(seq_len: int) -> int:
    """From about 4,096 tokens a pass, a GPU spends its time in GEMMs, not in dequantizing or waiting."""
    return max(4096 // seq_len, 1)


def split_batch(batch_size: int, micro_batch_size: int, world_size: int) -> tuple[int, bool]:
    """The most sequences in one rank's pass, and whether a step takes several passes."""
    rows = min(micro_batch_size, -(-batch_size // world_size))
    return rows, rows * world_size < batch_size


def footprint(shape: ModelShape, work: Workload, recomputed: int) -> Footprint:
    width, layers = work.value_bytes, shape.layers
    layer_bytes = [layer.packed_bytes + layer.lora_elements * width for layer in layers]
    stored = sum(layer_bytes) + 2 * shape.ordinary_elements
    if work.dropout:
        stored += width * sum(layer.lora_elements for layer in layers)
    weights = (work.trained_elements * width if work.offload else stored) // work.world_size
    # A float32 master and two moments, and the summed gradient.
    optimizer = work.trained_elements * (12 + (4 if work.accumulates else width)) // work.world_size

    kept = [_kept_per_token(index, shape, work) * work.tokens * width for index in range(len(layers))]
    inputs = shape.hidden_size * work.tokens * width
    activations = recomputed * inputs + sum(kept[recomputed:]) + 3 * inputs

    # The peak is in the head, in a layer's backward, or in the optimizer step, when no activation is left.
    # An all-gather holds `copies` of a parameter.
    copies = 0 if work.world_size == 1 and not work.offload else 1 if work.world_size == 1 else 2
    logits = 4 * min(work.tokens * shape.vocab_size, 2**27)  # two chunks of them, in bf16
    if work.full_logits:  # as computed, and then in float32: themselves, their softmax and their gradient
        logits = (width + 12) * work.tokens * shape.vocab_size
    head = copies * 2 * shape.vocab_size * shape.hidden_size + logits
    dense = max(
        sum(m.weight_count for m in layer.matrices if m.quantized and not m.experts) for layer in layers
    )
    # A recomputation holds its matrices for the backward that follows.
    dequantized = width * dense * (3 if recomputed else 2) // 4
    stacks = (width * m.weight_count for layer in layers for m in layer.matrices if m.quantized and m.experts)
    dequantized += max((size for size in stacks if size <= LARGEST_DEQUANTIZED_BYTES), default=0)
    gathered = 2 * copies * max(layer_bytes)
    if work.world_size > 1:
        gathered += max(min(RELEASED_LIMIT_BYTES, sum(layer_bytes)), *layer_bytes)
    layer = gathered + dequantized + max(kept) * (2 if recomputed else 1) + 2 * width * work.largest_trained
    update = 8 * work.largest_trained // work.world_size - activations
    return Footprint(weights, optimizer, activations, max(head + gathered // 2, layer, update))


def layers_to_recompute(shape: ModelShape, work: Workload, memory_bytes: int) -> int | None:
    """The fewest layers to checkpoint for the run to fit, with a margin; None if it does not fit at all."""
    counts = range(len(shape.layers) + 1)
    return next((n for n in counts if footprint(shape, work, n).total <= usable_bytes(memory_bytes)), None)


def usable_bytes(memory_bytes: int) -> int:
    """What is left of a GPU after its context, the collectives' buffers and fragmentation."""
    return int(0.9 * memory_bytes) - 2**30


def _kept_per_token(index: int, shape: ModelShape, work: Workload) -> int:
    """Values that a layer keeps for backward. A score is kept in float32, rounded, and perhaps before a soft cap."""
    kept = sum(part.fused if work.fuses(index, part) else part.stock for part in shape.parts[index])
    return kept + 4 * work.scores


def predict(shape: ModelShape, settings: PlanSettings, memory_bytes: int) -> dict[str, Any]:
    """What `prep plan --json` prints, for GPUs of `memory_bytes` each."""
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
    adamw = Workload(gpus, rows * settings.seq_len, sum(trained), max(trained), accumulates=accumulates)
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
