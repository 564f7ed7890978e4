"""Attention for the fused layer: its output, and a function that gives its gradients with no autograd pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from train.kernels.varlen import Gradients, cudnn_applies, cudnn_by_hand, varlen_applies, varlen_by_hand
from train.model.attention import Segments, attend


def attend_by_hand(
    qkv: Sequence[Tensor], rows: int, head_width: int, segments: Segments, scale: float
) -> tuple[Tensor, Gradients]:
    """Inputs, output and all gradients are [tokens, heads * head_width]; all but the inputs are contiguous."""
    tokens = qkv[0].shape[0]
    query, key, value = (part.view(tokens, -1, head_width) for part in qkv)
    longest = max(segments.lengths)
    window = segments.binding_window
    if not varlen_applies(query, value):
        output, gradients = _through_autograd(query, key, value, rows, segments, scale)
    elif len(segments.lengths) == rows and window is None and cudnn_applies(query, longest):
        output, gradients = cudnn_by_hand(query, key, value, rows, scale)
    else:
        output, gradients = varlen_by_hand(query, key, value, segments.boundaries, longest, scale, window)
    shape = output.shape

    def flat_gradients(d_output: Tensor) -> list[Tensor]:
        return [gradient.reshape(tokens, -1).contiguous() for gradient in gradients(d_output.view(shape))]

    return output.reshape(tokens, -1).contiguous(), flat_gradients


def _through_autograd(
    query: Tensor, key: Tensor, value: Tensor, rows: int, segments: Segments, scale: float
) -> tuple[Tensor, Gradients]:
    leaves = [part.detach().requires_grad_() for part in (query, key, value)]
    with torch.enable_grad():
        query, key, value = (leaf.unflatten(0, (rows, -1)).transpose(1, 2) for leaf in leaves)
        output = attend(query, key, value, segments, scale)
    return output.detach(), lambda d_output: torch.autograd.grad(output, leaves, d_output)
