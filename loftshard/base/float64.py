"""Sums that need float64, on devices that may lack it: Apple's GPUs, and some of Intel's."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@cache
def has_float64(device: "torch.device") -> bool:
    import torch

    return torch.xpu.get_device_properties(device).has_fp64 if device.type == "xpu" else device.type != "mps"


def in_float64(tensor: "torch.Tensor") -> "torch.Tensor":
    """On the tensor's device; or, if that has no float64, on the host, which then waits for it."""
    return (tensor if has_float64(tensor.device) else tensor.cpu()).double()
