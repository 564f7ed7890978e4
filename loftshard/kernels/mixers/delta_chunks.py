"""Triton kernels for the gated delta rule, 32 tokens at a time. For each head, with a state S [values, keys]:

    S ← exp(g) S        n = β (v − S k)        S ← S + n kᵀ        output = S q

Within a chunk, let G be the running sum of g, and Γ[i, j] = exp(G[i] − G[j]). Its rows of n then solve a triangular
system, and only the state passes from chunk to chunk:

    N = T (V − diag(exp G) K Sᵀ)            T = (I + strictly lower(diag(β) K Kᵀ ∘ Γ))⁻¹ diag(β)
    output = diag(exp G) Q Sᵀ + P N         P = lower(Q Kᵀ ∘ Γ)
    S ← exp(G[last]) S + Nᵀ diag(exp(G[last] − G)) K

The scale of q and the L2 norms of q and k are factors on rows and columns, so neither is ever rounded again.
A chunk lies within one example, or one node of a prefix tree. The rows past its end are zeros, which change nothing.
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

# No product has as many as 64 rows, so none becomes one of Hopper's warpgroup instructions. ptxas 12.8
# miscompiles those in these kernels at some widths.
CHUNK = ROWS = 32  # tokens, and rows of the state
FACTORS = 4  # vectors for each chunk and head: what multiplies S k, S q and n kᵀ, and S itself
_CHUNK, _ROWS, _FACTORS = tl.constexpr(CHUNK), tl.constexpr(ROWS), tl.constexpr(FACTORS)


@triton.jit
def _load(head, token, end, first, STRIDE: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    column = first + tl.arange(0, COLUMNS)[None, :]
    live = (token[:, None] < end) & (column < WIDTH)
    return tl.load(head + token[:, None].to(tl.int64) * STRIDE + column, live, other=0.0)


@triton.jit
def _store(head, tile, token, end, first, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    column = first + tl.arange(0, tile.shape[1])[None, :]
    live = (token[:, None] < end) & (column < WIDTH)
    tl.store(
        head + token[:, None].to(tl.int64) * (HEADS * WIDTH) + column, tile.to(head.dtype.element_ty), live
    )


@triton.jit
def _block(blocks, index, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Pointers to one of the contiguous [ROWS, COLUMNS] blocks."""
    within = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return blocks + index.to(tl.int64) * (ROWS * COLUMNS) + within


@triton.jit
def _row_dots(left, right):
    return tl.sum(left.to(tl.float32) * right.to(tl.float32), 1)


@triton.jit
def _inverse_norms(rows, NORMALIZE: tl.constexpr):
    if NORMALIZE:
        return tl.rsqrt(_row_dots(rows, rows) + 1e-6)
    else:
        return tl.full((_CHUNK,), 1.0, tl.float32)


@triton.jit
def _decays(g):
    """exp(G), exp(G[last] − G), and the lower triangle of Γ."""
    row, sums = tl.arange(0, _CHUNK), tl.cumsum(g.to(tl.float32), 0)
    last = tl.sum(tl.where(row == _CHUNK - 1, sums, 0.0))
    between = tl.where(row[:, None] >= row[None, :], sums[:, None] - sums[None, :], float("-inf"))
    return tl.exp(sums), tl.exp(last - sums), tl.exp(between)


@triton.jit
def _solve(lower):
    """(I + lower)⁻¹, by forward substitution on diagonal blocks that double in size."""
    apart = tl.arange(0, _CHUNK)[:, None] ^ tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, 5):
        corners = tl.where(apart >> level == 1, -lower, 0.0)
        inverse = tl.dot(tl.dot(inverse, corners), inverse, inverse)
    return inverse


