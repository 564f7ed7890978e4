"""Import DeepSpeed, choose this rank's device, and join the process group for training."""

import logging
import os
import sys
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from prep.console import warn
from prep.distributed import World
from train.zero.patches import skip_shm_op

# Long enough for rank 0 to write a large checkpoint to a slow disk while the others wait.
_TIMEOUT = timedelta(hours=1)


def import_deepspeed() -> Any:
    """Import DeepSpeed with its logging off, which would go to stdout, and with no need for a C++ compiler."""
    if "deepspeed" not in sys.modules:
        present = torch.accelerator.current_accelerator(check_available=True)
        # Apple's GPUs have no collectives.
        os.environ.setdefault("DS_ACCELERATOR", present.type if present and present.type != "mps" else "cpu")
    logging.getLogger("DeepSpeed").addFilter(_is_error)
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.distributed|deepspeed")
    import deepspeed

    skip_shm_op()
    return deepspeed


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR or bool(os.environ.get("LOFTSHARD_VERBOSE"))


def accelerator() -> Any:
    return import_deepspeed().get_accelerator()


def join_world(world: World, timeout: timedelta = _TIMEOUT) -> World:
    """Return `world` on this rank's device. The process group is made unless the program already has one."""
    deepspeed, hardware = import_deepspeed(), accelerator()
    on_cpu = hardware.device_name() == "cpu"
    count = 1 if on_cpu else hardware.device_count()
    index = world.local_rank % count
    world = world.on_device(hardware.device_name(index), count)
    # DeepSpeed takes its device from this variable.
    os.environ["LOCAL_RANK"] = str(world.local_rank if on_cpu else index)
    hardware.set_device(index)
    if world.shares_accelerator and world.is_main:
        warn(
            f"{world.local_world_size} ranks share {count} GPU(s), which is slow. "
            f"For one rank on each, reshard with `prep pack --from SHARDS --world-size {count}`."
        )
    backend = "gloo" if on_cpu or world.shares_accelerator else hardware.communication_backend_name()
    if not dist.is_initialized():
        world.init_process_group(backend, timeout)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False)
    return world


def leave_world(world: World) -> None:
    world.barrier()  # A rank that left early would look like a dead one.
    dist.destroy_process_group()
