"""SwiGLU and GeGLU, activation(gate) * up, with a backward that allocates nothing."""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from loftshard.kernels.launch import Launch, ceil_div, gdc_wait

_CHUNK = 1024


@triton.jit
def swiglu_derivative(g, u, d):
    """In float32, from gate, up and the output's gradient: the gradients of gate and of up, and silu(gate)."""
    sigmoid = tl.sigmoid(g)
    silu = g * sigmoid
    return d * u * (sigmoid + silu * (1 - sigmoid)), d * silu, silu


@triton.jit
def _geglu_derivative(g, u, d):
    """The same for GELU's tanh form, which is g * sigmoid(√(8/π) (g + 0.044715 g³))."""
    sigmoid = tl.sigmoid(g * (1.5957691216 + 0.0713548163 * g * g))
    gelu = g * sigmoid
    return d * u * (sigmoid + gelu * (1 - sigmoid) * (1.5957691216 + 0.2140644488 * g * g)), d * gelu, gelu


@triton.jit
def glu_gradients(gate, up, gradient, GELU: tl.constexpr):
    """In the inputs' dtype: those of gate and of up; and the output, recomputed."""
    g, u, d = gate.to(tl.float32), up.to(tl.float32), gradient.to(tl.float32)
    d_gate, d_up, activated = _geglu_derivative(g, u, d) if GELU else swiglu_derivative(g, u, d)
    return d_gate.to(gate.dtype), d_up.to(gate.dtype), (activated * u).to(gate.dtype)


@triton.jit
def _own_chunk(WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    """This program's token and columns, and which of those exist."""
    CHUNKS: tl.constexpr = (WIDTH + CHUNK - 1) // CHUNK
    token = (tl.program_id(0) // CHUNKS).to(tl.int64)
    column = tl.program_id(0) % CHUNKS * CHUNK + tl.arange(0, CHUNK)
    return token, column, column < WIDTH


@triton.jit
def _swiglu_forward(
    gate, up, out,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, CHUNK: tl.constexpr, GELU: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    token, column, live = _own_chunk(WIDTH, CHUNK)
    g = tl.load(gate + token * STRIDE + column, live, other=0.0)
    u = tl.load(up + token * STRIDE + column, live, other=0.0)
    tl.store(out + token * WIDTH + column, glu_gradients(g, u, u, GELU)[2], live)


@triton.jit
def _swiglu_backward(
    gate, up, gradient,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, CHUNK: tl.constexpr, GELU: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    token, column, live = _own_chunk(WIDTH, CHUNK)
    gate, up, gradient = gate + token * STRIDE, up + token * STRIDE, gradient + token * WIDTH
    g, u = tl.load(gate + column, live, other=0.0), tl.load(up + column, live, other=0.0)
    d_gate, d_up, output = glu_gradients(g, u, tl.load(gradient + column, live, other=0.0), GELU)
    tl.store(gate + column, d_gate, live)
    tl.store(up + column, d_up, live)
    tl.store(gradient + column, output, live)


class SwiGlu:
    """`gate` and `up` are [tokens, width], with `stride` elements from one token to the next."""

    def __init__(self, width: int, stride: int, gelu: bool = False) -> None:
        self._width, self._chunks = width, ceil_div(width, _CHUNK)
        self._forward = Launch(_swiglu_forward, WIDTH=width, STRIDE=stride, CHUNK=_CHUNK, GELU=gelu)
        self._backward = Launch(_swiglu_backward, WIDTH=width, STRIDE=stride, CHUNK=_CHUNK, GELU=gelu)

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        out = gate.new_empty((gate.shape[0], self._width))
        self._forward((gate.shape[0] * self._chunks, 1, 1), gate, up, out)
        return out

    def backward(self, gate: Tensor, up: Tensor, gradient: Tensor) -> None:
        """Overwrites `gate` and `up` with their gradients, and `gradient` with the output, recomputed."""
        self._backward((gate.shape[0] * self._chunks, 1, 1), gate, up, gradient)
