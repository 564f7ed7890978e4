"""Where the Triton kernels apply. Everywhere else the same GEMMs run in plain PyTorch."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, TypeVar

import torch

from loftshard.base.console import warn
from loftshard.base.errors import UserError, first_line
from loftshard.format.layout import BLOCK_SIZE, MatrixSpec
from loftshard.kernels.target import target_of

EightBit = Literal["fp8", "int8"]  # the types that the frozen GEMMs can run in, instead of bf16
EIGHT_BIT: dict[str, EightBit] = {"fp8": "fp8", "int8": "int8"}


# The fused GEMM for Hopper; and all of our kernels, which all need Triton.
KernelSet = Literal["hopper", "triton"]
_set_aside: dict[KernelSet, str] = {}
_choices: list[Any] = []
_Function = TypeVar("_Function", bound=Callable[..., Any])


def set_aside(kernels: KernelSet, reason: str) -> None:
    """From now on, this process chooses other kernels. Those that a model already holds stay in use."""
    _set_aside[kernels] = reason
    forget_choices()


def forget_choices() -> None:
    for choice in _choices:
        choice.cache_clear()


def why_set_aside(kernels: KernelSet) -> str | None:
    return _set_aside.get(kernels)


def kernels_set_aside() -> frozenset[KernelSet]:
    return frozenset(_set_aside)


def cached_choice(function: _Function) -> _Function:
    """`functools.cache`, for a function that chooses kernels. It forgets its choices when any are set aside."""
    _choices.append(cache(function))
    return _choices[-1]


@cached_choice
def why_not_triton(device: torch.device) -> str | None:
    """None on the GPUs that target.py admits, and on the CPU under Triton's interpreter."""
    if reason := why_set_aside("triton"):
        return reason
    if device.type == "cpu":
        return None if os.environ.get("TRITON_INTERPRET") == "1" else "no GPU"
    if reason := target_of(device).unsupported:
        return reason
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # The first time, this builds a small C module.
    except Exception as error:
        warn(
            f"Triton cannot run here ({error}), so the much slower PyTorch path is used. "
            "It needs the triton package, a C compiler and Python's headers."
        )
        return f"Triton raised {type(error).__name__}: {first_line(error)}"
    return None


def triton_runs_on(device: torch.device) -> bool:
    return why_not_triton(device) is None


def is_hopper(device: torch.device) -> bool:
    return target_of(device).hopper


def triton_reads(spec: MatrixSpec, device: torch.device) -> bool:
    """Whether the low-bit kernels serve this matrix on this device."""
    return spec.quantized and spec.block_size == BLOCK_SIZE and triton_runs_on(device)


def tensor_cores_take(dtype: torch.dtype, device: torch.device) -> bool:
    """A GPU would round float32 operands to TF32 in `tl.dot`. The interpreter does not."""
    return dtype.itemsize == 2 or device.type == "cpu"


def require_eight_bit(kind: EightBit, device: torch.device) -> None:
    """Refuse a device that cannot multiply in that type."""
    device = torch.device(device)
    if kind == "int8" and triton_runs_on(device):
        return
    needed, examples = ("8.9", "L40, RTX 4090, H100") if kind == "fp8" else ("8.0", "A100, RTX 3090, H100")
    if device.type == "cpu" or kind not in target_of(device).eight_bit:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"the {device.type.upper()}"
        raise UserError(
            f"--compute {kind} needs an NVIDIA GPU of compute capability {needed} or later "
            f"({examples}), and this run is on {name}. Leave the option out."
        )
    if not triton_runs_on(device):
        raise UserError(
            f"--compute {kind} needs Triton, which cannot run here. Install it, or leave the option out."
        )
