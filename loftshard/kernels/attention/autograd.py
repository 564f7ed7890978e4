"""Any `AttentionKernel` with attention sinks, and under autograd.

A sink is one more score in a head's softmax, with no value. So it scales the output by sigmoid(logsumexp - sink),
and a kernel's own backward is exact when it is given that output and the logsumexp that includes the sink.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from loftshard.kernels.attention import AttentionKernel


def forward_with_sinks(
    kernel: AttentionKernel, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """What `kernel.backward` takes as the output and the logsumexp. `sinks` is [heads]."""
    output, logsumexp = kernel.forward(query, key, value)
    if sinks is None:
        return output, logsumexp
    whole = torch.logaddexp(logsumexp, sinks.detach().view(-1, 1).to(logsumexp.dtype))
    return output.mul_(_by_token((logsumexp - whole).exp_())[..., None]), whole


def _by_token(logsumexp: Tensor) -> Tensor:
    return logsumexp.mT.flatten(0, 1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: AttentionKernel, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        output, logsumexp = forward_with_sinks(kernel, query, key, value, sinks)
        ctx.kernel = kernel
        ctx.save_for_backward(
            query, key, value, output, logsumexp, sinks if ctx.needs_input_grad[4] else None
        )
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        *qkv, output, logsumexp, sinks = ctx.saved_tensors
        d_sinks = None
        if sinks is not None:
            sunk = _by_token((sinks.view(-1, 1) - logsumexp).exp())
            d_sinks = (
                -(sunk * (d_output.to(sunk.dtype) * output).sum(-1)).sum(0).view_as(sinks).to(sinks.dtype)
            )
        return None, *ctx.kernel.backward(d_output.contiguous(), *qkv, output, logsumexp), d_sinks


def attention(
    kernel: AttentionKernel, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None
) -> Tensor:
    return _Attention.apply(kernel, query, key, value, sinks)
