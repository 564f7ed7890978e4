"""Measure the links and the GPU, and predict from them how long a pass takes. It only has to rank a few choices."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from loftshard.hf.text_config import TextConfig
from loftshard.model.memory_estimate import ModelShape, Savings, Workload, offloaded_bytes, streamed_bytes
from train.zero.link import Link, Ranks

if TYPE_CHECKING:
    from train.zero.partitions import Partitions

_SAMPLE_ELEMENTS = 2**26  # of a whole parameter
_SAMPLE_TOKENS = 4096
_GEMM_SHARE = 0.7  # of a forward pass's time
_RECOMPUTED_SHARE = 0.8  # of a layer's forward, since it stops short of the last matrix
_CONTENTION = 0.1  # of a transfer's time, which it costs even when compute hides it
_HOST_BYTES_PER_SECOND = 20e9  # for offloaded activations: PCIe 4


@dataclass(frozen=True)
class Speeds:
    """The first two are whole parameters' bytes a second, and infinite where nothing travels."""

    frozen: float  # from the other ranks of the group, and from host memory
    adapter: float  # from all ranks
    flops: float

    @classmethod
    def measure(cls, partitions: "Partitions") -> Self:
        """The same on every rank. Every rank calls this, with no engine running."""
        world, link, options = partitions.world, partitions.link, partitions.model.options
        layer = max(partitions.folder.manifest.layers, key=lambda each: each.packed_bytes)
        packed = partitions.parameters[layer.packed_name]
        frozen = packed.ds_tensor[: _SAMPLE_ELEMENTS // partitions.shard_size]
        adapter = packed.new_empty(min(packed.ds_numel, _SAMPLE_ELEMENTS) // world.world_size)
        width = TextConfig.of(partitions.model.config).hidden_size
        x, weight = (
            torch.randn(n, width, dtype=options.dtype, device=link.device) for n in (_SAMPLE_TOKENS, width)
        )
        costs = (
            _seconds_per_byte(link, frozen, packed.partitioned_over),
            _seconds_per_byte(link, adapter, Ranks(world.world_size, world.process_rank)),
            _seconds(lambda: x @ weight, link.device) / (2 * _SAMPLE_TOKENS * width**2),
        )
        slowest = [max(world.each(cost)) for cost in costs]
        return cls(*(1 / cost if cost else math.inf for cost in slowest))

    def seconds_per_pass(self, shape: ModelShape, work: Workload, savings: Savings, tokens: float) -> float:
        """Forward and backward each take as long as their compute or their transfers, whichever is longer."""
        matrices = [matrix for layer in shape.layers for matrix in layer.matrices]
        active = sum(m.rows * m.columns * (shape.experts_per_token if m.experts else 1) for m in matrices)
        forward = 2 * active * tokens / self.flops / _GEMM_SHARE
        backward = forward * (1 + _RECOMPUTED_SHARE * savings.recomputed / len(shape.layers))
        frozen, adapter = map(sum, streamed_bytes(shape, work))
        gather = frozen / self.frozen + adapter / self.adapter
        gather += offloaded_bytes(shape, work, savings.offloaded) / _HOST_BYTES_PER_SECOND
        reduce = work.trained_elements * work.value_bytes / self.adapter
        tables = 0 if work.kept.tables else 2 * sum(shape.tables) / self.frozen
        return (
            tables
            + max(forward, gather)
            + max(backward, gather + reduce)
            + _CONTENTION * (2 * gather + reduce)
        )


def _seconds_per_byte(link: Link, partition: Tensor, ranks: Ranks) -> float:
    if not link.needs_transfer(partition, ranks):
        return 0.0
    transfer = link.transfer(partition, ranks)
    return _seconds(lambda: link.wait(*link.start([transfer])), link.device) / transfer.whole.nbytes


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The best of three, since the first also connects the ranks or loads a kernel."""
    synchronize, found = torch.get_device_module(device).synchronize, []
    for _ in range(3):
        synchronize()
        began = time.perf_counter()
        work()
        synchronize()
        found.append(time.perf_counter() - began)
    return min(found)
