"""One rank of many: of a real job under torchrun, or rank 0 of a simulated one on a single GPU.

In the simulation, the trainer and ZeRO-3 are real and hold what rank 0 would. Each all-gather and reduce-scatter is
a kernel that writes the whole result from this rank's share, and that occupies 16 multiprocessors for as long as a
ring would take. So host time, memory, copies and overlap are real. NCCL itself, its buffers, waiting for slower
ranks, and the ranks' competition for the host's cores and memory are left out.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from loftshard.base.distributed import World
from loftshard.format.layout import partition_size
from tests.support.random_shards import WEIGHT_SIZE, DrawnShard, random_ordinary
from train.trainer import Trainer
from train.zero.init import join_world

_MULTIPROCESSORS = 16
_LATENCY_SECONDS = 20e-6
_ROW_SCALE_EXPONENT = 109  # as float32 stores it. It gives weights of about `WEIGHT_SIZE`.


class DrawnShare(DrawnShard):
    """Draws only the share of `world`'s rank, such that any shares side by side make a valid parameter."""

    world = World()

    def partitions(self) -> Iterator[tuple[str, Tensor]]:
        self.before_loading()
        world, quantized = self.world, any(matrix.quantized for matrix in self.manifest.matrices)
        generator = torch.Generator(world.device).manual_seed(world.process_rank)
        for spec in self.manifest.parameters:
            size = partition_size(spec.elements, world.world_size)
            if spec.name.endswith(".packed") and quantized:  # Any word of it can serve as a row's scale.
                words = torch.empty(size // 2 + 1, dtype=torch.int32, device=world.device)
                words.random_(-(2**31), 2**31, generator=generator)
                words.bitwise_and_(~(0xFF << 23)).bitwise_or_(_ROW_SCALE_EXPONENT << 23)
                yield spec.name, words.view(torch.bfloat16)[world.process_rank * size % 2 :][:size].clone()
            else:
                gain = len(spec.shape) == 1 and spec.name.endswith("weight")
                yield spec.name, random_ordinary("weight" * gain, (size,), generator).clone()


@dataclass(frozen=True)
class SimulatedWorld(World):
    def each(self, value: float) -> list[float]:
        """The absent ranks are like this one."""
        return [float(value)] * self.world_size


def join_simulated(world_size: int, bytes_per_second: float) -> World:
    """For the rest of this process. `bytes_per_second` is the bus bandwidth, as nccl-tests reports it."""
    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    link = _SimulatedLink(bytes_per_second)
    patch.multiple(
        dist, all_gather_into_tensor=link.all_gather, reduce_scatter_tensor=link.reduce_scatter
    ).start()
    patch("train.trainer._untrained_rows", lambda *_: {}).start()  # It would read the absent ranks' rows.
    return join_world(SimulatedWorld(0, world_size, 0, world_size))


def redraw_routers(trainer: Trainer) -> None:
    """Gathered from copies of one share, they would score experts alike, and leave some with no tokens."""
    for layer in trainer.model.layers:
        for parameter in layer.parameters:
            if parameter.ndim == 2 and not parameter.requires_grad:
                parameter.data.normal_(std=WEIGHT_SIZE)


class _SimulatedLink:
    """Like NCCL, it runs a collective on the caller's stream, and one at a time."""

    def __init__(self, bytes_per_second: float) -> None:
        self._bytes_per_second = bytes_per_second
        self._last = torch.cuda.Event() if torch.cuda.is_available() else None

    def all_gather(self, output_tensor: Tensor, input_tensor: Tensor, group: Any = None, **_: Any) -> Any:
        return self._run(input_tensor, output_tensor, output_tensor.numel() // input_tensor.numel())

    def reduce_scatter(self, output: Tensor, input: Tensor, **_: Any) -> Any:
        return self._run(input.view(-1)[: output.numel()], output, input.numel() // output.numel())

    def wait(self) -> None:
        """For a caller that asked for a handle."""

    def _run(self, share: Tensor, result: Tensor, ranks: int) -> Any:
        share, result = (each.detach().view(-1).view(torch.int16) for each in (share, result))
        if self._last is None:
            result.view(-1, len(share)).copy_(share.clone())
            return self
        microseconds = round(1e6 * (_LATENCY_SECONDS + share.nbytes * (ranks - 1) / self._bytes_per_second))
        stream = torch.cuda.current_stream()
        self._last.wait(stream)
        copies = len(result) // len(share)
        _ring[(_MULTIPROCESSORS,)](share, result, len(share), copies, microseconds, BLOCK=2**15, num_warps=16)
        self._last.record(stream)
        return self


@triton.jit(do_not_specialize=["copies", "microseconds"])
def _ring(share, result, size, copies, microseconds, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    end = tl.extra.cuda.globaltimer() + microseconds.to(tl.int64) * 1000
    for start in range(tl.program_id(0) * BLOCK, size, tl.num_programs(0) * BLOCK):
        places = start + tl.arange(0, BLOCK)
        values = tl.load(share + places, places < size)
        for copy in range(copies):
            tl.store(result + tl.cast(copy, tl.int64) * size + places, values, places < size)
    while tl.extra.cuda.globaltimer() < end:
        pass
