"""Stacked low-bit experts and their LoRA factors as one autograd function.

A token that is sent to k experts makes k pairs. The pairs are sorted by expert, so each expert multiplies
one run of rows. No shape depends on the routing, and on a card nothing about it is read by the host.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from prep.format.layout import MatrixSpec
from prep.format.matrix import PackedMatrix, view_matrix
from train.kernels.dispatch import tensor_cores_take, triton_reads, triton_runs_on
from train.kernels.linear.torch_path import dequantize_portable

# A second, narrow product to add to a wide one: its input [pairs, lora_rank] and its [experts, outputs, lora_rank].
Addend = tuple[Tensor, Tensor]


class Routing:
    """The sorted pairs of `chosen` [tokens, k], which holds each token's experts."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        self.experts, self.order = chosen.flatten().sort(stable=True)
        self.tokens = self.order // chosen.shape[1]
        every = torch.arange(max(chosen.numel(), experts + 1), device=chosen.device)
        # [tokens, k]: where each pair went
        self.places = torch.empty_like(self.order).scatter_(0, self.order, every).view(chosen.shape)
        # int32 [experts + 1]: expert e has the rows from bounds[e] to bounds[e + 1]
        self.bounds = torch.searchsorted(self.experts, every[: experts + 1], out_int32=True)

    @cached_property
    def runs(self) -> list[tuple[int, slice]]:
        """Each expert that has pairs, with its rows. This waits for the device."""
        bounds = self.bounds.tolist()
        return [(e, slice(*bounds[e : e + 2])) for e in range(len(bounds) - 1) if bounds[e] < bounds[e + 1]]

    def spread(self, x: Tensor) -> Tensor:
        """[tokens, width] -> [pairs, width]."""
        return _Move.apply(x, self, True)

    def collect(self, rows: Tensor) -> Tensor:
        """[pairs, width] -> [tokens, width], the sum of each token's rows."""
        return _Move.apply(rows, self, False)


class _Move(torch.autograd.Function):
    """Each direction is the other's gradient. Autograd's own would add atomically, in bf16 and in any order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, routing: Routing, spreading: bool) -> Tensor:
        ctx.routing, ctx.spreading = routing, spreading
        if spreading:
            return x.index_select(0, routing.tokens)
        return x.index_select(0, routing.places.flatten()).unflatten(0, routing.places.shape).sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Move.apply(gradient, ctx.routing, not ctx.spreading), None, None


class Products(Protocol):
    """Products in which each run of rows meets its own expert. Activations are contiguous [pairs, width]."""

    def multiply(self, x: Tensor, weights: Tensor, routing: Routing, addend: Addend | None = None) -> Tensor:
        """x Wᵀ, for `weights` [experts, outputs, depth] of any strides."""

    def multiply_packed(
        self, x: Tensor, packed: Tensor, backward: bool, routing: Routing, addend: Addend | None
    ) -> Tensor:
        """x Qᵀ, or x Q for backward."""

    def outer(self, left: Tensor, right: Tensor, routing: Routing) -> Tensor:
        """leftᵀ right over each expert's rows, stacked. It is zero for an expert with none."""


@dataclass(frozen=True)
class LoopedProducts:
    """Plain PyTorch. Only the experts that have pairs are dequantized, one at a time."""

    spec: MatrixSpec

    def multiply(self, x: Tensor, weights: Tensor, routing: Routing, addend: Addend | None = None) -> Tensor:
        y = x.new_empty((len(x), weights.shape[1]))
        for expert, rows in routing.runs:
            torch.mm(x[rows], weights[expert].T, out=y[rows])
        return y.add_(self.multiply(*addend, routing)) if addend else y

    def multiply_packed(
        self, x: Tensor, packed: Tensor, backward: bool, routing: Routing, addend: Addend | None
    ) -> Tensor:
        spec, stack = self.spec, vars(view_matrix(packed, self.spec)).values()
        y = x.new_empty((len(x), spec.columns if backward else spec.rows))
        for expert, rows in routing.runs:
            own: list[Any] = [
                piece if piece is None else piece.narrow(0, expert * spec.rows, spec.rows) for piece in stack
            ]
            weight = dequantize_portable(PackedMatrix(*own), spec, x.dtype)
            torch.mm(x[rows], weight if backward else weight.T, out=y[rows])
        return y.add_(self.multiply(*addend, routing)) if addend else y

    def outer(self, left: Tensor, right: Tensor, routing: Routing) -> Tensor:
        out = left.new_zeros((len(routing.bounds) - 1, left.shape[1], right.shape[1]))
        for expert, rows in routing.runs:
            torch.mm(left[rows].T, right[rows], out=out[expert])
        return out


