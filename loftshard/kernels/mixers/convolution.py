"""A causal depthwise convolution of a few taps, with an optional SiLU, that starts afresh at each example."""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from loftshard.kernels.launch import Launch, ceil_div, gdc_wait
from loftshard.kernels.swiglu import swiglu_derivative

_TILE_TOKENS, _TILE_CHANNELS = 16, 128  # the quickest of eight on an H200


@triton.jit(do_not_specialize=["tokens"])
def _short_convolution(
    x, taps, bias, limits, gradient, out, tokens,
    CHANNELS: tl.constexpr, STRIDE: tl.constexpr, TAPS: tl.constexpr, STEP: tl.constexpr, BIAS: tl.constexpr,
    EPILOGUE: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A token reads itself and others at multiples of STEP, as far as its limit. The last tap is its own."""
    if EARLY:
        gdc_wait()
    ACROSS: tl.constexpr = (CHANNELS + WIDTH - 1) // WIDTH
    token = (tl.program_id(0) // ACROSS * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    # For each token, or the compiler would pass the taps through shared memory.
    channel = (
        tl.program_id(0) % ACROSS * WIDTH + tl.arange(0, WIDTH)[None, :] + tl.zeros((TOKENS, 1), tl.int32)
    )
    inside = channel < CHANNELS
    live = (token < tokens) & inside
    room = tl.abs(tl.load(limits + token, token < tokens, other=0) - token)
    total = tl.zeros((TOKENS, WIDTH), tl.float32)
    if BIAS:
        total += tl.load(bias + channel, inside, other=0.0).to(tl.float32)
    for away in tl.static_range(TAPS):
        near = room >= away * (STEP if STEP > 0 else -STEP)
        values = tl.load(x + (token + away * STEP) * STRIDE + channel, live & near, other=0.0)
        tap = tl.load(taps + (TAPS - 1 - away) * CHANNELS + channel, inside, other=0.0)
        total += values.to(tl.float32) * tap.to(tl.float32)
    at = token * CHANNELS + channel
    if EPILOGUE == "silu":
        total *= tl.sigmoid(total)
    elif EPILOGUE == "silu backward":
        total = swiglu_derivative(total, 1.0, tl.load(gradient + at, live, other=0.0).to(tl.float32))[0]
    tl.store(out + at, total.to(out.dtype.element_ty), live)


@cache
def _launch_for(
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    stride: int,
    step: int,
    bias: bool,
    epilogue: str,
) -> Launch:
    """`shape` is [taps, channels]. A `Launch` serves one device and dtype."""
    fixed = {"TAPS": shape[0], "CHANNELS": shape[1], "STRIDE": stride, "STEP": step, "BIAS": bias}
    return Launch(_short_convolution, EPILOGUE=epilogue, TOKENS=_TILE_TOKENS, WIDTH=_TILE_CHANNELS, **fixed)


def _run(
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    limits: Tensor,
    step: int,
    epilogue: str = "",
    gradient: Tensor | None = None,
) -> Tensor:
    launch = _launch_for(x.device, x.dtype, taps.shape, x.stride(0), step, bias is not None, epilogue)
    out, (tokens, channels) = x.new_empty(x.shape), x.shape
    programs = ceil_div(tokens, _TILE_TOKENS) * ceil_div(channels, _TILE_CHANNELS)
    optional = taps if bias is None else bias, limits, out if gradient is None else gradient
    launch((programs, 1, 1), x, taps, *optional, out, tokens)
    return out


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        reach: tuple[Tensor, Tensor],
        dilation: int,
        silu: bool,
    ) -> Tensor:
        ctx.save_for_backward(x, taps, bias)
        ctx.reach, ctx.dilation, ctx.silu = reach, dilation, silu
        return _run(x, taps, bias, reach[0], -dilation, "silu" if silu else "")

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, taps, bias), (firsts, lasts), gradient = ctx.saved_tensors, ctx.reach, gradient.contiguous()
        if ctx.silu:
            gradient = _run(x, taps, bias, firsts, -ctx.dilation, "silu backward", gradient)
        d_taps = d_bias = None
        if ctx.needs_input_grad[1]:
            room = (torch.arange(len(x), device=x.device) - firsts)[:, None]
            shifts = reversed(range(0, len(taps) * ctx.dilation, ctx.dilation))
            d_taps = torch.stack([(gradient * x.roll(s, 0).where(room >= s, 0)).sum(0) for s in shifts])
        if ctx.needs_input_grad[2]:
            d_bias = gradient.sum(0)
        return _run(gradient, taps, None, lasts, ctx.dilation), d_taps, d_bias, None, None, None


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, reach: tuple[Tensor, Tensor], dilation: int, silu: bool
) -> Tensor:
    """Under autograd. x is [tokens, channels] and `weight` [channels, taps].

    `reach` is int32 [tokens] twice: the first token of each token's example, and the last.
    """
    return _Convolution.apply(*_operands(x, weight, bias), reach, dilation, silu)


def convolve_with_backward(
    x: Tensor, weight: Tensor, bias: Tensor | None, reach: tuple[Tensor, Tensor], dilation: int, silu: bool
) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
    """The same outside autograd: the output, and a function from its contiguous gradient to that of x alone."""
    x, taps, bias = _operands(x, weight, bias)

    def backward(gradient: Tensor) -> list[Tensor]:
        if silu:
            gradient = _run(x, taps, bias, reach[0], -dilation, "silu backward", gradient)
        return [_run(gradient, taps, None, reach[1], dilation)]

    return _run(x, taps, bias, reach[0], -dilation, "silu" if silu else ""), backward


def _operands(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    taps = weight.T.contiguous().to(x.dtype)
    return x if x.stride(1) == 1 else x.contiguous(), taps, None if bias is None else bias.to(x.dtype)
