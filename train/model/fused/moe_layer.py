"""A layer with Llama's attention half, fused, and an MoE block after it.

    output = middle + mlp(norm(middle))

Such a layer does little arithmetic for each token, so it is bound by the host's launch overhead.
`mlp` is the family's own module under autograd, with its router and any shared experts.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from train.model.attention import Segments
from train.model.fused.attention import Attended, AttentionHalf, LayerInputs, flat_tokens
from train.model.fused.probe import LayerShape
from train.model.fused.projections import Flat
from train.model.layer import QuantizedLayer


class MoeLayer(AttentionHalf):
    def __init__(self, layer: QuantizedLayer, shape: LayerShape, device: torch.device) -> None:
        super().__init__(layer, shape, device)
        self._mlp: Callable[[Tensor], Tensor] = layer.module.get_submodule("mlp")
        self._mlp_matrices = [m for m in layer.spec.matrices if m.name.startswith(f"{layer.spec.name}.mlp.")]

    def __call__(self, hidden: Tensor, segments: Segments, cos: Tensor, sin: Tensor) -> Tensor:
        batch = LayerInputs.of(hidden, segments, cos, sin)
        keep = torch.is_grad_enabled() and not self._layer.recompute
        middle, normed = _HalfFunction.apply(hidden, self._lora, self, batch, keep)
        return middle + self._layer.run_part(self._mlp, self._mlp_matrices, normed)

    def backward(
        self, x: Tensor, d_middle: Tensor, d_normed: Tensor, batch: LayerInputs, kept: Attended, flat: Flat
    ) -> Tensor:
        # The kernel overwrites this gradient, which autograd may have given to others too.
        d_middle = self._norms[1].backward(kept.middle, self._gains[1], d_normed.clone(), d_middle)
        return self.attention_backward(x, d_middle, batch, kept, flat)


class _HalfFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, lora: Tensor | None, layer: MoeLayer, batch: LayerInputs, keep: bool
    ) -> tuple[Tensor, Tensor]:
        kept, normed = layer.attend(flat_tokens(hidden), batch, layer.gathered())
        ctx.save_for_backward(hidden)
        ctx.layer, ctx.batch, ctx.kept = layer, batch, kept if keep else None
        return kept.middle.view(hidden.shape), normed.view(hidden.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_middle: Tensor, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        x = flat_tokens(*ctx.saved_tensors)
        flat = ctx.layer.gathered(holding=True, wants_gradient=ctx.needs_input_grad[1])
        kept, ctx.kept = ctx.kept or ctx.layer.attend(x, ctx.batch, flat)[0], None
        dx = ctx.layer.backward(x, flat_tokens(d_middle), flat_tokens(d_normed), ctx.batch, kept, flat)
        return dx.view(d_middle.shape), flat.d_lora, None, None, None
