"""SwiGLU's backward, together with the three LoRA gradients that read its wide activations.

    h = silu(gate) * up       down's dA = s d_lowᵀ h       gate's dB = s d_gateᵀ xa, and up's likewise

These are the layer's widest tensors. Here each is read once, and h is never written out.
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from prep.format.layout import MatrixSpec
from train.kernels.launch import Launch, ceil_div, multiprocessors
from train.kernels.linear.lora import LoraTileConfig
from train.kernels.swiglu import swiglu_gradients

# The quickest of twelve that fit any GPU's shared memory, on Llama-3-8B's shapes on an H100.
STRIP = LoraTileConfig(32, 64, 4, 4)
_LARGEST_RANK = 64  # three sums of this width are held in registers


@triton.jit(do_not_specialize=["tokens"])
def _swiglu_lora_backward(
    gate_up, gradient, xa, dyb, da, db, tokens, a_scale, b_scale, width,
    LORA_RANK: tl.constexpr, PADDED_RANK: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr,
    STAGES: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    column = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inner = tl.arange(0, PADDED_RANK)[:, None]
    down_sum = tl.zeros((PADDED_RANK, WIDTH), tl.float32)
    gate_sum, up_sum = tl.zeros_like(down_sum), tl.zeros_like(down_sum)
    for first in tl.range(0, tokens, TOKENS, num_stages=STAGES):
        token = first + tl.arange(0, TOKENS)
        live = (token < tokens)[:, None] & (column < width)
        start = token[:, None].to(tl.int64) * width
        gate = gate_up + 2 * start + column
        g, u = tl.load(gate, live, other=0.0), tl.load(gate + width, live, other=0.0)
        d_gate, d_up, output = swiglu_gradients(g, u, tl.load(gradient + start + column, live, other=0.0))
        tl.store(gate, d_gate, live)
        tl.store(gate + width, d_up, live)
        wanted = (token < tokens)[None, :] & (inner < LORA_RANK)
        narrow = token[None, :].to(tl.int64) * LORA_RANK
        down_sum = tl.dot(tl.load(dyb + narrow + inner, wanted, other=0.0), output, down_sum)
        gate_sum = tl.dot(tl.load(xa + 2 * narrow + inner, wanted, other=0.0), d_gate, gate_sum)
        up_sum = tl.dot(tl.load(xa + 2 * narrow + LORA_RANK + inner, wanted, other=0.0), d_up, up_sum)
    inside = (inner < LORA_RANK) & (column < width)
    dtype = da.dtype.element_ty
    tl.store(da + inner * width + column, (down_sum * a_scale).to(dtype), inside)
    tl.store(db + column * LORA_RANK + inner, (gate_sum * b_scale).to(dtype), inside)
    tl.store(db + (width + column) * LORA_RANK + inner, (up_sum * b_scale).to(dtype), inside)


def pays_off(gate_up: MatrixSpec, down: MatrixSpec, device: torch.device) -> bool:
    """There is one program for each strip of the width, and those must about fill the GPU."""
    strips = ceil_div(down.columns, STRIP.width)
    return gate_up.lora_rank == down.lora_rank <= _LARGEST_RANK and 4 * strips >= 3 * multiprocessors(device)


class SwiGluLoraBackward:
    """`gate_up` is the two matrices joined. Every tensor is contiguous."""

    def __init__(self, gate_up: MatrixSpec, down: MatrixSpec) -> None:
        self._grid = (ceil_div(down.columns, STRIP.width), 1, 1)
        self._launch = Launch(
            _swiglu_lora_backward,
            a_scale=float(down.lora_scale),
            b_scale=float(gate_up.lora_scale),
            width=down.columns,
            LORA_RANK=down.lora_rank,
            PADDED_RANK=max(triton.next_power_of_2(down.lora_rank), 16),
            TOKENS=STRIP.tokens,
            WIDTH=STRIP.width,
            STAGES=STRIP.stages,
            num_warps=STRIP.warps,
        )

    def __call__(
        self, gate_up: Tensor, gradient: Tensor, xa: Tensor, dyb: Tensor, da: Tensor, db: Tensor
    ) -> None:
        """Overwrites `gate_up` with its gradient. `xa` and `db` are gate and up's; `dyb` and `da` down's."""
        self._launch(self._grid, gate_up, gradient, xa, dyb, da, db, gate_up.shape[0])
