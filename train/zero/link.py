"""All-gather a parameter's partitions in place, on a stream beside compute. Offloaded ones are copied up on the way.

Two rules order the streams, and the host never waits:

1. A gather starts behind all the compute that is queued. So its partition has been updated, and whatever used its
   destination before is over, whether that is a buffer of ours or memory that the allocator has recycled.
2. Compute waits for a gather before it reads or frees the destination, and before it changes the partition.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    """Those over which a parameter is partitioned."""

    size: int
    index: int  # of this rank among them
    group: Any = None  # their process group; None for all ranks


@dataclass(frozen=True)
class Transfer:
    partition: Tensor
    ranks: Ranks
    whole: Tensor  # flat, with room for every rank's partition


class Link:
    def __init__(self, device: torch.device) -> None:
        self.device, self._backend = device, torch.get_device_module(device)
        self._stream = self._backend.Stream(priority=-1)  # or a collective would queue behind every GEMM
        self.gathered_bytes = 0  # so far, counted whole

    def needs_transfer(self, partition: Tensor, ranks: Ranks) -> bool:
        """If not, the partition is the parameter itself."""
        return ranks.size > 1 or partition.device.type != self.device.type

    def transfer(self, partition: Tensor, ranks: Ranks) -> Transfer:
        """Into new memory."""
        return Transfer(
            partition, ranks, partition.new_empty(len(partition) * ranks.size, device=self.device)
        )

    def start(self, *batches: Iterable[Transfer]) -> list[Any]:
        """Start these in order. Returns an event for each batch, to `wait` for."""
        events = []
        self._stream.wait_stream(self._backend.current_stream())
        with self._backend.stream(self._stream):
            for batch in batches:
                for transfer in batch:
                    self._run(transfer)
                events.append(self._stream.record_event())
        return events

    def wait(self, event: Any) -> None:
        self._backend.current_stream().wait_event(event)

    def wait_for_all(self) -> None:
        self._backend.current_stream().wait_stream(self._stream)

    def _run(self, transfer: Transfer) -> None:
        own, ranks, whole = transfer.partition, transfer.ranks, transfer.whole
        if own.is_cpu and not whole.is_cpu:
            own = whole.view(ranks.size, -1)[ranks.index].copy_(own, non_blocking=True)
        if ranks.size > 1:
            dist.all_gather_into_tensor(whole, own, ranks.group)
            self.gathered_bytes += whole.nbytes
