"""Where the ranks meet. On one machine, nothing of ours listens beyond loopback."""

import os
import socket
from datetime import timedelta

import torch.distributed as dist

from train.placement import Placement, loopback_variables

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
    port, leads = int(os.environ["MASTER_PORT"]), placement.process_rank == 0
    listener = socket.create_server((_LOOPBACK[0], port)).detach() if leads else None
    return dist.TCPStore(_LOOPBACK[0], port, placement.world_size, leads, timeout, master_listen_fd=listener)