def products_for(spec: MatrixSpec, device: torch.device, dtype: torch.dtype) -> Products:
    """Layers that are laid out alike share one. Finding it takes longer than a launch, so keep it."""
    return _shared_products(replace(spec, name=""), device, dtype)


@cache
def _shared_products(spec: MatrixSpec, device: torch.device, dtype: torch.dtype) -> Products:
    readable = triton_reads(spec, device) if spec.quantized else triton_runs_on(device)
    if not (readable and tensor_cores_take(dtype, device)):
        return LoopedProducts(spec)
    from train.kernels.moe.triton_path import GroupedProducts

    return GroupedProducts(spec, device, dtype)


class _ExpertLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        a: Tensor | None,
        b: Tensor | None,
        weight: Tensor | None,
        frozen: tuple[Tensor, MatrixSpec, Products, Routing],
    ) -> Tensor:
        # `frozen` holds the Parameter itself. A view of it would keep the gathered layer alive until backward.
        packed, spec, products, routing = ctx.frozen = frozen
        if weight is not None:
            ctx.save_for_backward(x, None, None, weight, None)
            return products.multiply(x, weight, routing)
        low = addend = None
        if a is not None and b is not None:
            low = _scaled(products.multiply(x, a, routing), spec)
            addend = low, b
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:3]) else None, a, b, None, low)
        return products.multiply_packed(x, _gathered(packed, spec), False, routing, addend)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        packed, spec, products, routing = ctx.frozen
        x, a, b, weight, low = ctx.saved_tensors
        dy = dy.contiguous()
        dx = da = db = addend = None
        if weight is not None:
            dx = products.multiply(dy, weight.mT, routing) if ctx.needs_input_grad[0] else None
            d_weight = products.outer(dy, x, routing) if ctx.needs_input_grad[3] else None
            return dx, None, None, d_weight, None
        if a is not None:
            d_low = _scaled(products.multiply(dy, b.mT, routing), spec)
            addend = d_low, a.mT
            if x is not None:
                da, db = products.outer(d_low, x, routing), products.outer(dy, low, routing)
        if ctx.needs_input_grad[0]:
            dx = products.multiply_packed(dy, _gathered(packed, spec), True, routing, addend)
        return dx, da, db, None, None


def _scaled(low: Tensor, spec: MatrixSpec) -> Tensor:
    return low if spec.lora_scale == 1 else low.mul_(spec.lora_scale)


def _gathered(packed: Tensor, spec: MatrixSpec) -> Tensor:
    # A kernel would read past the end without a word.
    assert packed.nbytes >= spec.codes_offset + spec.codes_bytes, "the layer's `packed` is not gathered"
    return packed


def expert_linear(
    x: Tensor,
    routing: Routing,
    packed: Tensor,
    spec: MatrixSpec,
    lora_a: Tensor | None,
    lora_b: Tensor | None,
    weight: Tensor | None = None,
    *,
    products: Products | None = None,
) -> Tensor:
    """y = x Qᵀ + s x Aᵀ Bᵀ for x [pairs, columns], each row with its own expert's Q, A and B.

    `packed` is the layer's flat Parameter, whose data is read afresh in backward. The factors have x's dtype,
    and are None at rank 0. Given `weight` [experts, outputs, depth], which may be trained, y is x Wᵀ alone.
    """
    depth = spec.columns if weight is None else weight.shape[-1]
    assert x.shape == (len(routing.order), depth), f"{spec.label} cannot take {list(x.shape)}"
    assert all(t is None or t.dtype is x.dtype for t in (lora_a, lora_b, weight)), "the dtypes must agree"
    frozen = packed, spec, products or products_for(spec, x.device, x.dtype), routing
    return _ExpertLinear.apply(x.contiguous(), lora_a, lora_b, weight, frozen)
