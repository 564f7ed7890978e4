"""A whole Llama-style decoder layer as one autograd function, with its backward written out.

    middle = x + o(attention(rotate(q(n)), rotate(k(n)), v(n)))     n = norm(x)
    output = middle + down(silu(gate(m)) * up(m))                   m = norm(middle)

Backward overwrites each activation with its gradient. It gets n, m and the SwiGLU product back from the
kernels that differentiate them, so those are never kept, and a recomputation never runs `down`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from train.kernels.swiglu import SwiGlu
from train.model.attention import Segments
from train.model.fused_group import Flat, Group, Lows
from train.model.fused_half import Attended, AttentionHalf, Batch, flat_tokens
from train.model.fused_probe import DOWN, GATE_UP, LayerShape
from train.model.layers import PackedLayer


@dataclass
class _Activations:
    attended: Attended
    gate_up: list[Tensor]
    lows: list[Lows]  # of gate and up, and of down


class FusedLayer(AttentionHalf):
    def __init__(self, layer: PackedLayer, shape: LayerShape, device: torch.device) -> None:
        super().__init__(layer, shape, device)
        self._gate_up, self._down = Group(layer, GATE_UP, device), Group(layer, DOWN, device)
        self._swiglu = SwiGlu(self._gate_up.widths[0], self._gate_up.strides[0])

    def __call__(self, hidden: Tensor, segments: Segments, cos: Tensor, sin: Tensor) -> Tensor:
        batch = Batch.of(hidden, segments, cos, sin)
        keep = torch.is_grad_enabled() and not self._layer.recompute
        return _LayerFunction.apply(hidden, self._lora, self, batch, keep)

    def expand(self, x: Tensor, batch: Batch, flat: Flat) -> _Activations:
        """Forward as far as gate and up, from x [tokens, width]."""
        attended, normed = self.attend(x, batch, flat)
        gate_up, gate_up_lows = self._gate_up.forward(normed, flat)
        return _Activations(attended, gate_up, [gate_up_lows, [None]])

    def contract(self, kept: _Activations, flat: Flat, shape: torch.Size) -> Tensor:
        """The rest of forward."""
        product = self._swiglu.forward(*self._gate_up.parts(kept.gate_up))
        (update,), kept.lows[1] = self._down.forward(product, flat)
        return update.view(shape) + kept.attended.middle.view(shape)

    def backward(self, x: Tensor, dy: Tensor, batch: Batch, kept: _Activations, flat: Flat) -> Tensor:
        return self.attention_backward(x, self._mlp_backward(dy, kept, flat), batch, kept.attended, flat)

    def _mlp_backward(self, dy: Tensor, kept: _Activations, flat: Flat) -> Tensor:
        gate_up, kept.gate_up = kept.gate_up, []  # so that it is freed before attention's backward
        buffer, d_lows = self._down.input_gradient([dy], flat)
        gate, up = self._gate_up.parts(gate_up)
        self._swiglu.backward(gate, up, buffer)
        self._down.lora_gradients(buffer, [dy], flat, kept.lows[1], d_lows)
        del buffer
        buffer, d_lows = self._gate_up.input_gradient(gate_up, flat)
        d_middle = self._norms[1].backward(kept.attended.middle, self._gains[1], buffer, dy)
        self._gate_up.lora_gradients(buffer, gate_up, flat, kept.lows[0], d_lows)
        return d_middle


class _LayerFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, lora: Tensor | None, layer: FusedLayer, batch: Batch, keep: bool
    ) -> Tensor:
        flat = layer.gathered()
        kept = layer.expand(flat_tokens(hidden), batch, flat)
        ctx.save_for_backward(hidden)
        ctx.layer, ctx.batch, ctx.kept = layer, batch, kept if keep else None
        return layer.contract(kept, flat, hidden.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        x, flat = flat_tokens(*ctx.saved_tensors), ctx.layer.gathered(ctx.needs_input_grad[1])
        # Backward spoils the activations, so a second one over the same graph recomputes them.
        kept, ctx.kept = ctx.kept or ctx.layer.expand(x, ctx.batch, flat), None
        dx = ctx.layer.backward(x, flat_tokens(d_output), ctx.batch, kept, flat)
        return dx.view(d_output.shape), flat.d_lora, None, None, None
