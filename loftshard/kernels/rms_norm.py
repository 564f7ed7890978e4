"""RMSNorm with the residual stream's additions folded in. Its weight is frozen."""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from loftshard.kernels.launch import Launch, gdc_wait


@triton.jit
def load_gain(weight, live, OFFSET: tl.constexpr):
    """float32 weight + OFFSET; or ones, for a norm without a weight."""
    if OFFSET is None:
        return tl.full(weight.shape, 1.0, tl.float32)
    else:
        return tl.load(weight, live, other=0.0).to(tl.float32) + OFFSET


@triton.jit
def _norm_forward(
    x, update, weight, total, out, epsilon,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, OFFSET: tl.constexpr, ADD: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    column = tl.arange(0, PADDED)
    live = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    values = tl.load(x + at, live, other=0.0)
    if ADD:
        values += tl.load(update + at, live, other=0.0)
        tl.store(total + at, values, live)
    values = values.to(tl.float32)
    gain = load_gain(weight + column, live, OFFSET)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    tl.store(out + at, (values * gain).to(out.dtype.element_ty), live)


@triton.jit
def _norm_backward(
    x, weight, gradient, d_residual, dx, epsilon,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, OFFSET: tl.constexpr, ADD: tl.constexpr,
    RECOMPUTE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    column = tl.arange(0, PADDED)
    live = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    values = tl.load(x + at, live, other=0.0).to(tl.float32)
    gain = load_gain(weight + column, live, OFFSET)
    d_unit = tl.load(gradient + at, live, other=0.0).to(tl.float32) * gain
    passed = tl.load(d_residual + at, live, other=0.0).to(tl.float32) if ADD else 0.0
    inverse = tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    unit = values * inverse
    total = passed + inverse * (d_unit - unit * (tl.sum(d_unit * unit) / WIDTH))
    tl.store(dx + at, total.to(dx.dtype.element_ty), live)
    if RECOMPUTE:
        tl.store(gradient + at, (unit * gain).to(gradient.dtype.element_ty), live)


class RmsNorm:
    """Tensors are contiguous [tokens, width]. The gain is `weight` + `offset`, or 1 if there is no weight."""

    def __init__(self, width: int, epsilon: float, weight: Tensor | None, offset: float = 0.0) -> None:
        self._weight = weight  # a Parameter, whose data ZeRO-3 may move between calls
        padded = triton.next_power_of_2(width)
        fixed = {
            "epsilon": float(epsilon),
            "WIDTH": width,
            "PADDED": padded,
            "OFFSET": None if weight is None else float(offset),
        }
        forward = fixed | {"num_warps": min(max(padded // 512, 1), 16)}
        # Few enough registers that two tokens of width 8,192 share a multiprocessor.
        backward = fixed | {"num_warps": min(max(padded // 1024, 1), 16), "maxnreg": 128}
        self._plain = Launch(_norm_forward, ADD=False, **forward)
        self._adding = Launch(_norm_forward, ADD=True, **forward)
        self._backward = {
            (add, recompute): Launch(_norm_backward, ADD=add, RECOMPUTE=recompute, **backward)
            for add in (False, True)
            for recompute in (False, True)
        }

    def forward(self, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        self._plain((x.shape[0], 1, 1), x, x, x if self._weight is None else self._weight, out, out)
        return out

    def add_and_forward(self, x: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        """x + update, and the norm of that sum."""
        total, out = torch.empty_like(x), torch.empty_like(x)
        self._adding((x.shape[0], 1, 1), x, update, x if self._weight is None else self._weight, total, out)
        return total, out

    def backward(
        self, x: Tensor, gradient: Tensor, d_residual: Tensor | None = None, recompute: bool = False
    ) -> Tensor:
        """The gradient of x, plus `d_residual`. `recompute` overwrites `gradient` with the norm's output."""
        dx, weight = torch.empty_like(x), x if self._weight is None else self._weight
        launch = self._backward[d_residual is not None, recompute]
        launch((x.shape[0], 1, 1), x, weight, gradient, x if d_residual is None else d_residual, dx)
        return dx
