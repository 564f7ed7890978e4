"""Multi-head latent attention as a part of the fused layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loftshard.kernels.latent_heads import LatentHeads
from loftshard.kernels.rope import Rotary
from loftshard.model.attention import attend_with_backward
from loftshard.model.fused.part import Backward, Finish
from loftshard.model.fused.projections import Flat, Group
from loftshard.model.fused.recipe import Bottleneck, Call, Columns, LatentAttentionRecipe
from loftshard.model.layer import QuantizedLayer


class _Expansion:
    """The norm and the second matrix of a bottleneck, whose first is number `index` of `inputs`."""

    def __init__(
        self, layer: QuantizedLayer, recipe: Bottleneck, inputs: Group, index: int, device: torch.device
    ) -> None:
        up: Any = layer.module.get_submodule(recipe.up)
        self.width, norm = up.in_features, recipe.norm
        self._inputs, self._columns = inputs, Columns(index, 0, 1, self.width, self.width)
        weight = layer.tensor(norm.weight)
        strides = inputs.strides(self._columns)  # The kernel for heads is the norm that reads strided rows.
        self._norm = Rotary(1, self.width, strides, epsilon=norm.epsilon, weight=weight, offset=norm.offset)
        self._up = Group(layer, [recipe.up], device)

    def __call__(self, projected: list[Tensor], flat: Flat) -> tuple[Tensor, Callable[[Tensor, Flat], None]]:
        """Its backward overwrites the latent in `projected` with its gradient."""
        latent = self._inputs.view(projected, self._columns)
        normed = self._norm.forward(latent, ()).flatten(1)
        (y,), xas = self._up.forward(normed, flat)

        def backward(dy: Tensor, flat: Flat) -> None:
            d_normed, dybs = self._up.input_gradient([dy], flat)
            self._up.lora_gradients(normed, [dy], flat, xas, dybs)
            self._norm.backward(latent, (), d_normed)

        return y, backward


class LatentAttention:
    def __init__(self, layer: QuantizedLayer, recipe: LatentAttentionRecipe, device: torch.device) -> None:
        self._recipe, queries, (plain, turned, _) = recipe, recipe.queries, recipe.widths
        first = queries if isinstance(queries, str) else queries.down
        self._inputs = inputs = Group(layer, [first, recipe.keys.down], device)
        self._queries = None if isinstance(queries, str) else _Expansion(layer, queries, inputs, 0, device)
        self._keys = _Expansion(layer, recipe.keys, inputs, 1, device)
        self._output = Group(layer, [recipe.output], device)
        self._query_columns = Columns(0, 0, recipe.heads, plain + turned, plain + turned)
        self._shared = Columns(1, self._keys.width, 1, turned, turned)
        self._heads = LatentHeads(
            recipe.heads,
            recipe.widths,
            inputs.strides(self._shared)[0],
            recipe.angle_width,
            recipe.interleaved,
        )

    def __call__(
        self, x: Tensor, call: Call, flat: Flat, *, keep: bool, update: bool
    ) -> tuple[Tensor | None, Backward]:
        recipe, inputs, output = self._recipe, self._inputs, self._output
        angles = [angle.contiguous() for angle in call[recipe.angles]]
        projected, xas = inputs.forward(x, flat)
        shared, queries_backward = inputs.view(projected, self._shared), None
        if self._queries:
            query, queries_backward = self._queries(projected, flat)
        else:
            query = inputs.view(projected, self._query_columns).contiguous()
        expanded, keys_backward = self._keys(projected, flat)
        qkv = self._heads.forward(query, expanded, shared, angles)
        del expanded
        mixed, attention_backward = attend_with_backward(
            qkv, len(call[0]), call[recipe.segments], recipe.scale
        )
        (y,), output_xas = output.forward(mixed, flat) if update else ([None], [None])

        def backward(dy: Tensor, flat: Flat) -> tuple[Tensor, Finish]:
            d_mixed, output_dybs = output.input_gradient([dy], flat)
            output.lora_gradients(mixed, [dy], flat, output_xas, output_dybs)
            gradients = attention_backward(d_mixed)
            del d_mixed
            keys_backward(self._heads.backward(gradients, shared, angles), flat)
            if queries_backward:
                queries_backward(gradients[0], flat)
            else:
                inputs.view(projected, self._query_columns).flatten(1).copy_(gradients[0])
            del gradients
            dx, dybs = inputs.input_gradient(projected, flat)
            return dx, lambda x: inputs.lora_gradients(x, projected, flat, xas, dybs)

        return y, backward
