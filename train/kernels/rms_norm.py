"""RMS norm with the residual stream's additions folded in. Its weight is frozen."""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from train.kernels.launch import Launch


@triton.jit
def _norm_forward(
    x, update, weight, out, epsilon,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ADD: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    column = tl.arange(0, PADDED)
    live = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    values = tl.load(x + at, live, other=0.0)
    if ADD:
        values += tl.load(update + at, live, other=0.0)
        tl.store(update + at, values, live)
    values = values.to(tl.float32)
    gain = tl.load(weight + column, live, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    tl.store(out + at, (values * gain).to(out.dtype.element_ty), live)


@triton.jit
def _norm_backward(
    x, weight, gradient, d_residual, dx, epsilon,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    column = tl.arange(0, PADDED)
    live = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    values = tl.load(x + at, live, other=0.0).to(tl.float32)
    gain = tl.load(weight + column, live, other=0.0).to(tl.float32)
    d_unit = tl.load(gradient + at, live, other=0.0).to(tl.float32) * gain
    passed = tl.load(d_residual + at, live, other=0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    unit = values * inverse
    total = passed + inverse * (d_unit - unit * (tl.sum(d_unit * unit) / WIDTH))
    tl.store(dx + at, total.to(dx.dtype.element_ty), live)
    tl.store(gradient + at, (unit * gain).to(gradient.dtype.element_ty), live)


class RmsNorm:
    """Tensors are contiguous [tokens, width]."""

    def __init__(self, width: int, epsilon: float) -> None:
        padded = triton.next_power_of_2(width)
        warps = min(max(padded // 512, 1), 16)
        fixed = {"epsilon": float(epsilon), "WIDTH": width, "PADDED": padded, "num_warps": warps}
        self._plain = Launch(_norm_forward, ADD=False, **fixed)
        self._adding = Launch(_norm_forward, ADD=True, **fixed)
        self._backward = Launch(_norm_backward, **fixed)

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        out = torch.empty_like(x)
        self._plain((x.shape[0], 1, 1), x, x, weight, out)
        return out

    def add_and_forward(self, x: Tensor, update: Tensor, weight: Tensor) -> Tensor:
        """Add x to `update`, in place, and return the norm of that sum."""
        out = torch.empty_like(x)
        self._adding((x.shape[0], 1, 1), x, update, weight, out)
        return out

    def backward(self, x: Tensor, weight: Tensor, gradient: Tensor, d_residual: Tensor) -> Tensor:
        """The gradient of x, plus `d_residual`. Overwrites `gradient` with the norm's output, recomputed."""
        dx = torch.empty_like(x)
        self._backward((x.shape[0], 1, 1), x, weight, gradient, d_residual, dx)
        return dx
