"""The processes that share stage one under torchrun, each with its own device. Usually there is one."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as distributed

from prep.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Team:
    device: torch.device
    process_rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.process_rank == 0

    def owns(self, index: int) -> bool:
        return index % self.world_size == self.process_rank

    def gather(self, value: Result) -> list[Result]:
        """Every process's value. All wait here for the last."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        try:
            distributed.all_gather_object(values, value)
        except RuntimeError as error:
            raise UserError(
                "Another process of this job has stopped. See its message, then run again."
            ) from error
        return values

    def from_main(self, compute: Callable[[], Result]) -> Result:
        values: list[Any] = self.gather(compute() if self.is_main else None)
        return values[0]

    def map(self, compute: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Deal the items out. Every process gets all the results."""
        shares = self.gather([compute(item) for index, item in enumerate(items) if self.owns(index)])
        return [shares[index % self.world_size][index // self.world_size] for index in range(len(items))]


def launched_as() -> tuple[int, int]:
    """This process's rank, and the world size, as torchrun sets them."""
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


@contextmanager
def joined_team() -> Iterator[Team]:
    process_rank, world_size = launched_as()
    team = Team(_device(), process_rank, world_size)
    if world_size == 1 or distributed.is_initialized():
        yield team
        return
    if os.environ.get("LOCAL_WORLD_SIZE") == str(world_size):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # Only results travel, from CPU to CPU. One process may wait for hours while another reads or fits.
    distributed.init_process_group("gloo", timeout=timedelta(days=7))
    try:
        yield team
    finally:
        distributed.destroy_process_group()


def _device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps":  # Apple's has no float64.
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count()
    torch.accelerator.set_device_index(index)
    return torch.device(accelerator.type, index)
