"""This process's place among the ranks, its device, and the few collectives that we call ourselves.

Where the ranks meet. On one machine, nothing of ours listens beyond loopback.
"""

import json
import logging
import os
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from prep.console import warn
from prep.errors import UserError, explain_os_errors
from train.launcher.failure import PeerError
from train.launcher.placement import Placement, loopback_variables

_LOOPBACK = ("127.0.0.1", "localhost")


def open_store(placement: Placement, timeout: timedelta) -> dist.Store | None:
    """None leaves it to torch, which reads MASTER_ADDR and MASTER_PORT."""
    local = os.environ.get("MASTER_ADDR") in _LOOPBACK
    if local or placement.local_size == placement.world_size:
        for name, value in loopback_variables().items():
            os.environ.setdefault(name, value)
    if placement.launch_folder:
        return dist.FileStore(str(placement.launch_folder / "store"), placement.world_size)
    if placement.world_size == 1:
        return dist.HashStore()
    if not local or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun has its own server
        return None
    # Left to itself, torch's server listens on every interface, whatever the address.
    port, is_main = int(os.environ["MASTER_PORT"]), placement.process_rank == 0
    listener = socket.create_server((_LOOPBACK[0], port)).detach() if is_main else None
    return dist.TCPStore(
        _LOOPBACK[0], port, placement.world_size, is_main, timeout, master_listen_fd=listener
    )


# Long enough for the first rank to write a large checkpoint to a slow disk while the others wait.
_TIMEOUT = timedelta(hours=1)


@dataclass(frozen=True)
class World:
    process_rank: int
    world_size: int
    device: torch.device
    ranks_per_device: int = 1

    @property
    def is_main(self) -> bool:
        """The first rank alone speaks, and reads and writes the run folder."""
        return self.process_rank == 0

    @property
    def shares_accelerator(self) -> bool:
        return self.ranks_per_device > 1 and self.device.type != "cpu"

    def sum(self, *values: Tensor | float) -> list[float]:
        """Each value summed over the ranks."""
        total = torch.stack(
            [torch.as_tensor(value, dtype=torch.float64, device=self.device) for value in values]
        )
        if self.world_size > 1:
            dist.all_reduce(total)
        return total.tolist()

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """In place, and as bytes, so that no value is ever interpreted."""
        if self.world_size > 1:
            dist.broadcast(tensor.view(torch.uint8), source)

    def from_main(self, value: Any) -> Any:
        return self.from_rank(0, value)

    def from_rank(self, source: int, value: Any) -> Any:
        """One rank's value, sent as JSON."""
        text = json.dumps(value).encode() if self.process_rank == source else b""
        buffer = torch.zeros(int(self.sum(len(text))[0]), dtype=torch.uint8, device=self.device)
        if text:
            buffer.copy_(torch.frombuffer(bytearray(text), dtype=torch.uint8))
        self.broadcast(buffer, source)
        return json.loads(buffer.cpu().numpy().tobytes())

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """A user's error on any rank ends the block on all of them, so that none waits for another."""
        failure = None
        try:
            with explain_os_errors():
                yield
        except UserError as error:
            failure = error
        failed = self.sum(*(failure is not None and r == self.process_rank for r in range(self.world_size)))
        if any(failed):
            source = failed.index(1)
            message = self.from_rank(source, str(failure))
            raise failure or PeerError(f"Rank {source} stopped the job: {message}")


def import_deepspeed() -> Any:
    """Import DeepSpeed without its chatter, which would go to stdout, and without its need for a compiler."""
    if "deepspeed" not in sys.modules:
        present = torch.accelerator.current_accelerator(check_available=True)
        # Apple's GPUs have no collectives.
        os.environ.setdefault("DS_ACCELERATOR", present.type if present and present.type != "mps" else "cpu")
    logging.getLogger("DeepSpeed").addFilter(_is_error)
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.distributed|deepspeed")
    import deepspeed.comm.torch

    # On CPU, joining a group would otherwise compile an operator that only inference uses.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # type: ignore[attr-defined]
    return deepspeed


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR or bool(os.environ.get("LOFTSHARD_VERBOSE"))


def accelerator() -> Any:
    return import_deepspeed().get_accelerator()


def join_world(placement: Placement, timeout: timedelta = _TIMEOUT) -> World:
    """Choose this rank's device and join the process group, unless the program has already joined one."""
    deepspeed, hardware = import_deepspeed(), accelerator()
    on_cpu = hardware.device_name() == "cpu"
    count = 1 if on_cpu else hardware.device_count()
    index = placement.local_rank % count
    device = torch.device(hardware.device_name(index))
    world = World(placement.process_rank, placement.world_size, device, -(-placement.local_size // count))
    os.environ["LOCAL_RANK"] = str(placement.local_rank if on_cpu else index)  # DeepSpeed's choice of device
    hardware.set_device(index)
    if world.shares_accelerator and world.is_main:
        warn(
            f"{placement.local_size} ranks share {count} GPU(s), which is slow. "
            f"For one rank on each, reshard with `prep pack --from SHARDS --world-size {count}`."
        )
    backend = "gloo" if on_cpu or world.shares_accelerator else hardware.communication_backend_name()
    if not dist.is_initialized():
        dist.init_process_group(
            backend,
            store=open_store(placement, timeout),
            rank=world.process_rank,
            world_size=world.world_size,
            timeout=timeout,
            device_id=None if backend == "gloo" else device,
        )
    deepspeed.init_distributed(backend, auto_mpi_discovery=False)
    return world


def leave_world(world: World) -> None:
    world.sum(0)  # A rank that left early would look like a dead one.
    dist.destroy_process_group()
