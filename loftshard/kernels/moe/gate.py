"""What lies between an expert's two GEMMs, in one pass each way: the bias, the gate, and the router's weight."""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from loftshard.kernels.launch import Launch
from loftshard.kernels.moe.routing import Routing


@dataclass(frozen=True)
class Gate:
    """g sigmoid(slope g + cubic g³) (u + shift), with g clamped to at most `limit`, and u to ±`limit`.

    The defaults are SwiGLU. The cubic term is that of GELU's tanh approximation.
    """

    slope: float = 1.0
    cubic: float = 0.0
    shift: float = 0.0
    limit: float | None = None
    interleaved: bool = False  # g and u alternate in the first GEMM's output; else they are its two halves

    def __call__(self, gate_up: Tensor) -> Tensor:
        """In plain PyTorch."""
        g, u = (gate_up[..., ::2], gate_up[..., 1::2]) if self.interleaved else gate_up.chunk(2, -1)
        if self.limit is not None:
            g, u = g.clamp(max=self.limit), u.clamp(-self.limit, self.limit)
        return g * torch.sigmoid(self.slope * g + self.cubic * g**3) * (u + self.shift)


@triton.jit
def _load_both(row, start, WIDTH: tl.constexpr, CHUNK: tl.constexpr, INTERLEAVED: tl.constexpr):
    if INTERLEAVED:
        at = 2 * start + tl.arange(0, 2 * CHUNK)
        g, u = tl.split(tl.reshape(tl.load(row + at, at < 2 * WIDTH, other=0.0), (CHUNK, 2)))
    else:
        at = start + tl.arange(0, CHUNK)
        g, u = tl.load(row + at, at < WIDTH, other=0.0), tl.load(row + WIDTH + at, at < WIDTH, other=0.0)
    return g.to(tl.float32), u.to(tl.float32)


@triton.jit
def _store_both(row, g, u, start, WIDTH: tl.constexpr, CHUNK: tl.constexpr, INTERLEAVED: tl.constexpr):
    g, u = g.to(row.dtype.element_ty), u.to(row.dtype.element_ty)
    if INTERLEAVED:
        at = 2 * start + tl.arange(0, 2 * CHUNK)
        tl.store(row + at, tl.interleave(g, u), at < 2 * WIDTH)
    else:
        at = start + tl.arange(0, CHUNK)
        tl.store(row + at, g, at < WIDTH)
        tl.store(row + WIDTH + at, u, at < WIDTH)


@triton.jit
def _expert_gate(
    gate_up, bias, order, chosen, router_weights, inner, d_gate_up, d_router_weights,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, BIASED: tl.constexpr, BACKWARD: tl.constexpr,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, SHIFT: tl.constexpr, LIMIT: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """Writes `inner`. BACKWARD first reads its gradient from there."""
    row = tl.program_id(0).to(tl.int64)
    pair = tl.load(order + row)
    expert = tl.load(chosen + pair).to(tl.int64)
    weight = tl.where(expert < EXPERTS, tl.load(router_weights + pair).to(tl.float32), 0.0)
    bias += tl.minimum(expert, EXPERTS - 1) * (2 * WIDTH)
    total = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, WIDTH, CHUNK):
        column = start + tl.arange(0, CHUNK)
        g, u = _load_both(gate_up + row * (2 * WIDTH), start, WIDTH, CHUNK, INTERLEAVED)
        if BIASED:
            g_bias, u_bias = _load_both(bias, start, WIDTH, CHUNK, INTERLEAVED)
            g, u = g + g_bias, u + u_bias
        if LIMIT is not None:
            g_free, u_free = g <= LIMIT, tl.abs(u) <= LIMIT
            g, u = tl.where(g > LIMIT, LIMIT, g), tl.where(u > LIMIT, LIMIT, tl.where(u < -LIMIT, -LIMIT, u))
        u += SHIFT
        sigmoid = tl.sigmoid(g * (SLOPE + CUBIC * g * g))
        activated = g * sigmoid
        result = activated * u * weight
        if BACKWARD:
            d = tl.load(inner + row * WIDTH + column, column < WIDTH, other=0.0).to(tl.float32)
            total += d * activated * u
            d_g = d * weight * u * (sigmoid + activated * (1 - sigmoid) * (SLOPE + 3 * CUBIC * g * g))
            d_u = d * weight * activated
            if LIMIT is not None:
                d_g, d_u = tl.where(g_free, d_g, 0.0), tl.where(u_free, d_u, 0.0)
            _store_both(d_gate_up + row * (2 * WIDTH), d_g, d_u, start, WIDTH, CHUNK, INTERLEAVED)
            tl.debug_barrier()  # A thread may write columns of `inner` that another one reads.
        tl.store(inner + row * WIDTH + column, result.to(inner.dtype.element_ty), column < WIDTH)
    if BACKWARD:
        d_weight = tl.where(expert < EXPERTS, tl.sum(total, 0), 0.0)
        tl.store(d_router_weights + pair, d_weight.to(d_router_weights.dtype.element_ty))


class WeightedGate:
    """Rows are sorted pairs. `router_weights` is [tokens, k], and `bias` is [experts, 2 * width]."""

    def __init__(self, gate: Gate, experts: int, width: int, biased: bool) -> None:
        self._width, chunk = width, min(triton.next_power_of_2(width), 1024)
        self._forward, self._backward = (
            Launch(
                _expert_gate, EXPERTS=experts, WIDTH=width, CHUNK=chunk, BIASED=biased, BACKWARD=backward,
                SLOPE=gate.slope, CUBIC=gate.cubic, SHIFT=gate.shift, LIMIT=gate.limit, INTERLEAVED=gate.interleaved,
            )
            for backward in (False, True)
        )  # fmt: skip

    def forward(
        self, gate_up: Tensor, bias: Tensor | None, routing: Routing, router_weights: Tensor
    ) -> Tensor:
        inner = gate_up.new_empty((gate_up.shape[0], self._width))
        self._run(self._forward, gate_up, bias, routing, router_weights, inner, inner, router_weights)
        return inner

    def backward(
        self, gate_up: Tensor, bias: Tensor | None, routing: Routing, router_weights: Tensor, d_inner: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `gate_up` and of the router's weights. Forward's output takes the place of `d_inner`."""
        gradients = torch.empty_like(gate_up), torch.empty_like(router_weights)
        self._run(self._backward, gate_up, bias, routing, router_weights, d_inner, *gradients)
        return gradients

    def _run(
        self, launch: Launch, gate_up: Tensor, bias: Tensor | None, routing: Routing, *rest: Tensor
    ) -> None:
        bias = gate_up if bias is None else bias
        launch((gate_up.shape[0], 1, 1), gate_up, bias, routing.order, routing.chosen, *rest)
