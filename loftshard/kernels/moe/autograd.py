"""Stacked low-bit experts and their LoRA factors as one autograd function, over pairs sorted by `Routing`."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from loftshard.format.layout import MatrixSpec
from loftshard.format.matrix import PackedMatrix, view_matrix
from loftshard.kernels import hopper
from loftshard.kernels.dispatch import cached_choice, tensor_cores_take, triton_reads, triton_runs_on
from loftshard.kernels.linear.operands import gathered, scaled
from loftshard.kernels.linear.torch_path import dequantize_portable
from loftshard.kernels.moe.routing import Addend, Routing


class ExpertGemms(Hashable, Protocol):
    """Grouped GEMMs, in which each run of rows meets its own expert. Activations are contiguous [pairs, width]."""

    def multiply(self, x: Tensor, weights: Tensor, routing: Routing, addend: Addend | None = None) -> Tensor:
        """x Wᵀ, for `weights` [experts, outputs, depth] of any strides."""

    def multiply_packed(
        self, x: Tensor, packed: Tensor, backward: bool, routing: Routing, addend: Addend | None
    ) -> Tensor:
        """x Qᵀ, or x Q for backward."""

    def outer(self, left: Tensor, right: Tensor, routing: Routing) -> Tensor:
        """leftᵀ right over each expert's rows, stacked. It is zero for an expert with none."""


@dataclass(frozen=True)
class LoopedGemms:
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


def gemms_for(spec: MatrixSpec, device: torch.device, dtype: torch.dtype) -> ExpertGemms:
    """Layers that are laid out alike share one. Finding it takes longer than a launch, so keep it."""
    return _shared_gemms(replace(spec, name=""), device, dtype)


@cached_choice
def _shared_gemms(spec: MatrixSpec, device: torch.device, dtype: torch.dtype) -> ExpertGemms:
    readable = triton_reads(spec, device) if spec.quantized else triton_runs_on(device)
    if not (readable and tensor_cores_take(dtype, device)):
        return LoopedGemms(spec)
    if hopper.serves(spec, device, dtype):
        from loftshard.kernels.moe.hopper_path import HopperGroupedGemms

        return HopperGroupedGemms(spec, device, dtype)
    from loftshard.kernels.moe.triton_path import GroupedGemms

    return GroupedGemms(spec, device, dtype)


class _ExpertLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        a: Tensor | None,
        b: Tensor | None,
        weight: Tensor | None,
        frozen: tuple[Tensor, MatrixSpec, ExpertGemms, Routing],
    ) -> Tensor:
        # `frozen` holds the Parameter itself. A view of it would keep the gathered layer alive until backward.
        packed, spec, gemms, routing = ctx.frozen = frozen
        if weight is not None:
            ctx.save_for_backward(x, None, None, weight, None)
            return gemms.multiply(x, weight, routing)
        xa = addend = None
        if a is not None and b is not None:
            xa = scaled(gemms.multiply(x, a, routing), spec)
            addend = xa, b
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:3]) else None, a, b, None, xa)
        return gemms.multiply_packed(x, gathered(packed, spec), False, routing, addend)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        packed, spec, gemms, routing = ctx.frozen
        x, a, b, weight, xa = ctx.saved_tensors
        dy = dy.contiguous()
        dx = da = db = addend = None
        if weight is not None:
            dx = gemms.multiply(dy, weight.mT, routing) if ctx.needs_input_grad[0] else None
            d_weight = gemms.outer(dy, x, routing) if ctx.needs_input_grad[3] else None
            return dx, None, None, d_weight, None
        if a is not None:
            dyb = scaled(gemms.multiply(dy, b.mT, routing), spec)
            addend = dyb, a.mT
            if x is not None:
                da, db = gemms.outer(dyb, x, routing), gemms.outer(dy, xa, routing)
        if ctx.needs_input_grad[0]:
            dx = gemms.multiply_packed(dy, gathered(packed, spec), True, routing, addend)
        return dx, da, db, None, None


def expert_linear(
    x: Tensor,
    routing: Routing,
    packed: Tensor,
    spec: MatrixSpec,
    lora_a: Tensor | None,
    lora_b: Tensor | None,
    weight: Tensor | None = None,
    *,
    gemms: ExpertGemms | None = None,
) -> Tensor:
    """y = x Qᵀ + s x Aᵀ Bᵀ for x [pairs, columns], each row with its own expert's Q, A and B.

    `packed` is the layer's flat Parameter, whose data is read afresh in backward. The factors have x's dtype,
    and are None at rank 0. Given `weight` [experts, outputs, depth], which may be trained, y is x Wᵀ alone.
    """
    depth = spec.columns if weight is None else weight.shape[-1]
    assert x.shape == (len(routing.order), depth), f"{spec.label} cannot take {list(x.shape)}"
    assert all(t is None or t.dtype is x.dtype for t in (lora_a, lora_b, weight)), "the dtypes must agree"
    frozen = packed, spec, gemms or gemms_for(spec, x.device, x.dtype), routing
    return _ExpertLinear.apply(x.contiguous(), lora_a, lora_b, weight, frozen)
