"""Latent attention's heads, from its projections' outputs, in one pass each way.

    query  [plain | turned]                 RoPE turns its end, in place
    key    [plain | the shared one, turned]  from `expanded` [plain | value], and the end of `compressed`
    value

Only products of queries and keys matter, so the turned elements stay in their stored order.
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from loftshard.kernels.launch import Launch, gdc_wait

_HEADS_AT_ONCE = 8


@triton.jit
def _load_pairs(at, live, HALF: tl.constexpr, PADDED: tl.constexpr, INTERLEAVED: tl.constexpr):
    """From rows that start `at` [rows, 1]: the first and the second elements of the pairs, in float32."""
    if INTERLEAVED:
        column = tl.arange(0, 2 * PADDED)[None, :]
        both = tl.load(at + column, live & (column < 2 * HALF), other=0.0)
        one, two = tl.split(tl.reshape(both, (both.shape[0], PADDED, 2)))
    else:
        column = tl.arange(0, PADDED)[None, :]
        one = tl.load(at + column, live & (column < HALF), other=0.0)
        two = tl.load(at + HALF + column, live & (column < HALF), other=0.0)
    return one.to(tl.float32), two.to(tl.float32)


@triton.jit
def _store_turned(
    at, live, one, two, cos, sin, HALF: tl.constexpr, PADDED: tl.constexpr, INTERLEAVED: tl.constexpr
):
    one, two = (
        (one * cos - two * sin).to(at.dtype.element_ty),
        (two * cos + one * sin).to(at.dtype.element_ty),
    )
    if INTERLEAVED:
        column = tl.arange(0, 2 * PADDED)[None, :]
        tl.store(at + column, tl.interleave(one, two), live & (column < 2 * HALF))
    else:
        column = tl.arange(0, PADDED)[None, :]
        tl.store(at + column, one, live & (column < HALF))
        tl.store(at + HALF + column, two, live & (column < HALF))


@triton.jit
def _copy(source, target, live, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    column = tl.arange(0, PADDED)[None, :]
    tl.store(target + column, tl.load(source + column, live & (column < WIDTH)), live & (column < WIDTH))


@triton.jit(do_not_specialize=["positions"])
def _latent_heads(
    query, key, value, expanded, shared, cos, sin, positions,
    HEADS: tl.constexpr, PLAIN: tl.constexpr, HALF: tl.constexpr, V_WIDTH: tl.constexpr, SHARED_STRIDE: tl.constexpr,
    PADDED_PLAIN: tl.constexpr, PADDED_HALF: tl.constexpr, PADDED_V: tl.constexpr, ANGLES: tl.constexpr,
    INTERLEAVED: tl.constexpr, AT_ONCE: tl.constexpr, BACKWARD: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """BACKWARD has the gradients in the tensors' places, and copies the other way."""
    if EARLY:
        gdc_wait()
    token, pair = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_HALF)[None, :]
    angle = (tl.program_id(0) % positions).to(tl.int64) * ANGLES + pair
    c = tl.load(cos + angle, pair < HALF, other=0.0).to(tl.float32)
    s = tl.load(sin + angle, pair < HALF, other=0.0).to(tl.float32) * (-1.0 if BACKWARD else 1.0)
    row = tl.arange(0, AT_ONCE)[:, None]
    shared += token * SHARED_STRIDE + 0 * row  # once for each head
    if BACKWARD:
        k_1, k_2 = tl.zeros((AT_ONCE, PADDED_HALF), tl.float32), tl.zeros((AT_ONCE, PADDED_HALF), tl.float32)
    else:
        k_1, k_2 = _load_pairs(shared, row >= 0, HALF, PADDED_HALF, INTERLEAVED)
    for first in range(0, HEADS, AT_ONCE):
        head, live = token * HEADS + first + row, first + row < HEADS
        q_at, k_at = query + head * (PLAIN + 2 * HALF) + PLAIN, key + head * (PLAIN + 2 * HALF)
        both_at, v_at = expanded + head * (PLAIN + V_WIDTH), value + head * V_WIDTH
        q_1, q_2 = _load_pairs(q_at, live, HALF, PADDED_HALF, INTERLEAVED)
        tl.debug_barrier()  # A thread may write elements of the query that another one reads.
        _store_turned(q_at, live, q_1, q_2, c, s, HALF, PADDED_HALF, INTERLEAVED)
        if BACKWARD:
            d_1, d_2 = _load_pairs(k_at + PLAIN, live, HALF, PADDED_HALF, INTERLEAVED)
            k_1, k_2 = k_1 + d_1, k_2 + d_2
            _copy(k_at, both_at, live, PLAIN, PADDED_PLAIN)
            _copy(v_at, both_at + PLAIN, live, V_WIDTH, PADDED_V)
        else:
            _store_turned(k_at + PLAIN, live, k_1, k_2, c, s, HALF, PADDED_HALF, INTERLEAVED)
            _copy(both_at, k_at, live, PLAIN, PADDED_PLAIN)
            _copy(both_at + PLAIN, v_at, live, V_WIDTH, PADDED_V)
    if BACKWARD:
        k_1 = tl.broadcast_to(tl.sum(k_1, 0)[None, :], (AT_ONCE, PADDED_HALF))
        k_2 = tl.broadcast_to(tl.sum(k_2, 0)[None, :], (AT_ONCE, PADDED_HALF))
        _store_turned(shared, row == 0, k_1, k_2, c, s, HALF, PADDED_HALF, INTERLEAVED)


