"""A causal depthwise convolution of a few taps, with an optional SiLU, that starts afresh at each example.

In a prefix tree, a token reads its ancestors. Backward runs within each node, and then adds what crosses the forks.
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from loftshard.data.prefix_tree import PrefixTree
from loftshard.kernels.launch import Launch, ceil_div, gdc_wait
from loftshard.kernels.mixers.forks import Taps, taps_of
from loftshard.kernels.swiglu import swiglu_derivative

_TILE_TOKENS, _TILE_CHANNELS = 16, 128  # the quickest of eight on an H200


@triton.jit(do_not_specialize=["tokens"])
def _short_convolution(
    x, taps, bias, limits, gradient, out, tokens,
    CHANNELS: tl.constexpr, STRIDE: tl.constexpr, TAPS: tl.constexpr, STEP: tl.constexpr, BIAS: tl.constexpr,
    EPILOGUE: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, TREE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A token reads itself and others at multiples of STEP, as far as its limit. The last tap is its own.

    In a TREE, `limits` is instead [TAPS, tokens]: the tokens that each reads, or -1.
    """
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
        if TREE:
            source = tl.load(limits + away * tokens + token, token < tokens, other=-1).to(tl.int64)
            near = source >= 0
        else:
            near = room >= away * (STEP if STEP > 0 else -STEP)
            source = token + away * STEP
        values = tl.load(x + source * STRIDE + channel, live & near, other=0.0)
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
    tree: bool,
) -> Launch:
    """`shape` is [taps, channels]. A `Launch` serves one device and dtype."""
    fixed = {"TAPS": shape[0], "CHANNELS": shape[1], "STRIDE": stride, "STEP": step, "BIAS": bias}
    return Launch(
        _short_convolution, EPILOGUE=epilogue, TREE=tree, TOKENS=_TILE_TOKENS, WIDTH=_TILE_CHANNELS, **fixed
    )


def _run(
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    limits: Tensor,
    step: int,
    epilogue: str = "",
    gradient: Tensor | None = None,
) -> Tensor:
    launch = _launch_for(
        x.device, x.dtype, taps.shape, x.stride(0), step, bias is not None, epilogue, limits.ndim > 1
    )
    out, (tokens, channels) = x.new_empty(x.shape), x.shape
    programs = ceil_div(tokens, _TILE_TOKENS) * ceil_div(channels, _TILE_CHANNELS)
    optional = taps if bias is None else bias, limits, out if gradient is None else gradient
    launch((programs, 1, 1), x, taps, *optional, out, tokens)
    return out


@dataclass(frozen=True)
class _Call:
    """All of a call but its operands."""

    reach: tuple[Tensor, Tensor]
    dilation: int
    silu: bool
    forks: Taps | None

    def forward(self, x: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
        return _run(x, taps, bias, self._limits, -self.dilation, "silu" if self.silu else "")

    def backward(
        self, x: Tensor, taps: Tensor, bias: Tensor | None, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of x and of the sums before the SiLU."""
        if self.silu:
            gradient = _run(x, taps, bias, self._limits, -self.dilation, "silu backward", gradient)
        d_x = _run(gradient, taps, None, self.reach[1], self.dilation)
        if forks := self.forks:
            terms = gradient.index_select(0, forks.readers).mul_(taps.index_select(0, forks.taps))
            d_x.index_add_(0, forks.read, forks.sums @ terms)
        return d_x, gradient

    def read(self, x: Tensor, away: int) -> Tensor:
        """What each token multiplies by the tap that is `away` before its own."""
        if self.forks:
            sources = self.forks.sources[away]
            return x.index_select(0, sources.clamp(min=0)).where(sources[:, None] >= 0, 0)
        room = torch.arange(len(x), device=x.device) - self.reach[0]
        return x.roll(away * self.dilation, 0).where(room[:, None] >= away * self.dilation, 0)

    @property
    def _limits(self) -> Tensor:
        return self.forks.sources if self.forks else self.reach[0]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, x: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, taps, bias)
        ctx.call = call
        return call.forward(x, taps, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, taps, bias = ctx.saved_tensors
        d_x, gradient = ctx.call.backward(x, taps, bias, gradient.contiguous())
        d_taps = d_bias = None
        if ctx.needs_input_grad[2]:
            d_taps = torch.stack(
                [(gradient * ctx.call.read(x, away)).sum(0) for away in reversed(range(len(taps)))]
            )
        if ctx.needs_input_grad[3]:
            d_bias = gradient.sum(0)
        return None, d_x, d_taps, d_bias


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, reach: tuple[Tensor, Tensor], dilation: int, silu: bool,
    tree: PrefixTree | None = None,
) -> Tensor:  # fmt: skip
    """Under autograd. x is [tokens, channels] and `weight` [channels, taps].

    `reach` is int32 [tokens] twice: the first token of each token's example, or of its node of `tree`, and the last.
    """
    return _Convolution.apply(*_operands(x, weight, bias, reach, dilation, silu, tree))


def convolve_with_backward(
    x: Tensor, weight: Tensor, bias: Tensor | None, reach: tuple[Tensor, Tensor], dilation: int, silu: bool,
    tree: PrefixTree | None = None,
) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:  # fmt: skip
    """The same outside autograd: the output, and a function from its contiguous gradient to that of x alone."""
    call, x, taps, bias = _operands(x, weight, bias, reach, dilation, silu, tree)
    return call.forward(x, taps, bias), lambda gradient: [call.backward(x, taps, bias, gradient)[0]]


def _operands(
    x: Tensor, weight: Tensor, bias: Tensor | None, reach: tuple[Tensor, Tensor], dilation: int, silu: bool,
    tree: PrefixTree | None,
) -> tuple[_Call, Tensor, Tensor, Tensor | None]:  # fmt: skip
    taps = weight.T.contiguous().to(x.dtype)
    forks = tree.table(taps_of, len(taps), dilation, x.device, x.dtype) if tree else None
    x = x if x.stride(1) == 1 else x.contiguous()
    return _Call(reach, dilation, silu, forks), x, taps, None if bias is None else bias.to(x.dtype)
