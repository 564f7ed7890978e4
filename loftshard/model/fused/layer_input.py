"""A per-layer input as a part of the fused layer: a gated MLP whose `up` is given, as in Gemma 4's small models."""

from typing import Any

import torch
from torch import Tensor

from loftshard.kernels.swiglu import SwiGlu
from loftshard.model.fused.part import Backward, Finish
from loftshard.model.fused.projections import Flat, Group
from loftshard.model.fused.recipe import Call, LayerInputRecipe
from loftshard.model.layer import QuantizedLayer


class LayerInput:
    def __init__(self, layer: QuantizedLayer, recipe: LayerInputRecipe, device: torch.device) -> None:
        gate: Any = layer.module.get_submodule(recipe.gate)
        self._key, self._glu = recipe.input, SwiGlu(gate.out_features, gate.out_features, recipe.gelu)
        self._gate, self._output = Group(layer, [recipe.gate], device), Group(layer, [recipe.output], device)

    def __call__(
        self, x: Tensor, call: Call, flat: Flat, *, keep: bool, update: bool
    ) -> tuple[Tensor | None, Backward]:
        output = self._output
        (gate,), xas = self._gate.forward(x, flat)
        up = torch.empty_like(gate)  # a copy, because backward overwrites it
        up.view(call[self._key].shape).copy_(call[self._key])
        (y,), output_xas = output.forward(self._glu.forward(gate, up), flat) if update else ([None], [None])

        def backward(dy: Tensor, flat: Flat) -> tuple[Tensor, Finish]:
            buffer, output_dybs = output.input_gradient([dy], flat)
            self._glu.backward(gate, up, buffer)
            output.lora_gradients(buffer, [dy], flat, output_xas, output_dybs)
            dx, dybs = self._gate.input_gradient([gate], flat)
            return dx, lambda x: self._gate.lora_gradients(x, [gate], flat, xas, dybs)

        return y, backward
