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

from train.model.attention import Segments
from train.model.fused.attention import Attended, AttentionHalf, LayerInputs, flat_tokens
from train.model.fused.mlp import Expanded, Mlp, WideMlp
from train.model.fused.probe import DOWN, GATE_UP, LayerShape
from train.model.fused.projections import Flat, Group, Shrunk
from train.model.layer import QuantizedLayer


@dataclass
class _Pass:
    """What one call leaves for its backward."""

    batch: LayerInputs
    mlp: Mlp
    down_xas: Shrunk = ()  # These are narrow, so they stay even if the rest is recomputed.
    kept: tuple[Attended, Expanded] | None = None


class FusedLayer(AttentionHalf):
    def __init__(self, layer: QuantizedLayer, shape: LayerShape, device: torch.device) -> None:
        super().__init__(layer, shape, device)
        groups = Group(layer, GATE_UP, device), Group(layer, DOWN, device)
        self._mlp = Mlp(*groups)
        self._training_mlp = WideMlp(*groups) if WideMlp.serves(*groups, device) else self._mlp

    def __call__(self, hidden: Tensor, segments: Segments, cos: Tensor, sin: Tensor) -> Tensor:
        differentiated = torch.is_grad_enabled()
        trains = differentiated and self._lora is not None and self._lora.requires_grad
        state = _Pass(LayerInputs.of(hidden, segments, cos, sin), self._training_mlp if trains else self._mlp)
        return _LayerFunction.apply(
            hidden, self._lora, self, state, differentiated and not self._layer.recompute
        )

    def forward(self, hidden: Tensor, state: _Pass, keep: bool) -> Tensor:
        flat = self.gathered()
        attended, expanded = self._expand(flat_tokens(hidden), state, flat, keep)
        (update,), state.down_xas = state.mlp.contract(expanded, flat)
        state.kept = (attended, expanded) if keep else None
        return update.view(hidden.shape) + attended.middle.view(hidden.shape)

    def backward(self, x: Tensor, dy: Tensor, state: _Pass, flat: Flat) -> Tensor:
        mlp = state.mlp
        # This comes first, so that down's matrix is freed before a recomputation holds the others.
        buffer, dybs = mlp.down.input_gradient([dy], flat)
        # Backward spoils the activations, so a second one over the same graph recomputes them.
        (attended, expanded), state.kept = state.kept or self._expand(x, state, flat, True), None
        mlp.swiglu_backward(expanded, buffer, dy, flat, state.down_xas, dybs)
        del buffer
        buffer, dybs = mlp.gate_up.input_gradient(expanded.gate_up, flat)
        d_middle = self._norms[1].backward(attended.middle, self._gains[1], buffer, dy)
        mlp.finish_gradients(buffer, expanded, flat, dybs)
        del buffer, expanded
        return self.attention_backward(x, d_middle, state.batch, attended, flat)

    def _expand(self, x: Tensor, state: _Pass, flat: Flat, for_backward: bool) -> tuple[Attended, Expanded]:
        """Forward as far as gate and up, from x [tokens, width]."""
        attended, normed = self.attend(x, state.batch, flat)
        return attended, state.mlp.expand(normed, flat, for_backward)


class _LayerFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, lora: Tensor | None, layer: FusedLayer, state: _Pass, keep: bool
    ) -> Tensor:
        ctx.save_for_backward(hidden)
        ctx.layer, ctx.state = layer, state
        return layer.forward(hidden, state, keep)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        x = flat_tokens(*ctx.saved_tensors)
        flat = ctx.layer.gathered(holding=True, wants_gradient=ctx.needs_input_grad[1])
        dx = ctx.layer.backward(x, flat_tokens(d_output), ctx.state, flat)
        return dx.view(d_output.shape), flat.d_lora, None, None, None
