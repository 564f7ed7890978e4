"""Rotary position embedding, which turns element i of each head with element i + width / 2.

Some families first put each head through an RMS norm; that is done in the same pass.
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from train.kernels.launch import Launch, ceil_div

_HEADS_AT_ONCE = 8


@triton.jit
def _halves(start, live, HALF: tl.constexpr):
    first = tl.load(start, live, other=0.0).to(tl.float32)
    return first, tl.load(start + HALF, live, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["positions"])
def _rotate(
    source, out, raw, cos, sin, weight, positions, epsilon,
    HEADS: tl.constexpr, HALF: tl.constexpr, PADDED: tl.constexpr, AT_ONCE: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, NORM: tl.constexpr, BACKWARD: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    GROUPS: tl.constexpr = (HEADS + AT_ONCE - 1) // AT_ONCE
    token = (tl.program_id(0) // GROUPS).to(tl.int64)
    head = tl.program_id(0) % GROUPS * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    element = tl.arange(0, PADDED)[None, :]
    live = (head < HEADS) & (element < HALF)
    within = head * (2 * HALF) + element
    angle = (tl.program_id(0) // GROUPS % positions).to(tl.int64) * (2 * HALF) + element
    cos_1, cos_2 = _halves(cos + angle, element < HALF, HALF)
    sin_1, sin_2 = _halves(sin + angle, element < HALF, HALF)
    x_1, x_2 = _halves(source + token * SOURCE_STRIDE + within, live, HALF)
    if NORM:
        gain_1, gain_2 = _halves(weight + element, element < HALF, HALF)
        raw_1, raw_2 = x_1, x_2
        if BACKWARD:
            raw_1, raw_2 = _halves(raw + token * OUT_STRIDE + within, live, HALF)
        inverse = tl.rsqrt(tl.sum(raw_1 * raw_1 + raw_2 * raw_2, axis=1) / (2 * HALF) + epsilon)[:, None]
        unit_1, unit_2 = raw_1 * inverse, raw_2 * inverse
    if BACKWARD:
        y_1, y_2 = x_1 * cos_1 + x_2 * sin_2, x_2 * cos_2 - x_1 * sin_1
        if NORM:
            y_1, y_2 = y_1 * gain_1, y_2 * gain_2
            along = tl.sum(y_1 * unit_1 + y_2 * unit_2, axis=1)[:, None] / (2 * HALF)
            y_1, y_2 = inverse * (y_1 - unit_1 * along), inverse * (y_2 - unit_2 * along)
    else:
        if NORM:
            x_1, x_2 = unit_1 * gain_1, unit_2 * gain_2
        y_1, y_2 = x_1 * cos_1 - x_2 * sin_1, x_2 * cos_2 + x_1 * sin_2
    tl.store(out + token * OUT_STRIDE + within, y_1.to(out.dtype.element_ty), live)
    tl.store(out + token * OUT_STRIDE + within + HALF, y_2.to(out.dtype.element_ty), live)


class Rotary:
    """For queries or keys [tokens, heads * head_width], with `stride` elements from one token to the next.

    `cos` and `sin` are contiguous [positions, head_width], and repeat if there are more tokens than that.
    `weight` is the norm's, if `epsilon` says that there is one.
    """

    def __init__(self, heads: int, head_width: int, stride: int, epsilon: float | None) -> None:
        self._groups = ceil_div(heads, _HEADS_AT_ONCE)
        self._normed, dense = epsilon is not None, heads * head_width
        fixed = {
            "epsilon": float(epsilon or 0),
            "HEADS": heads,
            "HALF": head_width // 2,
            "PADDED": triton.next_power_of_2(head_width // 2),
            "AT_ONCE": _HEADS_AT_ONCE,
            "NORM": self._normed,
            "num_warps": 2,
        }
        out_stride = dense if self._normed else stride
        self._forward = Launch(_rotate, SOURCE_STRIDE=stride, OUT_STRIDE=out_stride, BACKWARD=False, **fixed)
        self._backward = Launch(_rotate, SOURCE_STRIDE=dense, OUT_STRIDE=stride, BACKWARD=True, **fixed)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None) -> Tensor:
        """In place, unless backward will need x for the norm."""
        out = x.new_empty(x.shape) if self._normed else x
        gain = cos if weight is None else weight
        self._forward((x.shape[0] * self._groups, 1, 1), x, out, x, cos, sin, gain, cos.shape[0])
        return out

    def backward(self, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, gradient: Tensor) -> None:
        """Overwrites x with its gradient. `gradient`, that of the output, is contiguous."""
        gain = cos if weight is None else weight
        self._backward((x.shape[0] * self._groups, 1, 1), gradient, x, x, cos, sin, gain, cos.shape[0])
