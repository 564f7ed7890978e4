"""All the experts of an MoE block as one autograd function, with its backward written out.

    output[token] = Σ down_e(weight · gate(gate_up_e(x[token]) + bias_e))    over the token's experts e

The GEMMs read each pair's row from its token's, so neither x nor its gradient is copied for every pair. Backward
keeps x and gate_up's output, and gets down's input back from the kernel that differentiates the gate.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from prep.format.layout import MatrixSpec
from train.kernels.moe.autograd import gathered, scaled
from train.kernels.moe.gate import WeightedGate
from train.kernels.moe.permute import collect_rows
from train.kernels.moe.routing import Routing
from train.kernels.moe.triton_path import GroupedGemms

Factors = tuple[Tensor | None, Tensor | None]  # A and B; both None at rank 0


class _Stack:
    """One stack of experts with its LoRA factors. Its input or its output has a row for each token, not each pair."""

    def __init__(self, gemms: GroupedGemms, takes_tokens: bool) -> None:
        self._gemms, self._takes_tokens = gemms, takes_tokens
        self._spec: MatrixSpec = gemms.spec

    def multiply(
        self, x: Tensor, packed: Tensor, factors: Factors, routing: Routing, backward: bool
    ) -> tuple[Tensor, Tensor | None]:
        """x (Q + sBA)ᵀ and s x Aᵀ; or, for `backward`, x (Q + sBA) and s x B. Both have a row for each pair."""
        by_token, (a, b) = self._takes_tokens != backward, factors
        shrunk = addend = None
        if a is not None and b is not None:
            shrunk = self._gemms.multiply(x, b.mT if backward else a, routing, None, by_token)
            addend = scaled(shrunk, self._spec), a.mT if backward else b
        packed = gathered(packed, self._spec)
        return self._gemms.multiply_packed(x, packed, backward, routing, addend, by_token), shrunk

    def lora_gradients(
        self, x: Tensor, dy: Tensor, xa: Tensor | None, dyb: Tensor | None, routing: Routing
    ) -> Factors:
        if xa is None or dyb is None:
            return None, None
        d_a = self._gemms.outer(dyb, x, routing, (False, self._takes_tokens))
        return d_a, self._gemms.outer(dy, xa, routing, (not self._takes_tokens, False))


class FusedExperts:
    def __init__(self, gate_up: GroupedGemms, gate: WeightedGate, down: GroupedGemms) -> None:
        self.gate_up, self.gate, self.down = _Stack(gate_up, True), gate, _Stack(down, False)

    def __call__(
        self,
        x: Tensor,
        routing: Routing,
        router_weights: Tensor,
        packed: Tensor,
        bias: Tensor | None,
        factors: tuple[Factors, Factors],
    ) -> Tensor:
        """`packed` and gate_up's `bias` are frozen Parameters, whose data is read afresh in backward."""
        frozen = self, routing, packed, bias
        return _Experts.apply(frozen, x.contiguous(), router_weights.contiguous(), *factors[0], *factors[1])


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, frozen: Any, x: Tensor, router_weights: Tensor, *factors: Any) -> Tensor:
        experts, routing, packed, bias = ctx.frozen = frozen
        gate_up, xa = experts.gate_up.multiply(x, packed, factors[:2], routing, False)
        inner = experts.gate.forward(gate_up, bias, routing, router_weights)
        rows, inner_a = experts.down.multiply(inner, packed, factors[2:], routing, False)
        ctx.save_for_backward(x, router_weights, gate_up, xa, inner_a, *factors)
        return collect_rows(rows, routing.places)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        experts, routing, packed, bias = ctx.frozen
        x, router_weights, gate_up, xa, inner_a, *factors = ctx.saved_tensors
        if not any(ctx.needs_input_grad[3:]):  # as outside BAdam's block
            xa = inner_a = None
        dy = dy.contiguous()
        inner, dyb = experts.down.multiply(dy, packed, factors[2:], routing, True)
        d_gate_up, d_router_weights = experts.gate.backward(gate_up, bias, routing, router_weights, inner)
        of_down = experts.down.lora_gradients(inner, dy, inner_a, dyb, routing)
        del inner
        rows, dyb = experts.gate_up.multiply(d_gate_up, packed, factors[:2], routing, True)
        of_gate_up = experts.gate_up.lora_gradients(x, d_gate_up, xa, dyb, routing)
        return None, collect_rows(rows, routing.places), d_router_weights, *of_gate_up, *of_down
