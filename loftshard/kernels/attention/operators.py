"""PyTorch's own attention operators: FlashAttention over examples of any lengths, and cuDNN.

The public wrappers differ between torch versions, hide the logsumexp, and reach their backward only through autograd.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from loftshard.kernels.target import target_of

USUAL_WIDTHS = (64, 128, 256)
_CUDNN_LENGTH_MULTIPLE = 1024
_CUDNN_ANY_LENGTH_FROM = 2**16
_CUDNN_LEAST_WORK = 2**33  # the queries' elements times the length: two rows of 1,024 in Llama-3-8B


def flash_takes(device: torch.device, dtype: torch.dtype, width: int, value_width: int) -> bool:
    usual = dtype is torch.bfloat16 and width == value_width and width % 8 == 0
    fits = width <= target_of(device).widest_flash_head
    return usual and fits and torch.backends.cuda.is_flash_attention_available()


def cudnn_applies(query: Tensor, length: int) -> bool:
    """Whether rows of one example each should go to cuDNN.

    On Hopper it is 1.7 times as quick as FlashAttention. But it compiles for 0.2 s at each new length, so it
    gets only the round lengths of full rows, never the endless variety of padded ones; and any length
    at which attention takes far longer than that. A call also costs the host over 0.1 ms, which is more than it
    saves the GPU in a small pass.
    """
    worth_compiling = length % _CUDNN_LENGTH_MULTIPLE == 0 or length >= _CUDNN_ANY_LENGTH_FROM
    worth_calling = query.numel() * length >= _CUDNN_LEAST_WORK
    return worth_compiling and worth_calling and query.shape[2] in USUAL_WIDTHS and _has_cudnn(query.device)


@functools.cache
def _has_cudnn(device: torch.device) -> bool:
    usable = torch.backends.cudnn.is_available() and torch.backends.cuda.cudnn_sdp_enabled()
    return usable and "cudnn" in target_of(device).attention


class FlashOperator:
    def __init__(self, cu_seqlens: Tensor, longest: int, window: int | None, scale: float) -> None:
        self._examples = (cu_seqlens, cu_seqlens, longest, longest, 0.0, True)  # no dropout; causal
        reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
        self._details = {"scale": scale, **reach}

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, logsumexp, *self._random_state, _ = torch.ops.aten._flash_attention_forward.default(
            query, key, value, *self._examples, False, **self._details
        )
        return output, logsumexp[None]

    def backward(
        self, d_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor
    ) -> Sequence[Tensor]:
        tensors = d_output, query, key, value, output, logsumexp[0]
        return torch.ops.aten._flash_attention_backward.default(
            *tensors, *self._examples, *self._random_state, **self._details
        )


class CudnnOperator:
    """For `rows` examples of one length."""

    def __init__(self, rows: int, scale: float) -> None:
        self._rows, self._scale = rows, scale

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, logsumexp, *self._examples, seed, offset, _ = (
            torch.ops.aten._scaled_dot_product_cudnn_attention.default(
                *self._by_row(query, key, value), None, True, 0.0, True, scale=self._scale
            )
        )
        self._random_state, self._logsumexp_shape = (seed, offset), logsumexp.shape
        return output.transpose(1, 2).flatten(0, 1), logsumexp.view(output.shape[:3])

    def backward(
        self, d_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor
    ) -> Sequence[Tensor]:
        tensors = *self._by_row(d_output, query, key, value, output), logsumexp.view(self._logsumexp_shape)
        found = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
            *tensors, *self._random_state, None, *self._examples, 0.0, True, scale=self._scale
        )
        return [gradient.transpose(1, 2).flatten(0, 1) for gradient in found]

    def _by_row(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor.view(self._rows, -1, *tensor.shape[1:]).transpose(1, 2) for tensor in tensors]
