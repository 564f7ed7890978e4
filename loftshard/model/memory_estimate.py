"""An estimate of one rank's GPU memory in training.

`prep plan` reports it, and `train` chooses by it what to recompute, tile, offload and keep gathered.
It counts what PyTorch allocates. The driver's context and the allocator's slack come on top.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from loftshard.format.layout import LayerSpec, round_up
from loftshard.format.manifest import Manifest
from loftshard.hf.layer.activations import PartActivations, Shapes, layer_activations
from loftshard.hf.text_config import TextConfig
from loftshard.kernels.limits import LARGEST_DEQUANTIZED_BYTES

# Enough that dequantizing an MLP's matrices again for each tile costs little.
TILE_TOKENS = 8192
# PyTorch rounds pinned memory up to a power of two, so an offloaded activation is stored in pieces of that size.
PINNED_CHUNK_BYTES = 2**24
# The least that sampling needs beside the whole packed model, for a prefill and the cache of a few rows.
DECODING_BYTES = 4 * 2**30
_MOST_HEAD_GROUPS = 8
_TOWER_SCRATCH = 2  # times its weights. Worked out for eight images in Gemma 3's tower, and not measured.
# The estimate has been 12% too low, and what only gains speed must not be why a run is out of memory.
ESTIMATE_MARGIN = 0.15


@dataclass(frozen=True)
class ModelShape:
    layers: tuple[LayerSpec, ...]
    parts: tuple[tuple[PartActivations, ...], ...]  # of each layer
    ordinary_elements: int  # embeddings, head, norms and the like
    hidden_size: int
    vocab_size: int
    key_value_heads: int
    tables: tuple[int, ...]  # elements of each matrix outside the layers: the embeddings and the head
    layer_inputs: int  # values for each token that are made for all layers before the first
    experts_per_token: int
    tower_elements: int = 0  # of the vision tower and its projector, where they have been counted

    @classmethod
    def of(cls, layers: tuple[LayerSpec, ...], ordinary: Shapes, model: Any) -> "ModelShape":
        """`ordinary` has the shape of each parameter that is not quantized. `model` is transformers'."""
        from loftshard.hf.layer.mixers import (
            find_mixers,  # It imports torch, which the command line must not.
        )

        text, parts = TextConfig.of(model.config), []
        found, modules = set(find_mixers(model)), dict(model.named_modules())
        mixers = {name for name, module in modules.items() if module in found}
        for layer in layers:
            prefix = f"{layer.name}."
            own = {
                name.removeprefix(prefix): shape
                for name, shape in ordinary.items()
                if name.startswith(prefix)
            }
            parts.append(layer_activations(layer, own, modules, mixers, text))
        elements = sum(map(math.prod, ordinary.values()))
        inside = tuple(f"{layer.name}." for layer in layers)
        tables = tuple(math.prod(s) for name, s in ordinary.items() if s[1:] and not name.startswith(inside))
        sizes = (text.hidden_size, text.vocab_size, text.key_value_heads, tables)
        inputs = len(layers) * text.layer_input_size
        return cls(layers, tuple(parts), elements, *sizes, inputs, text.experts_per_token)

    @classmethod
    def stored_in(cls, manifest: Manifest, model: Any) -> "ModelShape":
        return cls.of(manifest.layers, {p.name: p.shape for p in manifest.ordinary_parameters}, model)


class Kept(NamedTuple):
    """What stays whole on every rank, beside the small parameters."""

    layers: int = 0  # so many, with their adapters; `kept_layers` says which
    tables: bool = False
    adapter: bool = False  # of every layer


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
    compiles: Callable[[int, PartActivations], bool] = lambda *_: False  # Likewise, for compiled code.
    dequantizes: bool = True  # whole matrices, for cuBLAS. The fused GEMM does not.
    scores: int = 0  # for each token of a layer, if attention keeps its whole score matrix
    full_logits: bool = False
    dropout: bool = False  # which keeps a copy of the stored adapter
    images: bool = False  # whether each rank holds the vision tower
    trained_tables: int = 0  # elements of those, which are whole
    shard_size: int | None = None  # the ranks that share the frozen weights, if not all
    kept: Kept = Kept()  # noqa: RUF009

    @property
    def frozen_ranks(self) -> int:
        return self.shard_size or self.world_size

    @property
    def gathers_frozen(self) -> bool:
        return self.frozen_ranks > 1 or self.offload


class Savings(NamedTuple):
    """What a run does to keep its activations small."""

    recomputed: int  # the first layers, which keep only their inputs
    tiled: bool = False
    offloaded: int = 0  # the first of those, whose inputs wait in host memory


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


