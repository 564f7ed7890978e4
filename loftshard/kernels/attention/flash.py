"""The FlashAttention algorithm in Triton, with soft caps, and heads of any two widths up to 512.

Tiles run over all the tokens, whatever example they belong to. Query i sees the keys from firsts[i] to i, and key j
is seen by the queries from j to lasts[j]. Both arrays ascend, so a tile's ends bound its loop.

In a prefix tree neither array ascends, and a query sees a key only if both say so. There, `spans` lists the runs of
the other side that each tile needs, and leaves out other branches. With no tree, a kernel's last two tensors are None.

A program holds HELD tokens, streams STREAMED of the other side at a time, and writes 1/SPLIT of its output's columns.
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load(
    head, token, tokens, first_column, STRIDE: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
):
    column = first_column + tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens)[:, None]
    if WIDTH & (WIDTH - 1) or WIDTH < COLUMNS:
        inside &= column < WIDTH
    return tl.load(head + token[:, None].to(tl.int64) * STRIDE + column, inside, other=0.0)


@triton.jit
def _store(out, tile, head, token, tokens, first_column, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    column = first_column + tl.arange(0, tile.shape[1])[None, :]
    at = (token[:, None].to(tl.int64) * HEADS + head) * WIDTH + column
    tl.store(out + at, tile.to(out.dtype.element_ty), (token < tokens)[:, None] & (column < WIDTH))


@triton.jit
def _scores(products, SCALE: tl.constexpr, SOFTCAP: tl.constexpr):
    """The scores in bits, and their derivative by the dot products, over SCALE."""
    if SOFTCAP > 0:
        squashed = 1 - 2 / (tl.exp2(products * (2 * _LOG2_E * SCALE / SOFTCAP)) + 1)
        return squashed * (SOFTCAP * _LOG2_E), 1 - squashed * squashed
    else:
        return products * (SCALE * _LOG2_E), 1.0


@triton.jit
def _seen_by(own, first, seen, lasts, tokens):
    """The mask of the queries `own` and the keys `seen`."""
    visible = (seen[None, :] <= own[:, None]) & (seen[None, :] >= first[:, None])
    if lasts is not None:
        visible &= tl.load(lasts + seen, seen < tokens, other=2**30)[None, :] >= own[:, None]
    return visible


@triton.jit
def _spans_of(spans, tile):
    """Where the tile's pairs of bounds start and end in `spans`."""
    if spans is None:
        return 0, 2
    else:
        return tl.load(spans + tile), tl.load(spans + tile + 1)


