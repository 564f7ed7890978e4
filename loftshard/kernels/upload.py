"""A table that the host makes in the middle of a pass, as a kernel's argument."""

import numpy as np
import torch
from torch import Tensor


def upload(table: np.ndarray, device: torch.device) -> Tensor:
    """As int32. From pinned memory, so that the host does not wait for the kernels that it has queued."""
    on_host = torch.from_numpy(np.ascontiguousarray(table, dtype=np.int32))
    return on_host if device.type == "cpu" else on_host.pin_memory().to(device, non_blocking=True)
