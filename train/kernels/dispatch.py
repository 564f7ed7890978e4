"""Which path computes a product on which device."""

import torch

from prep.errors import UserError


def require_fp8(device: torch.device) -> None:
    """Refuse a device that cannot multiply in FP8."""
    device = torch.device(device)
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError(
            "--compute fp8 needs an NVIDIA GPU of compute capability 8.9 or later (L4, RTX 4090, H100), "
            f"and this run is on {device.type}. Leave the option out."
        )
