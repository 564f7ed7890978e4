"""Causal attention over examples of different lengths in one call, through PyTorch's FlashAttention."""

import functools

import torch
from torch import Tensor


def varlen_applies(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype is torch.bfloat16
        and width == value.shape[-1]
        and width % 8 == 0
        and width <= _widest_head(query.device)
    )


@functools.cache
def _widest_head(device: torch.device) -> int:
    capability = torch.cuda.get_device_capability(device)
    if capability < (8, 0) or not torch.backends.cuda.is_flash_attention_available():
        return 0
    # Consumer cards lack the shared memory for the backward pass of wider heads.
    return 256 if capability in ((8, 0), (9, 0), (10, 0)) else 192


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    boundaries: Tensor,
    longest: int,
    scale: float,
    window: int | None,
) -> Tensor:
    """[tokens, heads, width] each, with fewer heads for key and value if they are grouped.

    `torch.nn.attention.varlen` wraps this same operator, but its arguments differ between torch versions.
    """
    reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    return torch.ops.aten._flash_attention_forward(
        query, key, value, boundaries, boundaries, longest, longest, 0.0, True, False, scale=scale, **reach
    )[0]
