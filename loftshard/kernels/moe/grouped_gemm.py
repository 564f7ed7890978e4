"""Grouped GEMMs: Triton kernels that multiply all the experts in one launch.

The host does not know how many rows an expert has. It launches enough programs for any routing, and each
finds its expert and its rows in `bounds`. Those that are left over return at once.

An operand that is `by_token` has a row for each token, and a pair reads the one that `tokens` names.
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from loftshard.kernels.linear.gemm import swizzle, unswizzle
from loftshard.kernels.linear.unpack import OFFSETS, weight_tile

# This many tiles of rows run side by side, so that they find each other's weights in the cache.
BAND = tl.constexpr(8)


@triton.jit
def _find_tile(bounds, EXPERTS: tl.constexpr, SLOTS: tl.constexpr, TOKENS: tl.constexpr, DOWN: tl.constexpr):
    """This program's expert, its first row, the end of the expert's rows, and its tile of the outputs."""
    program = tl.program_id(0)
    tile = program // (BAND * DOWN) * BAND + program % BAND
    slot = tl.arange(0, SLOTS)
    starts = tl.load(bounds + slot, slot < EXPERTS, other=0)
    stops = tl.load(bounds + slot + 1, slot < EXPERTS, other=0)
    tiles = (stops - starts + (TOKENS - 1)) // TOKENS
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.minimum(tl.sum(passed.to(tl.int32), 0), EXPERTS - 1)
    first = tl.load(bounds + expert) + (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * TOKENS
    spare = tile >= tl.sum(tiles, 0)
    return (
        expert.to(tl.int64),
        first,
        tl.where(spare, 0, tl.load(bounds + expert + 1)),
        program // BAND % DOWN,
    )


@triton.jit
def _source(tokens, token, stop, by_token):
    """The operand's row for each of these pairs."""
    return tl.where(by_token != 0, tl.load(tokens + token, token < stop, other=0), token)


@triton.jit
def _accumulate(
    total, x, weights, row, live, output,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, TRANSPOSED: tl.constexpr, STEP: tl.constexpr, copies=None,
):  # fmt: skip
    """total[tokens, outputs] + x Wᵀ. One expert's W is stored [WIDTH, DEPTH], or the other way round.

    The rows of x are also written to the pointers `copies`, if there are any. Then `total` must be zero.
    """
    for start in range(0, DEPTH, STEP):
        along = start + tl.arange(0, STEP)
        inside = (along < DEPTH) | (DEPTH % STEP == 0)
        inputs = tl.load(x + row * DEPTH + along[None, :], live & inside[None, :], other=0.0)
        at = along[:, None] * WIDTH + output if TRANSPOSED else output * DEPTH + along[:, None]
        tile = tl.load(weights + at, inside[:, None] & (output < WIDTH), other=0.0)
        if copies is None:
            total = tl.dot(inputs, tile.to(inputs.dtype), total)
        else:
            # Triton gives a tile with two uses no spare buffer, and would load the next over it while `wgmma` still
            # reads. It must wait for a product that is subtracted, whereas it folds an addition into the product.
            total -= tl.dot(inputs, tile.to(inputs.dtype))
            tl.store(copies + along[None, :], inputs, live & inside[None, :])
    return total if copies is None else -total


