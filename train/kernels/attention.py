"""Causal attention through PyTorch's own operators: FlashAttention over examples of any lengths, or cuDNN.

The public wrappers differ between torch versions, and reach their backward only through autograd.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# From the gradient of attention's output to those of query, key and value.
Gradients = Callable[[Tensor], Sequence[Tensor]]

_CUDNN_LENGTH_MULTIPLE = 1024


def why_not_flash(device: torch.device, dtype: torch.dtype, width: int, value_width: int) -> str | None:
    """None if FlashAttention takes heads of these widths."""
    if device.type != "cuda":
        return "no GPU" if device.type == "cpu" else "not an NVIDIA GPU"
    if dtype is not torch.bfloat16:
        return "FlashAttention needs bf16"
    if not (widest := _widest_head(device)):
        return "FlashAttention is not available on this GPU"
    if width != value_width:
        return "keys and values differ in head size"
    if width % 8 or width > widest:
        return f"the head size {width} is not a multiple of 8 up to {widest}"
    return None


@functools.cache
def _widest_head(device: torch.device) -> int:
    capability = torch.cuda.get_device_capability(device)
    if capability < (8, 0) or not torch.backends.cuda.is_flash_attention_available():
        return 0
    # Consumer GPUs lack the shared memory for the backward pass of wider heads.
    return 256 if capability in ((8, 0), (9, 0), (10, 0)) else 192


def cudnn_applies(query: Tensor, length: int) -> bool:
    """Whether rows of one example each should go to cuDNN, given that FlashAttention could take them.

    On Hopper it is 1.7 times as quick. But it compiles for 0.2 s at each new length, so it gets only the
    round lengths of full rows, never the endless variety of padded ones.
    """
    return length % _CUDNN_LENGTH_MULTIPLE == 0 and query.shape[-1] in (64, 128) and _has_cudnn(query.device)


@functools.cache
def _has_cudnn(device: torch.device) -> bool:
    usable = torch.backends.cudnn.is_available() and torch.backends.cuda.cudnn_sdp_enabled()
    return usable and torch.cuda.get_device_capability(device) == (9, 0)


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    longest: int,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Gradients]:
    """[tokens, heads, width] each, with fewer heads for key and value if they are grouped.

    Autograd can differentiate the output too.
    """
    reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    examples = (cu_seqlens, cu_seqlens, longest, longest, 0.0, True)  # no dropout; causal
    output, logsumexp, seed, offset, _ = torch.ops.aten._flash_attention_forward.default(
        query, key, value, *examples, False, scale=scale, **reach
    )
    return output, lambda d_output: torch.ops.aten._flash_attention_backward.default(
        d_output, query, key, value, output, logsumexp, *examples, seed, offset, scale=scale, **reach
    )


def cudnn_attention(
    query: Tensor, key: Tensor, value: Tensor, rows: int, scale: float
) -> tuple[Tensor, Gradients]:
    """From [tokens, heads, width] each. The output and all gradients are [rows, length, heads, width]."""
    heads = [part.unflatten(0, (rows, -1)).transpose(1, 2) for part in (query, key, value)]
    output, logsumexp, *examples, seed, offset, _ = (
        torch.ops.aten._scaled_dot_product_cudnn_attention.default(*heads, None, True, 0.0, True, scale=scale)
    )

    def gradients(d_output: Tensor) -> list[Tensor]:
        found = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
            d_output.transpose(1, 2),
            *heads,
            output,
            logsumexp,
            seed,
            offset,
            None,
            *examples,
            0.0,
            True,
            scale=scale,
        )
        return [gradient.transpose(1, 2) for gradient in found]

    return output.transpose(1, 2), gradients
