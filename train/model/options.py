"""How a quantized model is to compute."""

from dataclasses import dataclass
from typing import Any

import torch

from train.kernels.dispatch import require_fp8


@dataclass(frozen=True)
class ModelOptions:
    device: torch.device
    dtype: torch.dtype  # of the activations, and of the working copy of whatever is trained
    trained: frozenset[str] = frozenset()  # the parameters that training changes, by the manifest's names
    fp8: bool = False
    lora_dropout: float = 0.0
    fuse: bool = True  # False keeps to the stock layer, which is the reference for the fused one
    trust_remote_code: bool = False


def model_options(compute: str, device: torch.device, **details: Any) -> ModelOptions:
    """The options that a value of `--compute` means on a device."""
    if compute == "fp8":
        require_fp8(device)
    # Most CPUs multiply bf16 far more slowly than float32.
    wide = compute == "fp32" or (compute == "auto" and device.type == "cpu")
    return ModelOptions(device, torch.float32 if wide else torch.bfloat16, fp8=compute == "fp8", **details)
