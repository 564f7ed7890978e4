"""An MoE block as a part of the fused layer: a top-k router, gated experts, and perhaps a shared expert."""

from typing import Any

import torch
from torch import Tensor

from loftshard.kernels.moe.autograd import gemms_for
from loftshard.kernels.moe.fused import ExpertsCall, Factors, fused_experts
from loftshard.kernels.moe.router import Router
from loftshard.kernels.moe.routing import Routing
from loftshard.kernels.shared_gate import SharedGate
from loftshard.model.fused.mlp import Mlp
from loftshard.model.fused.part import Backward, Finish
from loftshard.model.fused.projections import Flat
from loftshard.model.fused.recipe import Call, ExpertsRecipe
from loftshard.model.layer import QuantizedLayer


class Experts:
    def __init__(self, layer: QuantizedLayer, recipe: ExpertsRecipe, device: torch.device) -> None:
        self._layer, specs = layer, (recipe.gate_up, recipe.down)
        self._count, _, width = recipe.gate_up.shape
        self._weight = layer.tensor(recipe.router_weight)
        router_bias, self._gate_up_bias, self._down_bias = map(layer.tensor, recipe.biases)
        correction, self._gate_weight = map(layer.tensor, (recipe.correction, recipe.shared_gate))
        self._shared_gate = SharedGate(width, self._gate_weight) if recipe.shared_gate else None
        self._router = Router(width, self._count, recipe.rule, router_bias, correction)
        self._shared = Mlp(layer, recipe.shared, device) if recipe.shared else None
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
        choice = self._router.forward(x, self._weight)
        if self._layer.routes is not None:
            self._layer.routes.append(choice.chosen)
        routed = ExpertsCall(Routing(choice.chosen, self._count), flat.packed, self._gate_up_bias)
        gate_up, xa = experts.expand(routed, x, factors)
        y, inner_a = experts.contract(routed, gate_up, choice.weights, factors) if update else (None, None)
        if y is not None and down_bias is not None:
            y.addmm_(choice.by_expert, down_bias)
        shared_backward = self._add_shared(self._shared, x, y, call, flat, keep) if self._shared else None

        def backward(dy: Tensor, flat: Flat) -> tuple[Tensor, Finish]:
            kept, factors = (choice.weights, gate_up, xa, inner_a), self._factors(flat.lora)
            dx, d_weights, finish = experts.backward(routed, dy, kept, factors, self._factors(flat.d_lora))
            d_logits = self._router.backward(
                choice, d_weights, None if down_bias is None else dy @ down_bias.T
            )
            if shared_backward is None:
                return dx.addmm_(d_logits, self._weight), finish
            d_shared, finish_shared = shared_backward(dy, flat)

            def finish_both(x: Tensor) -> None:
                finish(x)
                if finish_shared:
                    finish_shared(x)

            return dx.add_(d_shared).addmm_(d_logits, self._weight), finish_both

        return y, backward

    def _add_shared(
        self, mlp: Mlp, x: Tensor, y: Tensor | None, call: Call, flat: Flat, keep: bool
    ) -> Backward:
        """Add the shared expert's output to y, if there is one."""
        gate = self._shared_gate
        output, mlp_backward = mlp(x, call, flat, keep=keep, update=y is not None or gate is not None)
        if output is None or gate is None:
            if y is not None and output is not None:
                y += output
            return mlp_backward
        gates = gate.forward(x, output, y)

        def backward(dy: Tensor, flat: Flat) -> tuple[Tensor, Finish | None]:
            gate.backward(dy, output, gates)
            dx, finish = mlp_backward(output, flat)
            return dx.addcmul_(gates, self._gate_weight), finish

        return backward

    def _factors(self, flat: Tensor | None) -> Factors:
        if flat is None:
            return (None,) * 4
        start = flat.storage_offset()
        return [place and flat.as_strided(place[0], place[1], start + place[2]) for place in self._places]