class LatentHeads:
    """Tensors are contiguous [tokens, ...], but for `shared`, which has `shared_stride` between tokens.

    `angles` is cos and sin, as for `Rotary`. Of a position's `angle_width` values, the first are those of the pairs.
    """

    def __init__(
        self,
        heads: int,
        widths: tuple[int, int, int],
        shared_stride: int,
        angle_width: int,
        interleaved: bool,
    ) -> None:
        """`widths` has those of a key's plain part, of its turned part, and of a value."""
        plain, turned, v_width = widths
        self._shapes = (heads, plain + turned), (heads, v_width), (heads * (plain + v_width),)
        self._angle_width, padded = angle_width, triton.next_power_of_2
        self._forward, self._backward = (
            Launch(
                _latent_heads, HEADS=heads, PLAIN=plain, HALF=turned // 2, V_WIDTH=v_width,
                SHARED_STRIDE=shared_stride, PADDED_PLAIN=padded(plain), PADDED_HALF=padded(turned // 2),
                PADDED_V=padded(v_width), ANGLES=angle_width, INTERLEAVED=interleaved, AT_ONCE=_HEADS_AT_ONCE,
                BACKWARD=backward,
            )
            for backward in (False, True)
        )  # fmt: skip

    def forward(
        self, query: Tensor, expanded: Tensor, shared: Tensor, angles: Sequence[Tensor]
    ) -> list[Tensor]:
        """Query, key and value, as [tokens, heads, width]."""
        tokens, positions = query.shape[0], angles[0].numel() // self._angle_width
        key, value = (query.new_empty((tokens, *shape)) for shape in self._shapes[:2])
        self._forward((tokens, 1, 1), query, key, value, expanded, shared, *angles, positions)
        return [query.view(key.shape), key, value]

    def backward(self, gradients: Sequence[Tensor], shared: Tensor, angles: Sequence[Tensor]) -> Tensor:
        """The gradient of `expanded`. It turns the query's back in place, and overwrites `shared` with its own."""
        tokens, positions = shared.shape[0], angles[0].numel() // self._angle_width
        d_expanded = shared.new_empty((tokens, *self._shapes[2]))
        self._backward((tokens, 1, 1), *gradients, d_expanded, shared, *angles, positions)
        return d_expanded
