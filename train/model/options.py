"""How a packed model is to compute."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class ModelOptions:
    device: torch.device
    dtype: torch.dtype  # of the activations, and of the working copy of whatever is trained
    trained: frozenset[str] = frozenset()  # the parameters that training changes, by the manifest's names
    fp8: bool = False
    lora_dropout: float = 0.0
    fuse: bool = True  # False keeps to the general path, which is the reference for the fused one
    trust_remote_code: bool = False
