"""An MoE block as a part of the fused layer: a softmax top-k router and gated experts."""

from typing import Any

import torch
from torch import Tensor

from loftshard.kernels.moe.autograd import gemms_for
from loftshard.kernels.moe.fused import ExpertsCall, Factors, fused_experts
from loftshard.kernels.moe.router import Router
from loftshard.kernels.moe.routing import Routing
from loftshard.model.fused.part import Backward, Finish
from loftshard.model.fused.projections import Flat
from loftshard.model.fused.recipe import Call, ExpertsRecipe
from loftshard.model.layer import QuantizedLayer


class Experts:
    def __init__(self, layer: QuantizedLayer, recipe: ExpertsRecipe, device: torch.device) -> None:
        module, specs = layer.module, (recipe.gate_up, recipe.down)
        self._count, _, width = recipe.gate_up.shape
        self._weight = module.get_parameter(recipe.router_weight)
        self._router_bias, self._gate_up_bias, self._down_bias = (
            module.get_parameter(path) if path else None for path in recipe.biases
        )
        self._router = Router(width, self._count, recipe.k, recipe.normalized, self._router_bias is not None)
        gate_up, down = (gemms_for(spec, device, layer.options.dtype) for spec in specs)
        self._experts = fused_experts(
            gate_up, recipe.gate, down, self._gate_up_bias is not None, torch.int32, torch.float32
        )
        self._places: list[Any] = [
            (shape, (shape[1] * shape[2], shape[2], 1), offset) if spec.lora_rank else None
            for spec in specs
            for shape, offset in (
                (spec.lora_a_shape, spec.lora_a_offset),
                (spec.lora_b_shape, spec.lora_b_offset),
            )
        ]

    def __call__(
        self, x: Tensor, call: Call, flat: Flat, *, keep: bool, update: bool
    ) -> tuple[Tensor | None, Backward]:
        experts, factors, down_bias = self._experts, self._factors(flat.lora), self._down_bias
        choice = self._router.forward(x, self._weight, self._router_bias)
        routed = ExpertsCall(Routing(choice.chosen, self._count), flat.packed, self._gate_up_bias)
        gate_up, xa = experts.expand(routed, x, factors)
        y, inner_a = experts.contract(routed, gate_up, choice.weights, factors) if update else (None, None)
        if y is not None and down_bias is not None:
            y.addmm_(choice.by_expert, down_bias)

        def backward(dy: Tensor, flat: Flat) -> tuple[Tensor, Finish]:
            kept, factors = (choice.weights, gate_up, xa, inner_a), self._factors(flat.lora)
            dx, d_weights, finish = experts.backward(routed, dy, kept, factors, self._factors(flat.d_lora))
            d_logits = self._router.backward(
                choice, d_weights, None if down_bias is None else dy @ down_bias.T
            )
            return dx.addmm_(d_logits, self._weight), finish

        return y, backward

    def _factors(self, flat: Tensor | None) -> Factors:
        if flat is None:
            return (None,) * 4
        start = flat.storage_offset()
        return [place and flat.as_strided(place[0], place[1], start + place[2]) for place in self._places]
