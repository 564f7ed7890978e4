"""The fused low-bit GEMM for Hopper, in CUDA, and where it applies. Start at gemm.cu."""

from functools import cache

import torch

from loftshard.base.console import warn
from loftshard.base.errors import first_line
from loftshard.format.layout import MatrixSpec
from loftshard.kernels.dispatch import is_hopper, triton_reads, why_set_aside


def serves(spec: MatrixSpec, device: torch.device, dtype: torch.dtype) -> bool:
    """TMA takes only rows of whole 16 bytes: of x, of y and of the codes. Triton's kernels serve the rest."""
    aligned = spec.rows % 8 == 0 and spec.columns % 8 == 0 and spec.row_bytes % 16 == 0
    return aligned and spec.bits <= 4 and _applies(spec, device, dtype)


def multiplies_integers(spec: MatrixSpec, device: torch.device, dtype: torch.dtype) -> bool:
    return spec.lora_rank % 8 == 0 and _applies(spec, device, dtype)


def takes_lora(spec: MatrixSpec) -> bool:
    return spec.lora_rank > 0 and spec.lora_rank % 8 == 0


def _applies(spec: MatrixSpec, device: torch.device, dtype: torch.dtype) -> bool:
    usable = triton_reads(spec, device) and not why_set_aside("hopper")
    return usable and dtype is torch.bfloat16 and _runs_on(device)


@cache
def _runs_on(device: torch.device) -> bool:
    if not is_hopper(device):
        return False
    try:
        from loftshard.kernels.hopper import nvrtc

        nvrtc.version()
    except Exception as error:
        warn(
            f"NVRTC cannot be loaded ({first_line(error)}), so slower GEMMs are used. It comes with torch's CUDA "
            "wheels, as the packages cuda-bindings and nvidia-cuda-nvrtc."
        )
        return False
    return True
