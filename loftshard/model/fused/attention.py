"""Attention as a part of the fused layer: projections, head norms, RoPE, attention itself and an output gate."""

from collections.abc import Sequence

import torch
from torch import Tensor

from loftshard.kernels.rope import Rotary
from loftshard.model.attention import attend_with_backward
from loftshard.model.fused.part import Backward, Finish
from loftshard.model.fused.projections import Flat, Group
from loftshard.model.fused.recipe import AttentionRecipe, Call, Heads
from loftshard.model.layer import QuantizedLayer


class Attention:
    def __init__(self, layer: QuantizedLayer, recipe: AttentionRecipe, device: torch.device) -> None:
        self._recipe, module = recipe, layer.module
        self._inputs, self._output = (
            Group(layer, recipe.inputs, device),
            Group(layer, [recipe.output], device),
        )
        self._sinks = module.get_parameter(recipe.sinks) if recipe.sinks else None
        self._shared = recipe.qkv[1].columns == recipe.qkv[2].columns  # Keys and values have one projection.

        def rotary(heads: Heads) -> Rotary:
            columns, norm = heads.columns, heads.norm
            layout = columns.count, columns.width, self._inputs.strides(columns)
            if norm is None:
                return Rotary(*layout, heads.rotated, recipe.angle_width)
            weight = module.get_parameter(norm.weight) if norm.weight else None
            return Rotary(*layout, heads.rotated, recipe.angle_width, norm.epsilon, weight, norm.offset)

        self._rotaries = [rotary(heads) for heads in recipe.qkv]

    def __call__(
        self, x: Tensor, call: Call, flat: Flat, *, keep: bool, update: bool
    ) -> tuple[Tensor | None, Backward]:
        recipe, inputs, output = self._recipe, self._inputs, self._output
        angles = [] if recipe.angles is None else [a.to(x.dtype).contiguous() for a in call[recipe.angles]]
        projected, xas = inputs.forward(x, flat)
        raw = [inputs.view(projected, heads.columns) for heads in recipe.qkv]
        qkv = [rotary.forward(heads, angles) for rotary, heads in zip(self._rotaries, raw, strict=True)]
        rows, width, segments = call[0].shape[0], recipe.qkv[0].columns.width, call[recipe.segments]
        mixed, attention_backward = attend_with_backward(
            qkv, rows, width, segments, recipe.scale, recipe.softcap, self._sinks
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
            self._rotate_back(raw, angles, attention_backward(d_mixed))
            dx, dybs = inputs.input_gradient(projected, flat)
            return dx, lambda x: inputs.lora_gradients(x, projected, flat, xas, dybs)

        return y, backward

    def _rotate_back(self, raw: list[Tensor], angles: list[Tensor], gradients: Sequence[Tensor]) -> None:
        """Overwrite the projections' outputs with their gradients."""
        query, key, value = raw
        if self._shared:
            value = value.new_empty_strided(value.shape, value.stride()).copy_(value)
        for rotary, heads, gradient in zip(self._rotaries, (query, key, value), gradients, strict=True):
            rotary.backward(heads, angles, gradient)
        if self._shared:
            key += value
