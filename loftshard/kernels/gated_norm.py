"""RMSNorm over each head, times silu(gate), as linear attention has after its scan. Its weight is frozen."""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from loftshard.kernels.launch import Launch, ceil_div, gdc_wait
from loftshard.kernels.rms_norm import load_gain
from loftshard.kernels.swiglu import swiglu_derivative

_ELEMENTS_AT_ONCE = 2048


@triton.jit(do_not_specialize=["heads"])
def _gated_norm_pass(
    x, gate, weight, gradient, out, d_gate, heads, epsilon,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, AT_ONCE: tl.constexpr, OFFSET: tl.constexpr,
    BACKWARD: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    head = tl.program_id(0).to(tl.int64) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    column = tl.arange(0, PADDED)[None, :]
    at, live = head * WIDTH + column, (head < heads) & (column < WIDTH)
    values = tl.load(x + at, live, other=0.0).to(tl.float32)
    g = tl.load(gate + at, live, other=0.0).to(tl.float32)
    gain = load_gain(weight + column, column < WIDTH, OFFSET)
    inverse = tl.rsqrt(tl.sum(values * values, axis=1) / WIDTH + epsilon)[:, None]
    unit = values * inverse
    if BACKWARD:
        d = tl.load(gradient + at, live, other=0.0).to(tl.float32)
        d_g, d_normed, _ = swiglu_derivative(g, unit * gain, d)
        tl.store(d_gate + at, d_g.to(d_gate.dtype.element_ty), live)
        d_unit = d_normed * gain
        result = inverse * (d_unit - unit * (tl.sum(d_unit * unit, axis=1) / WIDTH)[:, None])
    else:
        result = unit * gain * g * tl.sigmoid(g)
    tl.store(out + at, result.to(out.dtype.element_ty), live)


class GatedNorm:
    """Under autograd. x and gate are [..., width], and the gain is `weight` + `offset`."""

    def __init__(self, width: int, epsilon: float, weight: Tensor, offset: float) -> None:
        padded = triton.next_power_of_2(width)
        self._width, self.weight, self._at_once = width, weight, max(_ELEMENTS_AT_ONCE // padded, 1)
        fixed = {"WIDTH": width, "PADDED": padded, "AT_ONCE": self._at_once, "OFFSET": float(offset)}
        self._launches = [
            Launch(_gated_norm_pass, epsilon=float(epsilon), BACKWARD=side, **fixed) for side in (False, True)
        ]

    def __call__(self, hidden_states: Tensor, gate: Tensor) -> Tensor:
        return _Function.apply(hidden_states.contiguous(), gate.expand_as(hidden_states).contiguous(), self)

    def run(self, x: Tensor, gate: Tensor, gradient: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The output, twice; or, given its `gradient`, those of x and of the gate."""
        out, heads = torch.empty_like(x), x.numel() // self._width
        d_gate = out if gradient is None else torch.empty_like(gate)
        tensors = x, gate, self.weight, x if gradient is None else gradient, out, d_gate
        self._launches[gradient is not None]((ceil_div(heads, self._at_once), 1, 1), *tensors, heads)
        return out, d_gate


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
        ctx.save_for_backward(x, gate)
        ctx.norm = norm
        return norm.run(x, gate)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.norm.run(*ctx.saved_tensors, gradient.contiguous()), None
