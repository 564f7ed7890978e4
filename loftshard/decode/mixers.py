"""A hybrid layer's short convolution and gated delta rule, with their state in each row's cache.

Both serve whole prompts, which start at position 0, and steps of one token.
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from loftshard.decode.places import Places, locate, strided
from loftshard.kernels.launch import Launch, ceil_div, gdc_wait

_CHANNELS_AT_ONCE = 512
_STATE_ROWS = 32


@triton.jit(do_not_specialize=["start", "x_token", "stepping"])
def _convolve_with_cache(
    anchor, rows, positions, start, x, x_token, weight, bias, out, stepping,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr, BIAS: tl.constexpr, SILU: tl.constexpr,
    AT_ONCE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """The state is a ring of the last inputs, by position. A step reads every place but the one that it writes."""
    if EARLY:
        gdc_wait()
    RING: tl.constexpr = (TAPS - 1) * DILATION + 1
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    live, position = channel < CHANNELS, tl.load(positions + token)
    ring = locate(anchor, tl.load(rows + token) + start) + channel
    own = tl.load(x + token * x_token + channel, live, other=0.0)
    taps = weight + channel * TAPS + (TAPS - 1)
    total = own.to(tl.float32) * tl.load(taps, live, other=0.0).to(tl.float32)
    for tap in tl.static_range(1, TAPS):
        earlier = position - tap * DILATION
        seen = live & (earlier >= 0)
        kept = tl.load(ring + (earlier + RING) % RING * CHANNELS, seen & (stepping != 0), other=0.0)
        given = tl.load(x + (token - tap * DILATION) * x_token + channel, seen & (stepping == 0), other=0.0)
        total += (kept.to(tl.float32) + given.to(tl.float32)) * tl.load(taps - tap, live, other=0.0).to(
            tl.float32
        )
    if BIAS:
        total += tl.load(bias + channel, live, other=0.0).to(tl.float32)
    if SILU:
        total *= tl.sigmoid(total)
    tl.store(out + token * CHANNELS + channel, total.to(out.dtype.element_ty), live)
    later = tl.load(positions + token + RING, (stepping == 0) & (token + RING < tl.num_programs(0)), other=0)
    tl.store(
        ring + position % RING * CHANNELS, own.to(anchor.dtype.element_ty), live & (later != position + RING)
    )


@triton.jit(do_not_specialize=["start", "q_token", "q_head", "k_token", "k_head", "v_token", "v_head"])
def _delta_rule_with_cache(
    anchor, rows, positions, start, query, q_token, q_head, key, k_token, k_head, value, v_token, v_head,
    g, beta, cu_seqlens, out,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, V_WIDTH: tl.constexpr,
    SCALE: tl.constexpr, NORMALIZE: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Carry some rows of one head's state S [values, keys] through one example, a token at a time."""
    if EARLY:
        gdc_wait()
    example, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    row, column = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)
    first, end = tl.load(cu_seqlens + example), tl.load(cu_seqlens + example + 1)
    at = (
        locate(anchor, tl.load(rows + first) + start)
        + (head * V_WIDTH + row[:, None]) * WIDTH
        + column[None, :]
    )
    live = (row < V_WIDTH)[:, None] & (column < WIDTH)[None, :]
    state = tl.load(at, live & (tl.load(positions + first) > 0), other=0.0)
    for index in range(first, end):
        token = tl.cast(index, tl.int64)
        q = tl.load(query + token * q_token + head // GROUP * q_head + column, column < WIDTH, other=0.0)
        k = tl.load(key + token * k_token + head // GROUP * k_head + column, column < WIDTH, other=0.0)
        v = tl.load(value + token * v_token + head * v_head + row, row < V_WIDTH, other=0.0)
        q, k = q.to(tl.float32), k.to(tl.float32)
        if NORMALIZE:
            q *= tl.rsqrt(tl.sum(q * q, 0) + 1e-6)
            k *= tl.rsqrt(tl.sum(k * k, 0) + 1e-6)
        state *= tl.exp(tl.load(g + token * HEADS + head).to(tl.float32))
        rate = tl.load(beta + token * HEADS + head).to(tl.float32)
        state += (rate * (v.to(tl.float32) - tl.sum(state * k[None, :], 1)))[:, None] * k[None, :]
        result = tl.sum(state * q[None, :], 1) * SCALE
        tl.store(out + (token * HEADS + head) * V_WIDTH + row, result.to(out.dtype.element_ty), row < V_WIDTH)
    tl.store(at, state, live)


class CachedConvolution:
    """`arguments` are those of `causal_conv1d_fn`, but with the input as [rows, length, channels]."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        (channels, taps), dilation = arguments["weight"].shape, arguments.get("dilation", 1)
        if (activation := arguments.get("activation")) not in (None, "silu", "swish"):
            raise NotImplementedError(f"its convolution's activation is {activation}")
        self.dtype: torch.dtype = arguments["hidden_states"].dtype
        self.elements: int = ((taps - 1) * dilation + 1) * channels
        self._launch = Launch(
            _convolve_with_cache, CHANNELS=channels, TAPS=taps, DILATION=dilation, SILU=bool(activation),
            BIAS=arguments.get("bias") is not None, AT_ONCE=_CHANNELS_AT_ONCE,
        )  # fmt: skip

    def __call__(self, places: Places, arguments: Mapping[str, Any], _: Tensor, stepping: bool) -> Tensor:
        x, weight, bias = arguments["hidden_states"], arguments["weight"].contiguous(), arguments.get("bias")
        out, grid = x.new_empty(x.shape), (len(places.rows), ceil_div(len(weight), _CHANNELS_AT_ONCE), 1)
        bias = weight if bias is None else bias
        self._launch(grid, *places, *strided(x.flatten(0, 1)), weight, bias, out, int(stepping))
        return out


class CachedDeltaRule:
    """`arguments` are those of `chunk_gated_delta_rule`: [rows, length, heads, ...]."""

    dtype = torch.float32

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        (key_heads, width), (heads, v_width) = arguments["key"].shape[2:], arguments["value"].shape[2:]
        self.elements: int = heads * v_width * width
        self._launch = Launch(
            _delta_rule_with_cache, HEADS=heads, GROUP=heads // key_heads, WIDTH=width, V_WIDTH=v_width,
            PADDED=triton.next_power_of_2(width), SCALE=width**-0.5, ROWS=_STATE_ROWS,
            NORMALIZE=bool(arguments.get("use_qk_l2norm_in_kernel")),
        )  # fmt: skip

    def __call__(self, places: Places, arguments: Mapping[str, Any], cu_seqlens: Tensor, _: bool) -> Tensor:
        qkv = [each for name in ("query", "key", "value") for each in strided(arguments[name].flatten(0, 1))]
        out = arguments["value"].new_empty(arguments["value"].shape)
        grid = (len(cu_seqlens) - 1) * out.shape[2], ceil_div(out.shape[3], _STATE_ROWS), 1
        self._launch(
            grid, *places, *qkv, arguments["g"].contiguous(), arguments["beta"].contiguous(), cu_seqlens, out
        )
        return out


MIXERS: dict[str, type[CachedConvolution | CachedDeltaRule]] = {
    "causal_conv1d_fn": CachedConvolution,
    "chunk_gated_delta_rule": CachedDeltaRule,
}
