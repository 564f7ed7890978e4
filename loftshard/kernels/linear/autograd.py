"""A low-bit matrix and its LoRA factors as one autograd function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from loftshard.format.layout import MatrixSpec
from loftshard.kernels.dispatch import EightBit, cached_choice
from loftshard.kernels.linear.projection import Projection, projection_for


class _LowBitLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Tensor | None, b: Tensor | None, frozen: tuple[Tensor, Projection]
    ) -> Tensor:
        # The Parameter itself: a view of it would keep the gathered layer alive until backward.
        packed, projection = ctx.frozen = frozen
        factors = None if a is None or b is None else (a, b)
        y, xa = projection.forward(x, packed, factors)
        if factors:
            ctx.save_for_backward(x if any(ctx.needs_input_grad[1:3]) else None, a, b, xa)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        # The guard takes as long as a launch, and does something only under `create_graph`.
        return (once_differentiable(_gradients) if torch.is_grad_enabled() else _gradients)(ctx, dy)


def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    packed, projection = ctx.frozen
    saved: tuple[Any, ...] = ctx.saved_tensors or (None,) * 4
    x, a, b, xa = saved
    factors = None if a is None else (a, b)
    dy = dy.contiguous()
    dx = dyb = da = db = None
    if ctx.needs_input_grad[0]:
        dx, dyb = projection.input_gradient(dy, packed, factors)
    if x is not None:
        da, db = torch.empty_like(a), torch.empty_like(b)
        projection.factor_gradients(x, dy, factors, xa, dyb, (da, db))
    return dx, da, db, None


# Past `Function.apply`, whose Python only prepares for functorch's transforms. Those are refused either way.
_apply = super(torch.autograd.Function, _LowBitLinear).apply


@cached_choice
def _projections() -> dict[tuple[Any, ...], tuple[MatrixSpec, Projection]]:
    """Hashing a spec costs as much as a small GEMM, so each is found by identity, and held so that it keeps it."""
    return {}


def lowbit_linear(
    x: Tensor,
    packed: Tensor,
    spec: MatrixSpec,
    lora_a: Tensor | None,
    lora_b: Tensor | None,
    bias: Tensor | None = None,
    *,
    eight_bit: EightBit | None = None,
) -> Tensor:
    """y = x Qᵀ + s x Aᵀ Bᵀ + bias, for x [..., columns].

    `packed` is the layer's flat Parameter, whose data is read afresh in backward. The factors have x's
    dtype, and are None at rank 0. With `eight_bit`, Q's GEMMs run in that type unless tokens are very few.
    """
    key = (id(spec), x.device, x.dtype, eight_bit)
    if (known := _projections().get(key)) is None:
        known = _projections()[key] = spec, projection_for([spec], *key[1:])
    if lora_a is not None and lora_b is not None:
        assert lora_a.dtype is lora_b.dtype is x.dtype, "the factors must have the activations' dtype"
        lora_a, lora_b = lora_a.contiguous(), lora_b.contiguous()
    assert x.shape[-1] == spec.columns, f"{spec.label} takes {spec.columns} features, not {x.shape[-1]}"
    flat = x if x.ndim == 2 else x.reshape(-1, spec.columns)
    y = _apply(flat.contiguous(), lora_a, lora_b, (packed, known[1]))
    if bias is not None:
        y = y + bias
    return y if x.ndim == 2 else y.view(*x.shape[:-1], spec.rows)
