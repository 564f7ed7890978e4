"""Attention as a part of the fused layer: projections, head norms, RoPE, attention itself and an output gate."""

from collections.abc import Sequence

import torch
from torch import Tensor

from loftshard.kernels.rope import Rotary
from loftshard.model.attention import attend_with_backward
from loftshard.model.fused.part import Backward, Finish, SharedHeads
from loftshard.model.fused.projections import Flat, Group
from loftshard.model.fused.recipe import AttentionRecipe, Call, Heads
from loftshard.model.layer import QuantizedLayer


class Attention:
    def __init__(self, layer: QuantizedLayer, recipe: AttentionRecipe, device: torch.device) -> None:
        self._recipe = recipe
        self._inputs, self._output = (
            Group(layer, recipe.inputs, device),
            Group(layer, [recipe.output], device),
        )
        self._sinks = layer.tensor(recipe.sinks)
        self._keys_are_values = len({heads.columns for heads in recipe.qkv}) < len(recipe.qkv)

        def rotary(heads: Heads) -> Rotary:
            columns, norm = heads.columns, heads.norm
            layout = columns.count, columns.width, self._inputs.strides(columns)
            if norm is None:
                return Rotary(*layout, heads.rotated, recipe.angle_width)
            weight = layer.tensor(norm.weight)
            return Rotary(
                *layout, heads.rotated, recipe.angle_width, norm.epsilon, weight, norm.offset, heads.across
            )

        self._rotaries = [rotary(heads) for heads in recipe.qkv]

    def __call__(
        self, x: Tensor, call: Call, flat: Flat, *, keep: bool, update: bool
    ) -> tuple[Tensor | None, Backward]:
        recipe, inputs, output = self._recipe, self._inputs, self._output
        angles = [] if recipe.angles is None else [a.contiguous() for a in call[recipe.angles]]
        projected, xas = inputs.forward(x, flat)
        raw = [inputs.view(projected, heads.columns) for heads in recipe.qkv]
        qkv = [rotary.forward(heads, angles) for rotary, heads in zip(self._rotaries, raw, strict=True)]
        sharing = recipe.sharing
        shared: SharedHeads = call[sharing.mapping] if sharing else SharedHeads()
        if sharing and sharing.reads:
            qkv += shared.heads
        elif sharing:
            shared.heads = qkv[1:]
        mixed, attention_backward = attend_with_backward(
            qkv, call[0].shape[0], call[recipe.segments], recipe.scale, recipe.softcap, self._sinks
        )
        gate = inputs.view(projected, recipe.gate).sigmoid_() if recipe.gate else None

        def gated() -> Tensor:
            return mixed if gate is None else (mixed.view(gate.shape) * gate).view(mixed.shape)

        (y,), output_xas = output.forward(gated(), flat) if update else ([None], [None])

        def backward(dy: Tensor, flat: Flat) -> tuple[Tensor, Finish]:
            d_mixed, output_dybs = output.input_gradient([dy], flat)
            output.lora_gradients(gated(), [dy], flat, output_xas, output_dybs)
            if gate is not None:
                d_opening = (d_mixed * mixed).view(gate.shape)
                d_mixed.view(gate.shape).mul_(gate)
                torch.ops.aten.sigmoid_backward(d_opening, gate, grad_input=gate)
            gradients = attention_backward(d_mixed)
            if sharing and sharing.reads:
                gradients, shared.gradients = gradients[:1], gradients[1:]
            elif sharing:
                for own, others in zip(gradients[1:], shared.gradients, strict=True):
                    if others is not None:
                        own.view(others.shape).add_(others)
            self._rotate_back(raw, angles, gradients)
            del gradients
            dx, dybs = inputs.input_gradient(projected, flat)
            return dx, lambda x: inputs.lora_gradients(x, projected, flat, xas, dybs)

        return y, backward

    def _rotate_back(self, raw: list[Tensor], angles: list[Tensor], gradients: Sequence[Tensor]) -> None:
        """Overwrite the projections' outputs with their gradients."""
        if self._keys_are_values:
            raw = [*raw[:2], raw[2].new_empty_strided(raw[2].shape, raw[2].stride()).copy_(raw[2])]
        for rotary, heads, gradient in zip(self._rotaries, raw, gradients, strict=True):
            rotary.backward(heads, angles, gradient)
        if self._keys_are_values:
            raw[1] += raw[2]
