"""A gated MLP as a part of the fused layer. Only the outputs of gate and up are kept for backward."""

import torch
from torch import Tensor

from loftshard.kernels.swiglu import SwiGlu
from loftshard.model.fused.part import Backward, Finish
from loftshard.model.fused.projections import Flat, Group
from loftshard.model.fused.recipe import Call, MlpRecipe
from loftshard.model.layer import QuantizedLayer


class Mlp:
    def __init__(self, layer: QuantizedLayer, recipe: MlpRecipe, device: torch.device) -> None:
        self._recipe = recipe
        self._inputs, self._output = (
            Group(layer, recipe.inputs, device),
            Group(layer, [recipe.output], device),
        )
        self._glu = SwiGlu(recipe.gate.width, self._inputs.strides(recipe.gate)[0], recipe.gelu)

    def __call__(
        self, x: Tensor, call: Call, flat: Flat, *, keep: bool, update: bool
    ) -> tuple[Tensor | None, Backward]:
        inputs, output = self._inputs, self._output
        gate_up, xas = inputs.forward(x, flat)
        gate, up = inputs.view(gate_up, self._recipe.gate), inputs.view(gate_up, self._recipe.up)
        (y,), output_xas = output.forward(self._glu.forward(gate, up), flat) if update else ([None], [None])

        def backward(dy: Tensor, flat: Flat) -> tuple[Tensor, Finish]:
            buffer, output_dybs = output.input_gradient([dy], flat)
            self._glu.backward(gate, up, buffer)
            output.lora_gradients(buffer, [dy], flat, output_xas, output_dybs)
            del buffer
            dx, dybs = inputs.input_gradient(gate_up, flat)
            return dx, lambda x: inputs.lora_gradients(x, gate_up, flat, xas, dybs)

        return y, backward
