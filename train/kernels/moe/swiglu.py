"""silu(gate) * up * router_weight in one pass each way, with one router weight for each pair."""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from train.kernels.launch import Launch
from train.kernels.swiglu import swiglu_derivative

_CHUNK = 1024


@triton.jit
def _gate_forward(gate_up, router_weights, out, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    pair = tl.program_id(0).to(tl.int64)
    router_weight = tl.load(router_weights + pair).to(tl.float32)
    for start in range(0, WIDTH, CHUNK):
        column = start + tl.arange(0, CHUNK)
        live, at = column < WIDTH, pair * (2 * WIDTH) + column
        g = tl.load(gate_up + at, live, other=0.0).to(tl.float32)
        u = tl.load(gate_up + at + WIDTH, live, other=0.0).to(tl.float32)
        tl.store(
            out + pair * WIDTH + column,
            (g * tl.sigmoid(g) * u * router_weight).to(out.dtype.element_ty),
            live,
        )


@triton.jit
def _gate_backward(
    gate_up, router_weights, d_out, d_gate_up, d_router_weights, WIDTH: tl.constexpr, CHUNK: tl.constexpr
):
    pair = tl.program_id(0).to(tl.int64)
    router_weight = tl.load(router_weights + pair).to(tl.float32)
    total = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, WIDTH, CHUNK):
        column = start + tl.arange(0, CHUNK)
        live, at = column < WIDTH, pair * (2 * WIDTH) + column
        g = tl.load(gate_up + at, live, other=0.0).to(tl.float32)
        u = tl.load(gate_up + at + WIDTH, live, other=0.0).to(tl.float32)
        d = tl.load(d_out + pair * WIDTH + column, live, other=0.0).to(tl.float32)
        d_gate, d_up, silu = swiglu_derivative(g, u, d * router_weight)
        total += d * silu * u
        tl.store(d_gate_up + at, d_gate.to(d_gate_up.dtype.element_ty), live)
        tl.store(d_gate_up + at + WIDTH, d_up.to(d_gate_up.dtype.element_ty), live)
    tl.store(d_router_weights + pair, tl.sum(total, 0).to(d_router_weights.dtype.element_ty))


@cache
def _launches(width: int, device: torch.device, *dtypes: torch.dtype) -> list[Launch]:
    return [Launch(kernel, WIDTH=width, CHUNK=_CHUNK) for kernel in (_gate_forward, _gate_backward)]


class _WeightedSwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, router_weights: Tensor) -> Tensor:
        pairs, width = gate_up.shape[0], gate_up.shape[1] // 2
        forward, ctx.launch = _launches(width, gate_up.device, gate_up.dtype, router_weights.dtype)
        ctx.save_for_backward(gate_up, router_weights)
        out = gate_up.new_empty((pairs, width))
        forward((pairs, 1, 1), gate_up, router_weights, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
        gate_up, router_weights = ctx.saved_tensors
        gradients = torch.empty_like(gate_up), torch.empty_like(router_weights)
        ctx.launch((gate_up.shape[0], 1, 1), gate_up, router_weights, d_out.contiguous(), *gradients)
        return gradients


def weighted_swiglu(gate_up: Tensor, router_weights: Tensor) -> Tensor:
    """Contiguous [pairs, 2 * width], the gate first, and [pairs] -> [pairs, width]."""
    return _WeightedSwiGlu.apply(gate_up, router_weights)
