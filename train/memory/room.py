"""The memory that this rank can use, on its device and on the host, and how much it has used."""

import ctypes
import os
import platform
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil
import torch

from loftshard.base.distributed import World
from loftshard.model.memory_estimate import usable_host_bytes
from train.zero.init import accelerator

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_VIRTUAL_MEMORY_SUPPORTED = 102  # a device attribute, in cuda.h


class Room(NamedTuple):
    """The memory that a rank can use."""

    device_bytes: int
    host_bytes: int  # that it may pin
    on_gpu: bool = True

    @classmethod
    def of(cls, world: World) -> Self:
        return cls(_memory_for_this_rank(world), _host_memory(world), world.device.type != "cpu")


def avoid_fragmentation(world: World) -> None:
    """Have torch's allocator grow its segments, unless the user has set it up. It holds for the whole process.

    Otherwise tensors of many sizes can strand a quarter of a GPU, far more than the estimates allow for.
    It fails under WSL, on an integrated GPU and on some virtual ones, and has not been tried on other makers' GPUs.
    """
    if world.device.type != "cuda" or torch.version.hip or "microsoft" in platform.release().lower():
        return
    given = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & set(os.environ)
    if given or torch.cuda.get_device_properties(world.device).is_integrated:
        return
    supported, driver = ctypes.c_int(), ctypes.CDLL("libcuda.so.1")
    driver.cuDeviceGetAttribute(ctypes.byref(supported), _VIRTUAL_MEMORY_SUPPORTED, world.device.index)
    if supported.value:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def peak_memory_bytes(world: World) -> int:
    """Peak allocated GPU memory or, on CPU, the peak resident set size."""
    if world.device.type != "cpu":
        return int(accelerator().max_memory_allocated())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def spare_memory_bytes(world: World) -> int:
    """What this rank could allocate now."""
    held = 0 if world.device.type == "cpu" else int(accelerator().memory_allocated())
    return _memory_for_this_rank(world) - held


def _host_memory(world: World) -> int:
    """What this rank may pin. A container or a Slurm job is killed at its cgroup's limit, however much is free."""
    free = psutil.virtual_memory().available // world.ranks_per_host
    used = psutil.Process().memory_info().rss
    return usable_host_bytes(
        min([free, *(limit // world.ranks_per_host - used for limit in _cgroup_limits())])
    )


def _cgroup_limits() -> list[int]:
    """The memory limits of this process's cgroup and of those above it, in either version of cgroups."""
    limits = []
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        for group in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents):
            name = "memory.limit_in_bytes" if controller else "memory.max"
            with suppress(OSError, ValueError):  # No such file, or "max".
                limits.append(int((_CGROUPS / controller / group / name).read_text()))
    return limits


def _memory_for_this_rank(world: World) -> int:
    if world.device.type == "cpu":
        # The host's memory is shared with everything else, and running out of it ends in an OOM kill.
        return psutil.virtual_memory().available // (2 * world.ranks_per_device)
    hardware = accelerator()
    # Without pynvml, DeepSpeed's figure for a CUDA device leaves out what other processes hold.
    free = torch.cuda.mem_get_info()[0] if world.device.type == "cuda" else hardware.available_memory()
    return int(free // world.ranks_per_device + hardware.memory_reserved())