@triton.jit(do_not_specialize=["tokens"])
def attention_forward(
    query, key, value, firsts, output, logsumexp, tokens, lasts, spans,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, V_WIDTH: tl.constexpr, V_PADDED: tl.constexpr,
    HELD: tl.constexpr, STREAMED: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    head, column = tl.program_id(0) // SPLIT, tl.program_id(0) % SPLIT * (V_PADDED // SPLIT)
    start = (tl.num_programs(1) - 1 - tl.program_id(1)) * HELD  # Later tokens tend to have more to do.
    own = start + tl.arange(0, HELD)
    first = tl.load(firsts + own, own < tokens, other=0)
    q = _load(query + head * WIDTH, own, tokens, 0, Q_STRIDE, WIDTH, PADDED)
    key += head // GROUP * WIDTH
    value += head // GROUP * V_WIDTH
    largest, mass = tl.full((HELD,), -1e30, tl.float32), tl.zeros((HELD,), tl.float32)
    total = tl.zeros((HELD, V_PADDED // SPLIT), tl.float32)
    first_span, last_span = _spans_of(spans, start // HELD)
    for span in range(first_span, last_span, 2):
        if spans is None:
            begin, end = tl.load(firsts + start), tl.minimum(start + HELD, tokens)
        else:
            begin, end = tl.load(spans + span), tl.load(spans + span + 1)
        for at in range(begin, end, STREAMED):
            seen = at + tl.arange(0, STREAMED)
            k = _load(key, seen, tokens, 0, K_STRIDE, WIDTH, PADDED)
            scores, _ = _scores(tl.dot(q, tl.trans(k)), SCALE, SOFTCAP)
            scores = tl.where(_seen_by(own, first, seen, lasts, tokens), scores, -2e30)
            larger = tl.maximum(largest, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - larger[:, None]), tl.exp2(largest - larger)
            largest, mass = larger, mass * decay + tl.sum(weights, 1)
            v = _load(value, seen, tokens, column, V_STRIDE, V_WIDTH, V_PADDED // SPLIT)
            total = tl.dot(weights.to(v.dtype), v, total * decay[:, None])
    _store(output, total / mass[:, None], head, own, tokens, column, HEADS, V_WIDTH)
    tl.store(logsumexp + head.to(tl.int64) * tokens + own, (largest + tl.log2(mass)) / _LOG2_E, own < tokens)


@triton.jit(do_not_specialize=["tokens"])
def attention_query_gradient(
    query, key, value, firsts, d_output, logsumexp, output, deltas, d_query, tokens, lasts, spans,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, V_WIDTH: tl.constexpr, V_PADDED: tl.constexpr,
    HELD: tl.constexpr, STREAMED: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """It also writes `deltas`, each query's dot product of the output and its gradient."""
    head, column = tl.program_id(0) // SPLIT, tl.program_id(0) % SPLIT * (PADDED // SPLIT)
    start = (tl.num_programs(1) - 1 - tl.program_id(1)) * HELD
    own = start + tl.arange(0, HELD)
    d_output += head * V_WIDTH
    delta = tl.zeros((HELD,), tl.float32)
    for part in tl.range(0, V_WIDTH, 64, num_stages=1):
        left = _load(d_output, own, tokens, part, HEADS * V_WIDTH, V_WIDTH, 64)
        right = _load(output + head * V_WIDTH, own, tokens, part, HEADS * V_WIDTH, V_WIDTH, 64)
        delta += tl.sum(left.to(tl.float32) * right.to(tl.float32), 1)
    tl.store(deltas + head.to(tl.int64) * tokens + own, delta, own < tokens)
    bits = tl.load(logsumexp + head.to(tl.int64) * tokens + own, own < tokens, other=0.0) * _LOG2_E
    first = tl.load(firsts + own, own < tokens, other=0)
    q = _load(query + head * WIDTH, own, tokens, 0, Q_STRIDE, WIDTH, PADDED)
    d_out = _load(d_output, own, tokens, 0, HEADS * V_WIDTH, V_WIDTH, V_PADDED)
    key += head // GROUP * WIDTH
    value += head // GROUP * V_WIDTH
    total = tl.zeros((HELD, PADDED // SPLIT), tl.float32)
    first_span, last_span = _spans_of(spans, start // HELD)
    for span in range(first_span, last_span, 2):
        if spans is None:
            begin, end = tl.load(firsts + start), tl.minimum(start + HELD, tokens)
        else:
            begin, end = tl.load(spans + span), tl.load(spans + span + 1)
        for at in range(begin, end, STREAMED):
            seen = at + tl.arange(0, STREAMED)
            k = _load(key, seen, tokens, 0, K_STRIDE, WIDTH, PADDED)
            v = _load(value, seen, tokens, 0, V_STRIDE, V_WIDTH, V_PADDED)
            scores, slope = _scores(tl.dot(q, tl.trans(k)), SCALE, SOFTCAP)
            weights = tl.where(
                _seen_by(own, first, seen, lasts, tokens), tl.exp2(scores - bits[:, None]), 0.0
            )
            d_scores = weights * (tl.dot(d_out, tl.trans(v)) - delta[:, None]) * slope
            if SPLIT > 1:
                k = _load(key, seen, tokens, column, K_STRIDE, WIDTH, PADDED // SPLIT)
            total = tl.dot(d_scores.to(k.dtype), k, total)
    _store(d_query, total * SCALE, head, own, tokens, column, HEADS, WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def attention_key_value_gradients(
    query, key, value, lasts, d_output, logsumexp, deltas, d_key, d_value, tokens, firsts, spans,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, V_WIDTH: tl.constexpr, V_PADDED: tl.constexpr,
    HELD: tl.constexpr, STREAMED: tl.constexpr, SPLIT: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """One gradient for each query head. Wide heads lack the registers for KEYS and VALUES together."""
    head, part = tl.program_id(0) // SPLIT, tl.program_id(0) % SPLIT
    column, v_column = part * (PADDED // SPLIT), part * (V_PADDED // SPLIT)
    start = tl.program_id(1) * HELD
    own = start + tl.arange(0, HELD)
    last = tl.load(lasts + own, own < tokens, other=-1)
    k = _load(key + head // GROUP * WIDTH, own, tokens, 0, K_STRIDE, WIDTH, PADDED)
    if KEYS:
        v = _load(value + head // GROUP * V_WIDTH, own, tokens, 0, V_STRIDE, V_WIDTH, V_PADDED)
    query += head * WIDTH
    d_output += head * V_WIDTH
    logsumexp += head.to(tl.int64) * tokens
    deltas += head.to(tl.int64) * tokens
    d_k = tl.zeros((HELD, PADDED // SPLIT), tl.float32)
    d_v = tl.zeros((HELD, V_PADDED // SPLIT), tl.float32)
    first_span, last_span = _spans_of(spans, start // HELD)
    for span in range(first_span, last_span, 2):
        if spans is None:
            begin, end = start, tl.load(lasts + tl.minimum(start + HELD, tokens) - 1) + 1
        else:
            begin, end = tl.load(spans + span), tl.load(spans + span + 1)
        for at in range(begin, end, STREAMED):
            seeing = at + tl.arange(0, STREAMED)
            q = _load(query, seeing, tokens, 0, Q_STRIDE, WIDTH, PADDED)
            bits = tl.load(logsumexp + seeing, seeing < tokens, other=0.0) * _LOG2_E
            scores, slope = _scores(tl.dot(k, tl.trans(q)), SCALE, SOFTCAP)
            visible = (seeing[None, :] >= own[:, None]) & (seeing[None, :] <= last[:, None])
            if firsts is not None:
                visible &= tl.load(firsts + seeing, seeing < tokens, other=0)[None, :] <= own[:, None]
            weights = tl.where(visible, tl.exp2(scores - bits[None, :]), 0.0)
            if KEYS:
                d_out = _load(d_output, seeing, tokens, 0, HEADS * V_WIDTH, V_WIDTH, V_PADDED)
                delta = tl.load(deltas + seeing, seeing < tokens, other=0.0)
                d_scores = weights * (tl.dot(v, tl.trans(d_out)) - delta[None, :]) * slope
                if SPLIT > 1:
                    q = _load(query, seeing, tokens, column, Q_STRIDE, WIDTH, PADDED // SPLIT)
                d_k = tl.dot(d_scores.to(q.dtype), q, d_k)
            if VALUES:
                if SPLIT > 1 or not KEYS:
                    d_out = _load(
                        d_output, seeing, tokens, v_column, HEADS * V_WIDTH, V_WIDTH, V_PADDED // SPLIT
                    )
                d_v = tl.dot(weights.to(d_out.dtype), d_out, d_v)
    if KEYS:
        _store(d_key, d_k * SCALE, head, own, tokens, column, HEADS, WIDTH)
    if VALUES:
        _store(d_value, d_v, head, own, tokens, v_column, HEADS, V_WIDTH)
