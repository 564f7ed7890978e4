"""A low-bit matrix and its LoRA factors as one autograd function."""

from typing import Any

import torch
from torch import Tensor

from prep.format.layout import MatrixSpec
from prep.format.matrix import view_matrix
from train.kernels.portable import dequantize_portable


class _LowBitLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        a: Tensor | None,
        b: Tensor | None,
        bias: Tensor | None,
        packed: Tensor,
        spec: MatrixSpec,
        dropout: float,
    ) -> Tensor:
        flat = x.reshape(-1, spec.columns)
        weight = dequantize_portable(view_matrix(packed.data, spec), spec, x.dtype)
        y = torch.nn.functional.linear(flat, weight, bias)
        keep = low = None
        if a is not None and b is not None:
            if dropout:
                keep = torch.empty_like(flat).bernoulli_(1 - dropout).div_(1 - dropout)
            low = (flat if keep is None else flat * keep) @ a.T
            y.addmm_(low, b.T, alpha=spec.lora_scale)
        ctx.packed, ctx.spec = packed, spec
        ctx.save_for_backward(flat, a, b, low, keep)
        return y.view(*x.shape[:-1], spec.rows)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        spec = ctx.spec
        flat, a, b, low, keep = ctx.saved_tensors
        shape = dy.shape[:-1]
        dy = dy.reshape(-1, spec.rows)
        dx = dy @ dequantize_portable(view_matrix(ctx.packed.data, spec), spec, dy.dtype)
        da = db = None
        if low is not None:
            dlow = (dy @ b) * spec.lora_scale
            da = dlow.T @ (flat if keep is None else flat * keep)
            db = (dy.T @ low) * spec.lora_scale
            dx += dlow @ a if keep is None else (dlow @ a) * keep
        return (
            dx.view(*shape, spec.columns),
            da,
            db,
            dy.sum(0) if ctx.needs_input_grad[3] else None,
            None,
            None,
            None,
        )


def lowbit_linear(
    x: Tensor,
    packed: Tensor,
    spec: MatrixSpec,
    lora_a: Tensor | None,
    lora_b: Tensor | None,
    bias: Tensor | None = None,
    *,
    fp8: bool = False,
    dropout: float = 0.0,
) -> Tensor:
    """y = x Qᵀ + s · dropout(x) Aᵀ Bᵀ + bias."""
    return _LowBitLinear.apply(x, lora_a, lora_b, bias, packed, spec, dropout)