@triton.jit(do_not_specialize=["by_token"])
def dense_grouped_gemm(
    x, weights, xa, factor, bounds, tokens, y, by_token, SPREADS: tl.constexpr,
    EXPERTS: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr, LORA_RANK: tl.constexpr, RANK_STEP: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """y = x Wᵀ + xa factorᵀ. `factor` is stored the same way round as `weights`.

    If it SPREADS, there is no such sum, and `xa` gets a copy of each pair's row of x.
    """
    expert, first, stop, down = _find_tile(bounds, EXPERTS, SLOTS, TOKENS, (WIDTH + OUTPUTS - 1) // OUTPUTS)
    if first >= stop:
        return
    token = (first + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    output = down * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    total = tl.zeros((TOKENS, OUTPUTS), tl.float32)
    weights += expert * WIDTH * DEPTH
    source = _source(tokens, token, stop, by_token)
    copies = xa + token * DEPTH if SPREADS else None
    total = _accumulate(
        total, x, weights, source, token < stop, output, WIDTH, DEPTH, TRANSPOSED, STEP, copies
    )
    if LORA_RANK:
        factor += expert * WIDTH * LORA_RANK
        total = _accumulate(
            total, xa, factor, token, token < stop, output, WIDTH, LORA_RANK, TRANSPOSED, RANK_STEP
        )
    tl.store(y + token * WIDTH + output, total.to(y.dtype.element_ty), (token < stop) & (output < WIDTH))


@triton.jit(do_not_specialize=["by_token", *OFFSETS])
def lowbit_grouped_gemm(
    x, packed, xa, factor, bounds, tokens, y, by_token,
    table, codes_at, block_scales_at, row_scales_at, rows, columns, blocks,
    BITS: tl.constexpr, INT8_SCALES: tl.constexpr, LOOKUP: tl.constexpr,
    EXPERTS: tl.constexpr, SLOTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr, LORA_RANK: tl.constexpr, RANK_STEP: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr, WARPS: tl.constexpr,
):  # fmt: skip
    """`dense_grouped_gemm` straight from the codes. As in `linear.gemm`, the weights are the left operand."""
    expert, first, stop, down = _find_tile(bounds, EXPERTS, SLOTS, TOKENS, (WIDTH + OUTPUTS - 1) // OUTPUTS)
    if first >= stop:
        return
    token = (first + tl.arange(0, TOKENS)[None, :]).to(tl.int64)
    output = down * OUTPUTS + tl.arange(0, OUTPUTS)
    source = _source(tokens, token, stop, by_token)
    total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    for step in range((DEPTH + STEP - 1) // STEP):
        along = step * STEP + tl.arange(0, STEP)
        if TRANSPOSED:
            weights = weight_tile(
                packed, table, codes_at, block_scales_at, row_scales_at, blocks,
                expert * rows + along, along < rows, down * (OUTPUTS // 64), BITS, INT8_SCALES, LOOKUP, OUTPUTS // 64,
            )  # fmt: skip
            weights = swizzle(weights, WARPS)
        else:
            weights = weight_tile(
                packed, table, codes_at, block_scales_at, row_scales_at, blocks,
                expert * rows + output, output < rows, step * (STEP // 64), BITS, INT8_SCALES, LOOKUP, STEP // 64,
            )  # fmt: skip
        inside = (along < DEPTH) | (DEPTH % STEP == 0)
        inputs = tl.load(x + source * DEPTH + along[:, None], (token < stop) & inside[:, None], other=0.0)
        total = tl.dot(weights.to(inputs.dtype), inputs, total)

    factor += expert * WIDTH * LORA_RANK
    for start in tl.static_range(0, LORA_RANK, RANK_STEP):
        inner = start + tl.arange(0, RANK_STEP)
        live = inner < LORA_RANK
        if TRANSPOSED:
            at = inner[:, None] * WIDTH + output[None, :]
            tall = swizzle(tl.load(factor + at, live[:, None] & (output < WIDTH)[None, :], other=0.0), WARPS)
        else:
            at = output[:, None] * LORA_RANK + inner[None, :]
            tall = tl.load(factor + at, (output < WIDTH)[:, None] & live[None, :], other=0.0)
        xas = tl.load(xa + token * LORA_RANK + inner[:, None], (token < stop) & live[:, None], other=0.0)
        total = tl.dot(tall, xas, total)

    result = total.to(y.dtype.element_ty)
    if TRANSPOSED:
        result = unswizzle(result, WARPS)
    tl.store(y + token * WIDTH + output[:, None], result, (token < stop) & (output < WIDTH)[:, None])


@triton.jit
def grouped_weight_gradient(
    left, right, bounds, tokens, out, LEFT_BY_TOKEN: tl.constexpr, RIGHT_BY_TOKEN: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """out[expert] = leftᵀ right over the expert's rows."""
    expert = tl.program_id(2)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    stop = tl.load(bounds + expert + 1)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.load(bounds + expert), stop, TOKENS):
        token = (first + tl.arange(0, TOKENS)).to(tl.int64)
        of_left = _source(tokens, token, stop, 1) if LEFT_BY_TOKEN else token
        of_right = _source(tokens, token, stop, 1) if RIGHT_BY_TOKEN else token
        lefts = tl.load(
            left + of_left[None, :] * HEIGHT + row, (token < stop)[None, :] & (row < HEIGHT), other=0.0
        )
        rights = tl.load(
            right + of_right[:, None] * WIDTH + column, (token < stop)[:, None] & (column < WIDTH), other=0.0
        )
        total = tl.dot(lefts, rights, total)
    at = (expert.to(tl.int64) * HEIGHT + row) * WIDTH + column
    tl.store(out + at, total.to(out.dtype.element_ty), (row < HEIGHT) & (column < WIDTH))