@triton.jit
def delta_rule_prepare(
    query, key, g, beta, bounds, solutions, scores, factors,
    HEADS: tl.constexpr, GROUP: tl.constexpr, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, SCALE: tl.constexpr, NORMALIZE: tl.constexpr,
):  # fmt: skip
    """T, P and the factors of one chunk and head: all that does not depend on the state."""
    index, row = tl.program_id(0), tl.arange(0, _CHUNK)
    head, token, end = (
        index % HEADS,
        tl.load(bounds + index // HEADS) + row,
        tl.load(bounds + index // HEADS + 1),
    )
    q = _load(query + head // GROUP * WIDTH, token, end, 0, Q_STRIDE, WIDTH, PADDED)
    k = _load(key + head // GROUP * WIDTH, token, end, 0, K_STRIDE, WIDTH, PADDED)
    at = token.to(tl.int64) * HEADS + head
    rate = tl.load(beta + at, token < end, other=0.0).to(tl.float32)
    since, until, between = _decays(tl.load(g + at, token < end, other=0.0))
    of_q, of_k = _inverse_norms(q, NORMALIZE) * SCALE, _inverse_norms(k, NORMALIZE)
    factors += index.to(tl.int64) * (_FACTORS * _CHUNK) + row
    tl.store(factors, of_k * since)
    tl.store(factors + _CHUNK, of_q * since)
    tl.store(factors + 2 * _CHUNK, of_k * until)
    tl.store(factors + 3 * _CHUNK, since)
    between *= of_k[None, :]
    tl.store(_block(scores, index, _CHUNK, _CHUNK), (tl.dot(q, k.T) * of_q[:, None] * between).to(q.dtype))
    lower = tl.where(row[:, None] > row[None, :], tl.dot(k, k.T) * (of_k * rate)[:, None] * between, 0.0)
    tl.store(_block(solutions, index, _CHUNK, _CHUNK), (_solve(lower) * rate[None, :]).to(q.dtype))


@triton.jit
def _factors(factors, index):
    factors += index.to(tl.int64) * (_FACTORS * _CHUNK)
    row = factors + tl.arange(0, _CHUNK)[None, :]
    return tl.load(row), tl.load(row + _CHUNK), tl.load(row + 2 * _CHUNK), tl.load(factors + 4 * _CHUNK - 1)


@triton.jit
def delta_rule_scan(
    query, key, given, bounds, first_chunks, solutions, scores, factors, out, written, states,
    level, sources, carried,
    HEADS: tl.constexpr, GROUP: tl.constexpr, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, V_STRIDE: tl.constexpr, V_WIDTH: tl.constexpr,
    V_PADDED: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Carry some rows of one head's state through one example. Tokens run along the columns, so it stays in registers.

    Forward is `given` the values, and writes the output, N, and the state before each chunk. Backward is given
    the output's gradient, and writes the values' gradient and that of the state after each chunk.

    In a prefix tree, a launch takes the nodes of one `level`, whose rows are a node, a slot and a range of `sources`.
    The node starts from the sum of those slots of `carried`: its parent's state, or its children's gradients. It leaves
    its own in its slot, unless that is -1. Without a tree, these three tensors are None.
    """
    PARTS: tl.constexpr = V_PADDED // _ROWS
    part, head = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS % HEADS
    example = tl.program_id(0) // (PARTS * HEADS)
    if level is not None:
        level += 4 * example
        example = tl.load(level)
    first, last = tl.load(first_chunks + example), tl.load(first_chunks + example + 1)
    start, end = tl.load(bounds + first), tl.load(bounds + last)
    state = tl.zeros((_ROWS, PADDED), tl.float32)
    if level is not None:
        for at in range(tl.load(level + 2), tl.load(level + 3)):
            state += tl.load(
                _block(carried, (tl.load(sources + at) * HEADS + head) * PARTS + part, _ROWS, PADDED)
            )
    for step in tl.range(0, last - first, num_stages=3):
        chunk = last - first - 1 - step if BACKWARD else step
        token, index = start + chunk * _CHUNK + tl.arange(0, _CHUNK), (first + chunk) * HEADS + head
        q = _load(query + head // GROUP * WIDTH, token, end, 0, Q_STRIDE, WIDTH, PADDED)
        k = _load(key + head // GROUP * WIDTH, token, end, 0, K_STRIDE, WIDTH, PADDED)
        own = _load(given + head * V_WIDTH, token, end, part * _ROWS, V_STRIDE, V_WIDTH, _ROWS).T
        solution = tl.load(_block(solutions, index, _CHUNK, _CHUNK))
        score = tl.load(_block(scores, index, _CHUNK, _CHUNK))
        reads, asks, writes, decay = _factors(factors, index)
        rounded = state.to(k.dtype)
        tl.store(_block(states, index * PARTS + part, _ROWS, PADDED), rounded)
        if BACKWARD:
            d_new = tl.dot(own, score, tl.dot(rounded, k.T) * writes)
            result = tl.dot(d_new.to(k.dtype), solution)
            state = tl.dot((own * asks).to(k.dtype), q, state * decay)
            state = tl.dot((result * -reads).to(k.dtype), k, state)
        else:
            new = tl.dot((own - tl.dot(rounded, k.T) * reads).to(k.dtype), solution.T)
            result = tl.dot(new.to(k.dtype), score.T, tl.dot(rounded, q.T) * asks)
            state = tl.dot((new * writes).to(k.dtype), k, state * decay)
            _store(written + head * V_WIDTH, new.to(k.dtype).T, token, end, part * _ROWS, HEADS, V_WIDTH)
        _store(out + head * V_WIDTH, result.to(k.dtype).T, token, end, part * _ROWS, HEADS, V_WIDTH)
    if level is not None:
        slot = tl.load(level + 1)
        tl.store(_block(carried, (slot * HEADS + head) * PARTS + part, _ROWS, PADDED), state, slot >= 0)


@triton.jit
def delta_rule_gradients(
    query, key, g, beta, bounds, d_output, d_value, written, states, d_states, d_query, d_key, d_g, d_beta,
    HEADS: tl.constexpr, GROUP: tl.constexpr, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, SCALE: tl.constexpr, NORMALIZE: tl.constexpr,
    V_WIDTH: tl.constexpr, V_PADDED: tl.constexpr,
):  # fmt: skip
    """Those of q, k, g and β in one chunk, for each value head.

    exp(G) multiplies q and the k that reads the state, and divides the k that writes it. So G's gradient is made of
    their dot products with their own gradients, which come from the same rounded matrices and cancel as they should.
    """
    PARTS: tl.constexpr = V_PADDED // _ROWS
    index, row = tl.program_id(0), tl.arange(0, _CHUNK)
    head, token, end = (
        index % HEADS,
        tl.load(bounds + index // HEADS) + row,
        tl.load(bounds + index // HEADS + 1),
    )
    d_output, d_value, written = d_output + head * V_WIDTH, d_value + head * V_WIDTH, written + head * V_WIDTH
    q = _load(query + head // GROUP * WIDTH, token, end, 0, Q_STRIDE, WIDTH, PADDED)
    k = _load(key + head // GROUP * WIDTH, token, end, 0, K_STRIDE, WIDTH, PADDED)
    at = token.to(tl.int64) * HEADS + head
    rate = tl.load(beta + at, token < end, other=0.0).to(tl.float32)
    g = tl.load(g + at, token < end, other=0.0)
    of_q, of_k = _inverse_norms(q, NORMALIZE), _inverse_norms(k, NORMALIZE)

    asked, read = tl.zeros((_CHUNK, _CHUNK), tl.float32), tl.zeros((_CHUNK, _CHUNK), tl.float32)
    for column in range(0, V_PADDED, _ROWS):
        new = _load(written, token, end, column, HEADS * V_WIDTH, V_WIDTH, _ROWS).T
        asked = tl.dot(_load(d_output, token, end, column, HEADS * V_WIDTH, V_WIDTH, _ROWS), new, asked)
        read = tl.dot(_load(d_value, token, end, column, HEADS * V_WIDTH, V_WIDTH, _ROWS), new, read)
    # n and v's gradient are both multiples of β.
    d_rate = tl.sum(tl.where(row[:, None] == row[None, :], read, 0.0), 1) / tl.maximum(rate * rate, 1e-30)
    tl.store(d_beta + at, d_rate.to(d_beta.dtype.element_ty), token < end)
    since, until, between = _decays(g)
    between *= of_k[None, :]
    asked = (asked * (of_q * SCALE)[:, None] * between).to(k.dtype)
    read = tl.where(row[:, None] > row[None, :], read * -of_k[:, None] * between, 0.0).to(k.dtype)

    d_k, overlap = tl.zeros((_CHUNK, PADDED), tl.float32), 0.0
    for part in range(PARTS):
        d_state = tl.load(_block(d_states, index * PARTS + part, _ROWS, PADDED))
        overlap += tl.sum(_row_dots(d_state, tl.load(_block(states, index * PARTS + part, _ROWS, PADDED))))
        d_k = tl.dot(_load(written, token, end, part * _ROWS, HEADS * V_WIDTH, V_WIDTH, _ROWS), d_state, d_k)
    d_k *= (of_k * until)[:, None]
    d_last = tl.sum(_row_dots(k, d_k)) + overlap * tl.exp(tl.sum(g.to(tl.float32)))
    d_k = tl.dot(read.T, k, tl.dot(asked.T, q, d_k))
    writing = _row_dots(k, d_k)
    d_k = tl.dot(read, k, d_k)
    for part in range(PARTS):
        d_v = _load(d_value, token, end, part * _ROWS, HEADS * V_WIDTH, V_WIDTH, _ROWS)
        d_v = (d_v * -(of_k * since)[:, None]).to(k.dtype)
        d_k = tl.dot(d_v, tl.load(_block(states, index * PARTS + part, _ROWS, PADDED)), d_k)
    along_k = _row_dots(k, d_k)
    if NORMALIZE:
        d_k -= k * (along_k * of_k * of_k)[:, None]
    _store(d_key + head * WIDTH, d_k, token, end, 0, HEADS, WIDTH)

    d_q = tl.zeros((_CHUNK, PADDED), tl.float32)
    for part in range(PARTS):
        d_out = _load(d_output, token, end, part * _ROWS, HEADS * V_WIDTH, V_WIDTH, _ROWS)
        d_q = tl.dot(d_out, tl.load(_block(states, index * PARTS + part, _ROWS, PADDED)), d_q)
    d_q = tl.dot(asked, k, d_q * (of_q * SCALE * since)[:, None])
    along_q = _row_dots(q, d_q)
    if NORMALIZE:
        d_q -= q * (along_q * of_q * of_q)[:, None]
    _store(d_query + head * WIDTH, d_q, token, end, 0, HEADS, WIDTH)
    d_sums = along_q + along_k - 2 * writing
    tl.store(d_g + at, (tl.cumsum(d_sums, 0, reverse=True) + d_last).to(d_g.dtype.element_ty), token < end)