def pass_scales(passes: int) -> list[int]:
    """On a slow link, the sizes worth trying for a step of so many default passes, in those: all, half, and so on."""
    return sorted({1, *(-(-passes // 2**n) for n in range(passes.bit_length()))})


def head_groups(key_value_heads: int) -> int:
    """How many groups of heads tiled attention takes in turn."""
    return max(count for count in range(1, _MOST_HEAD_GROUPS + 1) if key_value_heads % count == 0)


def reduce_bucket_elements(layers: Sequence[LayerSpec]) -> int:
    """The gradients that ZeRO-3 reduces at once: a few layers', since each call costs host time, or one large one."""
    lora = max(layer.lora_elements for layer in layers)
    return max(min(4 * lora, 2**26), lora, 2**16)


@cache
def kept_layers(count: int, total: int) -> frozenset[int]:
    """They are spread evenly, so that a gather has the time of the kept layers before it too."""
    return frozenset(sorted(range(total), key=lambda index: f"{index:016b}"[::-1])[:count])


def streamed_bytes(shape: ModelShape, work: Workload) -> tuple[list[int], list[int]]:
    """What is gathered for each forward and each backward, by layer: of the frozen weights, and of the adapter."""
    kept = kept_layers(work.kept.layers, len(shape.layers))
    layers = [layer for index, layer in enumerate(shape.layers) if index not in kept]
    adapter = [layer.lora_elements * work.value_bytes * (1 + work.dropout) for layer in layers]
    return (
        [layer.packed_bytes for layer in layers] if work.gathers_frozen else [],
        adapter if work.world_size > 1 and not work.kept.adapter else [],
    )


def footprint(
    shape: ModelShape, work: Workload, recomputed: int, tiled: bool = False, offloaded: int = 0
) -> Footprint:
    """The last three arguments are a `Savings`."""
    width, layers, tiled = work.value_bytes, shape.layers, tiled and work.tokens > TILE_TOKENS
    weights = _weight_bytes(shape, work)
    # A float32 master and two moments, and the summed gradient.
    optimizer = work.trained_elements * (12 + (4 if work.accumulates else width)) // work.world_size

    kept = [_kept_per_token(index, shape, work, tiled) * work.tokens * width for index in range(len(layers))]
    inputs = shape.hidden_size * work.tokens * width
    # Two offloaded inputs are on the GPU at a time: the one in use, and the one that is being fetched.
    resident = max(recomputed - offloaded, min(recomputed, 2))
    activations = resident * inputs + sum(kept[recomputed:]) + 3 * inputs
    activations += shape.layer_inputs * work.tokens * width

    # The peak is in the embeddings, in the head, in a layer's backward, or in the optimizer step.
    streams_tables = work.gathers_frozen and not work.kept.tables and work.trained_tables < sum(shape.tables)
    embeddings = streams_tables * 2 * sum({*shape.tables}) - activations
    logits = 4 * min(work.tokens * shape.vocab_size, 2**27)  # two chunks of them, in bf16
    if work.full_logits:  # as computed, and then in float32: themselves, their softmax and their gradient
        logits = (width + 12) * work.tokens * shape.vocab_size
    head = streams_tables * 2 * shape.vocab_size * shape.hidden_size + logits
    dense = max(
        sum(m.weight_count for m in layer.matrices if m.quantized and not m.experts) for layer in layers
    )
    # A recomputation holds its matrices for the backward that follows.
    dequantized = width * dense * (3 if recomputed else 2) // 4
    stacks = (width * m.weight_count for layer in layers for m in layer.matrices if m.quantized and m.experts)
    dequantized += max((size for size in stacks if size <= LARGEST_DEQUANTIZED_BYTES), default=0)
    dequantized *= work.dequantizes
    backward = max(kept) * (2 if recomputed else 1)
    if tiled:
        backward = width * max(_tiled_backward(i, shape, work, i < recomputed) for i in range(len(layers)))
    layer = dequantized + backward + 2 * width * work.largest_trained
    update = 8 * work.largest_trained // work.world_size - activations
    if work.world_size > 1:  # A bucket of gradients is reordered in a copy, unless it has only one.
        bucket, lora = reduce_bucket_elements(layers), max(each.lora_elements for each in layers)
        optimizer += width * bucket * (1 + (bucket >= 2 * lora))
    if work.images:  # The tower runs before the layers keep anything.
        weights += width * shape.tower_elements
        embeddings = max(embeddings, _TOWER_SCRATCH * width * shape.tower_elements - activations)
    return Footprint(weights, optimizer, activations, max(embeddings, head, layer, update))


def _weight_bytes(shape: ModelShape, work: Workload) -> int:
    """This rank's partitions, what it keeps whole, and the two buffers through which the other layers pass."""
    width, tables = work.value_bytes, 2 * sum(shape.tables)
    packed, ordinary = sum(layer.packed_bytes for layer in shape.layers), 2 * shape.ordinary_elements
    adapter = width * sum(layer.lora_elements for layer in shape.layers) * (1 + work.dropout)
    if work.offload:
        total = work.trained_elements * width // work.world_size
    else:
        total = (packed + ordinary) // work.frozen_ranks + adapter // work.world_size
    frozen, trained = streamed_bytes(shape, work)
    if work.gathers_frozen:
        whole_tables = tables if work.kept.tables else width * work.trained_tables
        total += packed - sum(frozen) + ordinary - tables + whole_tables
    if work.world_size > 1:
        total += adapter - sum(trained)
    return total + sum(max(sizes[turn::2], default=0) for sizes in (frozen, trained) for turn in (0, 1))


def ways_to_keep(shape: ModelShape, work: Workload) -> list[Kept]:
    """From nothing to all. The tables come first, since little hides their gathers.

    If the frozen weights stay within groups of ranks, only the adapter crosses the slow link, so it comes next.
    """
    apart = work.frozen_ranks < work.world_size
    return [Kept(), Kept(0, True), *(Kept(n, True, apart) for n in range(not apart, len(shape.layers) + 1))]


def most_that_can_be_kept(shape: ModelShape, work: Workload, savings: Savings, memory_bytes: int) -> Kept:
    def total(kept: Kept) -> int:
        return footprint(shape, replace(work, kept=kept), *savings).total

    room, ways = usable_bytes(memory_bytes) - ESTIMATE_MARGIN * total(Kept()), ways_to_keep(shape, work)
    return ways[bisect_left(ways[1:], True, key=lambda kept: total(kept) > room)]


def sampling_bytes(shape: ModelShape, work: Workload) -> int:
    """What a rank needs to sample between two steps, with every weight gathered."""
    whole = footprint(shape, replace(work, kept=ways_to_keep(shape, work)[-1]), 0)
    return whole.weights + whole.optimizer + DECODING_BYTES


def offloaded_bytes(shape: ModelShape, work: Workload, offloaded: int) -> int:
    """The host memory that one rank's offloaded activations take."""
    return offloaded * round_up(shape.hidden_size * work.tokens * work.value_bytes, PINNED_CHUNK_BYTES)


def ways_to_save(
    shape: ModelShape,
    work: Workload,
    host_bytes: int | None,
    recomputed: int | None = None,
    tiled: bool | None = None,
    offloaded: int | None = None,
) -> list[Savings]:
    """From the fastest to the leanest: more recomputed layers, then that again with tiling, then more offloaded.

    The last three arguments fix a choice, and None leaves it open. An open one offloads at most `host_bytes`.
    """
    counts = range(offloaded or 0, len(shape.layers) + 1) if recomputed is None else [recomputed]
    tilings = [False, True][: 1 + (work.tokens > TILE_TOKENS)] if tiled is None else [tiled]
    ways = [Savings(count, tiling, offloaded or 0) for tiling in tilings for count in counts]
    if offloaded is None:
        room = counts[-1] if host_bytes is None else host_bytes // offloaded_bytes(shape, work, 1)
        # The last two would be back on the GPU at once.
        ways += [ways[-1]._replace(offloaded=count) for count in range(1, min(room, counts[-1] - 2) + 1)]
    return ways


def first_that_fits(
    shape: ModelShape, work: Workload, ways: list[Savings], memory_bytes: int
) -> Savings | None:
    """With a margin."""
    return next((w for w in ways if footprint(shape, work, *w).total <= usable_bytes(memory_bytes)), None)


def usable_host_bytes(free_bytes: int) -> int:
    """What may be pinned of the host's free memory. The rest is for the data, checkpoints and the system."""
    return max(int(0.85 * free_bytes), 0)


def usable_bytes(memory_bytes: int) -> int:
    """What is left of a GPU after its context, the collectives' buffers and fragmentation."""
    return int(0.9 * memory_bytes) - 2**30


def _kept_per_token(index: int, shape: ModelShape, work: Workload, tiled: bool) -> int:
    """Values that a layer keeps for backward. A score is kept in float32, rounded, and perhaps before a soft cap."""
    whole, by_token = _kept_by_kind(index, shape, work, tiled)
    # A tiled part keeps its input, before its norm and after it.
    return whole + (2 * shape.hidden_size if tiled and by_token else by_token)


def _kept_by_kind(index: int, shape: ModelShape, work: Workload, long: bool) -> tuple[int, int]:
    """Without tiling: by the parts that mix tokens, and by the others. A `long` pass may leave compiled code."""
    kept = [0, 0]
    for part in shape.parts[index]:
        unfused = part.compiled if work.compiles(index, part) and not long else part.stock
        kept[part.by_token] += part.fused if work.fuses(index, part) else unfused
    return kept[False] + 4 * work.scores, kept[True]


def _tiled_backward(index: int, shape: ModelShape, work: Workload, recomputed: bool) -> int:
    """Values in a tiled layer's backward, beyond its input and three more tensors of that size."""
    (whole, by_token), hidden = _kept_by_kind(index, shape, work, True), shape.hidden_size
    activations = max(whole - hidden, 0)
    # A group of heads has copies of the kernel's operands, and the kernel's scratch space.
    group = 10 * max(part.attended for part in shape.parts[index]) // head_groups(shape.key_value_heads)
    gradients = sum(part.fused - hidden for part in shape.parts[index] if not part.by_token) + 4 * work.scores
    in_attention = work.tokens * (gradients + group - hidden)
    in_a_tile = work.tokens * hidden + 2 * TILE_TOKENS * by_token
    return recomputed * work.tokens * activations + max(in_attention, in_a_tile)
