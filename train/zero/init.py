"""Import DeepSpeed, choose this rank's device, and join the process group for training."""

import logging
import os
import socket
import sys
import warnings
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from loftshard.base.console import warn
from loftshard.base.distributed import World
from loftshard.base.errors import UserError
from train.zero.patches import skip_shm_op

# Long enough for rank 0 to write a large checkpoint to a slow disk while the others wait.
COLLECTIVE_TIMEOUT = timedelta(hours=1)


def collective_timeout(watchdog_seconds: float) -> timedelta:
    """The watchdog names the rank, so it must come before the collectives' own timeout."""
    return max(timedelta(seconds=2 * watchdog_seconds), COLLECTIVE_TIMEOUT)


def import_deepspeed() -> Any:
    """Import DeepSpeed with its logging off, which would go to stdout, and with no need for a C++ compiler."""
    if "deepspeed" not in sys.modules:
        os.environ["DS_ACCELERATOR"] = _device_type()
    logging.getLogger("DeepSpeed").addFilter(_is_error)
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.distributed|deepspeed")
    import deepspeed

    skip_shm_op()
    return deepspeed


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR or bool(os.environ.get("LOFTSHARD_VERBOSE"))


def accelerator() -> Any:
    return import_deepspeed().get_accelerator()


def _device_type() -> str:
    if "deepspeed" in sys.modules:
        return str(accelerator().device_name())
    present = torch.accelerator.current_accelerator(check_available=True)
    # Apple's GPUs have no collectives.
    return os.environ.get("DS_ACCELERATOR") or (present.type if present and present.type != "mps" else "cpu")


def device_count() -> int:
    """Of the GPUs that ranks would run on."""
    return 0 if _device_type() == "cpu" else torch.accelerator.device_count()


def choose_device(world: World) -> World:
    """Return `world` on this rank's device, and make that the current one. This does not import DeepSpeed."""
    kind = _device_type()
    if kind == "cpu":
        return world
    index = world.local_rank % torch.accelerator.device_count()
    torch.accelerator.set_device_index(index)
    return replace(world, device_name=f"{kind}:{index}")


def join_world(world: World, store: Any = None, timeout: timedelta = COLLECTIVE_TIMEOUT) -> World:
    """Return `world` on this rank's device. The process group is made unless the program already has one."""
    deepspeed, world = import_deepspeed(), choose_device(world)
    # DeepSpeed takes its device from this variable.
    os.environ["LOCAL_RANK"] = str(world.local_rank if world.device.type == "cpu" else world.device.index)
    os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)  # DeepSpeed asserts that this is the same.
    if dist.is_initialized():
        world = replace(world, backend=str(dist.get_backend()))
    else:
        store = world.open_store(timeout) if store is None else store
        store.set_timeout(timeout)
        world = agree_on_backend(world, world.exchange(store, "device", _describe_device(world.device)))
        world.init_process_group(store, timeout)
    deepspeed.init_distributed(world.backend, auto_mpi_discovery=False)
    return world


def _describe_device(device: torch.device) -> dict[str, str | None]:
    """A count of GPUs cannot tell whether ranks share one: a scheduler may show each rank only its own."""
    uuid = (
        None if device.type == "cpu" else torch.get_device_module(device).get_device_properties(device).uuid
    )
    return {
        "type": device.type,
        "id": f"{socket.gethostname()}/{uuid}",
        "nccl_host": os.environ.get(
            "NCCL_HOSTID"
        ),  # NCCL takes ranks that differ in this for separate machines.
    }


def agree_on_backend(world: World, devices: list[dict[str, str | None]]) -> World:
    """Every rank chooses from the same list of all their devices, so that machines cannot disagree and hang."""
    types = [device["type"] for device in devices]
    if odd := next((r for r, kind in enumerate(types) if kind != types[0]), None):
        raise UserError(
            f"Rank 0 runs on {types[0]}, and rank {odd} on {types[odd]}. Check that each machine's GPUs are "
            "visible to it, with `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        )
    ids = [device["id"] for device in devices]
    hosts = [str(each).partition("/")[0] for each in ids]
    own = world.process_rank
    world = replace(world, ranks_per_device=ids.count(ids[own]), ranks_per_host=hosts.count(hosts[own]))
    if types[0] == "cpu":
        return world
    gpus = len({(device["id"], device["nccl_host"]) for device in devices})
    if gpus == world.world_size:
        return replace(world, backend=dist.get_default_backend_for_device(str(types[0])))
    if world.is_main:
        warn(
            f"{world.world_size} ranks share {gpus} GPU(s), which is slow. "
            f"Start one rank for each, as with `train --world-size {gpus}`."
        )
    return world


def leave_world(world: World) -> None:
    world.barrier()  # A rank that left early would look like a dead one.
    dist.destroy_process_group()
