"""What a launcher's environment says of this process. torchrun, DeepSpeed, Slurm and `train` all use it."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

from prep.errors import UserError

# Set by our own launcher: a private folder for the ranks' rendezvous and their last words.
LAUNCH_FOLDER_VARIABLE = "LOFTSHARD_LAUNCH_FOLDER"


@dataclass(frozen=True)
class Placement:
    process_rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1  # the ranks on this machine
    launch_folder: Path | None = None


def loopback_variables() -> dict[str, str]:
    """These keep gloo and NCCL on this machine's loopback interface."""
    name = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}


def placement_from_environment() -> Placement | None:
    """None unless a launcher has made this process one rank of a job."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    process_rank, world_size = _number(0, "RANK"), _number(1, "WORLD_SIZE")
    if not 0 <= process_rank < world_size:
        raise UserError(f"RANK is {process_rank} but WORLD_SIZE is {world_size}. Mend them, or unset both.")
    folder = os.environ.get(LAUNCH_FOLDER_VARIABLE)
    if world_size > 1 and not folder and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UserError(
            "RANK and WORLD_SIZE are set, but MASTER_ADDR or MASTER_PORT is not. "
            "Set them too, or unset RANK and WORLD_SIZE to let `train` start its own ranks."
        )
    local_rank = _number(process_rank, "LOCAL_RANK", "SLURM_LOCALID")
    local_size = _number(1, "LOCAL_WORLD_SIZE", "LOCAL_SIZE")
    return Placement(process_rank, world_size, local_rank, local_size, Path(folder) if folder else None)


def _number(default: int, *names: str) -> int:
    for name in names:
        if name in os.environ:
            try:
                return int(os.environ[name])
            except ValueError:
                raise UserError(
                    f"{name} is {os.environ[name]!r}, not a number. Mend it, or unset it."
                ) from None
    return default
