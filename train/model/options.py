"""How a quantized model is to compute."""

from dataclasses import dataclass
from typing import Any

import torch

from train.kernels.dispatch import EIGHT_BIT, EightBit, require_eight_bit


@dataclass(frozen=True)
class ModelOptions:
    device: torch.device
    dtype: torch.dtype  # of the activations, and of the working copy of whatever is trained
    trained: frozenset[str] = frozenset()  # the parameters that training changes, by the manifest's names
    eight_bit: EightBit | None = None
    lora_dropout: float = 0.0
    fuse: bool = True  # False keeps to the stock layer, which is the reference for the fused one
    trust_remote_code: bool = False


def model_options(compute: str, device: torch.device, **details: Any) -> ModelOptions:
    """The options that a value of `--compute` means on a device."""
    if eight_bit := EIGHT_BIT.get(compute):
        require_eight_bit(eight_bit, device)
    # Most CPUs multiply bf16 far more slowly than float32.
    wide = compute == "fp32" or (compute != "bf16" and device.type == "cpu")
    return ModelOptions(device, torch.float32 if wide else torch.bfloat16, eight_bit=eight_bit, **details)
