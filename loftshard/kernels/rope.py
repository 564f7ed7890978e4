"""What happens to attention's heads between their projection and attention: an RMSNorm, then RoPE.

Either may be absent. RoPE covers a head's first 2 * HALF elements, and turns element i with element i + HALF.
The norm is over each head or, as in OLMo 2, ACROSS all the heads of a token.
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from loftshard.kernels.launch import Launch, ceil_div, gdc_wait
from loftshard.kernels.rms_norm import load_gain

_ELEMENTS_AT_ONCE = 1024


@triton.jit
def _float32(at, live):
    return tl.load(at, live, other=0.0).to(tl.float32)


@triton.jit
def _sum(values, ACROSS: tl.constexpr):
    """Of each head's values, or of them all."""
    if ACROSS:
        return tl.sum(values)
    else:
        return tl.sum(values, axis=1)[:, None]


@triton.jit(do_not_specialize=["positions"])
def _rotate(
    strided, dense, cos, sin, weight, positions, epsilon,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    HALF: tl.constexpr, PADDED_HALF: tl.constexpr, PADDED_REST: tl.constexpr, ANGLES: tl.constexpr,
    NORM: tl.constexpr, ACROSS: tl.constexpr, OFFSET: tl.constexpr, AT_ONCE: tl.constexpr, IN_PLACE: tl.constexpr,
    BACKWARD: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A head has three pieces: the two halves that turn, and the rest."""
    if EARLY:
        gdc_wait()
    GROUPS: tl.constexpr = (HEADS + AT_ONCE - 1) // AT_ONCE
    REST: tl.constexpr = WIDTH - 2 * HALF
    token = (tl.program_id(0) // GROUPS).to(tl.int64)
    head = tl.program_id(0) % GROUPS * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    one = tl.arange(0, PADDED_HALF)[None, :]
    two, rest = one + HALF, tl.arange(0, PADDED_REST)[None, :] + 2 * HALF
    live, rest_live = (head < HEADS) & (one < HALF), (head < HEADS) & (rest < WIDTH)
    raw = strided + token * TOKEN_STRIDE + head * HEAD_STRIDE
    packed = dense + (token * HEADS + head) * WIDTH
    source = packed if BACKWARD else raw
    out = raw if BACKWARD or IN_PLACE else packed
    x_1, x_2 = _float32(source + one, live), _float32(source + two, live)
    if REST:
        x_3 = _float32(source + rest, rest_live)
    if ANGLES:
        angle = (tl.program_id(0) // GROUPS % positions).to(tl.int64) * ANGLES + one
        cos_1, cos_2 = _float32(cos + angle, one < HALF), _float32(cos + angle + (ANGLES - HALF), one < HALF)
        sin_1, sin_2 = _float32(sin + angle, one < HALF), _float32(sin + angle + (ANGLES - HALF), one < HALF)
        if BACKWARD:
            x_1, x_2 = x_1 * cos_1 + x_2 * sin_2, x_2 * cos_2 - x_1 * sin_1
    if NORM:
        raw_1, raw_2 = (_float32(raw + one, live), _float32(raw + two, live)) if BACKWARD else (x_1, x_2)
        SPAN: tl.constexpr = HEADS * WIDTH if ACROSS else WIDTH
        gains = weight + head * WIDTH if ACROSS else weight
        gained, rest_gained = (live, rest_live) if ACROSS else (one < HALF, rest < WIDTH)
        squares = _sum(raw_1 * raw_1 + raw_2 * raw_2, ACROSS)
        x_1 *= load_gain(gains + one, gained, OFFSET)
        x_2 *= load_gain(gains + two, gained, OFFSET)
        if REST:
            raw_3 = _float32(raw + rest, rest_live) if BACKWARD else x_3
            squares += _sum(raw_3 * raw_3, ACROSS)
            x_3 *= load_gain(gains + rest, rest_gained, OFFSET)
        inverse = tl.rsqrt(squares / SPAN + epsilon)
        if BACKWARD:
            along = _sum(x_1 * raw_1 + x_2 * raw_2, ACROSS)
            if REST:
                along += _sum(x_3 * raw_3, ACROSS)
            along = along * inverse * inverse / SPAN
            x_1, x_2 = x_1 - raw_1 * along, x_2 - raw_2 * along
            if REST:
                x_3 -= raw_3 * along
        x_1, x_2 = x_1 * inverse, x_2 * inverse
        if REST:
            x_3 *= inverse
    if ANGLES and not BACKWARD:
        x_1, x_2 = x_1 * cos_1 - x_2 * sin_1, x_2 * cos_2 + x_1 * sin_2
    tl.store(out + one, x_1.to(out.dtype.element_ty), live)
    tl.store(out + two, x_2.to(out.dtype.element_ty), live)
    if REST:
        tl.store(out + rest, x_3.to(out.dtype.element_ty), rest_live)


class Rotary:
    """For queries, keys or values [tokens, heads, width], with `strides` between tokens and between heads.

    The first `rotated` elements turn. `cos` and `sin` are contiguous, with `angles` values for each position:
    one for each of those elements, or one for each pair. They repeat if there are more tokens than positions.
    There is a norm if there is an `epsilon`. Its gain is `weight` + `offset`, or 1 without a weight.
    It spans each head, or all of them if it is `across`.
    """

    def __init__(
        self,
        heads: int,
        width: int,
        strides: Sequence[int],
        rotated: int = 0,
        angles: int = 0,
        epsilon: float | None = None,
        weight: Tensor | None = None,
        offset: float = 0.0,
        across: bool = False,
    ) -> None:
        half, padded, every = (rotated or width) // 2, *map(triton.next_power_of_2, (width, heads))
        at_once = every if across else max(_ELEMENTS_AT_ONCE // padded, 1)
        self._groups, self._weight, self._angles = ceil_div(heads, at_once), weight, angles
        # Backward needs a norm's input, and attention takes heads that lie side by side.
        self._in_place = epsilon is None and strides[1] == width
        self._idle = self._in_place and not rotated
        fixed = {
            "epsilon": float(epsilon or 0),
            "HEADS": heads,
            "WIDTH": width,
            "TOKEN_STRIDE": strides[0],
            "HEAD_STRIDE": strides[1],
            "HALF": half,
            "PADDED_HALF": triton.next_power_of_2(half),
            "PADDED_REST": triton.next_power_of_2(max(width - 2 * half, 1)),
            "ANGLES": angles if rotated else 0,
            "NORM": epsilon is not None,
            "ACROSS": across,
            "OFFSET": None if weight is None else float(offset),
            "AT_ONCE": at_once,
            "IN_PLACE": self._in_place,
            "num_warps": min(2 * max(at_once * padded // _ELEMENTS_AT_ONCE, 1), 16),
        }
        self._forward, self._backward = (Launch(_rotate, BACKWARD=side, **fixed) for side in (False, True))

    def forward(self, x: Tensor, angles: Sequence[Tensor]) -> Tensor:
        """In place where it can be. `angles` is cos and sin, or empty if nothing turns."""
        out = x if self._in_place else x.new_empty(x.shape)
        if not self._idle:
            self._run(self._forward, x, out, angles)
        return out

    def backward(self, x: Tensor, angles: Sequence[Tensor], gradient: Tensor) -> None:
        """Overwrites x with its gradient. `gradient`, that of the output, is contiguous."""
        self._run(self._backward, x, gradient, angles)

    def _run(self, launch: Launch, strided: Tensor, dense: Tensor, angles: Sequence[Tensor]) -> None:
        cos, sin = angles or (dense, dense)
        positions = cos.numel() // self._angles if self._angles else 1
        weight = dense if self._weight is None else self._weight
        launch((strided.shape[0] * self._groups, 1, 1), strided, dense, cos, sin, weight, positions)
