"""All the experts of an MoE block, with their backward written out.

    output[token] = Σ down_e(weight · gate(gate_up_e(x[token]) + bias_e))    over the token's experts e

The GEMMs read each pair's row from its token's, so neither x nor its gradient is copied for every pair. Backward
keeps gate_up's output, and gets down's input back from the kernel that differentiates the gate.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from loftshard.kernels.linear.operands import scaled
from loftshard.kernels.moe.gate import Gate, WeightedGate
from loftshard.kernels.moe.permute import collect_rows
from loftshard.kernels.moe.routing import Routing
from loftshard.kernels.moe.triton_path import GroupedGemms

# A and B of gate_up, then of down; or their gradients. Those of a stack without LoRA are None.
Factors = Sequence[Any]


@dataclass(slots=True)
class ExpertsCall:
    routing: Routing
    packed: Tensor  # This and gate_up's bias are frozen Parameters, whose data is read afresh in backward.
    bias: Tensor | None


class FusedExperts:
    def __init__(self, gate_up: GroupedGemms, gate: Gate, down: GroupedGemms, biased: bool) -> None:
        self._gate_up, self._down = gate_up, down
        self._gate = WeightedGate(gate, down.spec.shape[0], down.spec.columns, biased)

    def __call__(self, call: ExpertsCall, x: Tensor, weights: Tensor, factors: Factors) -> Tensor:
        """Under autograd. `weights` are the router's, [tokens, k]."""
        return _Experts.apply(self, call, x.contiguous(), weights.contiguous(), *factors)

    def expand(self, call: ExpertsCall, x: Tensor, factors: Factors) -> tuple[Tensor, Tensor | None]:
        """gate_up's output, and s x Aᵀ."""
        return self._gate_up.project(x, call.packed, factors[:2], call.routing, backward=False, by_token=True)

    def contract(
        self, call: ExpertsCall, gate_up: Tensor, weights: Tensor, factors: Factors
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and down's s x Aᵀ."""
        inner = self._gate.forward(gate_up, call.bias, call.routing, weights)
        rows, inner_a = self._down.project(
            inner, call.packed, factors[2:], call.routing, backward=False, by_token=False
        )
        return collect_rows(rows, call.routing.places), inner_a

    def backward(
        self,
        call: ExpertsCall,
        dy: Tensor,
        kept: Sequence[Any],
        factors: Factors,
        d_factors: Factors,
    ) -> tuple[Tensor, Tensor, Callable[[Tensor], None]]:
        """The gradients of x and of the weights, and a function of x that writes the last of `d_factors`.

        `kept` has the weights, `expand`'s two results, and `contract`'s second, which is None if it never ran.
        """
        (weights, gate_up, xa, inner_a), routing, down = kept, call.routing, self._down
        inner, dyb = down.project(dy, call.packed, factors[2:], call.routing, backward=True, by_token=True)
        d_gate_up, d_weights = self._gate.backward(gate_up, call.bias, routing, weights, inner)
        if d_factors[2] is not None:
            if inner_a is None:
                inner_a = scaled(down.multiply(inner, factors[2], routing), down.spec)
            down.outer(dyb, inner, routing, out=d_factors[2])
            down.outer(dy, inner_a, routing, (True, False), d_factors[3])
        del inner
        rows, dyb = self._gate_up.project(
            d_gate_up, call.packed, factors[:2], call.routing, backward=True, by_token=False
        )
        if d_factors[1] is not None:
            self._gate_up.outer(d_gate_up, xa, routing, out=d_factors[1])

        def finish(x: Tensor) -> None:
            if d_factors[0] is not None:
                self._gate_up.outer(dyb, x, routing, (False, True), d_factors[0])

        return collect_rows(rows, routing.places), d_weights, finish


@cache
def fused_experts(
    gate_up: GroupedGemms, gate: Gate, down: GroupedGemms, biased: bool, *dtypes: torch.dtype
) -> FusedExperts:
    """Layers share one. Its kernels take only these `dtypes` of the router's choices and weights."""
    return FusedExperts(gate_up, gate, down, biased)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, experts: FusedExperts, call: ExpertsCall, x: Tensor, weights: Tensor, *factors: Any
    ) -> Tensor:
        ctx.experts, ctx.call = experts, call
        gate_up, xa = experts.expand(call, x, factors)
        output, inner_a = experts.contract(call, gate_up, weights, factors)
        ctx.save_for_backward(x, weights, gate_up, xa, inner_a, *factors)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        kept, factors, wanted = saved[:4], saved[4:], ctx.needs_input_grad[4:]
        d_factors = [torch.empty_like(f) if wants else None for f, wants in zip(factors, wanted, strict=True)]
        dx, d_weights, finish = ctx.experts.backward(ctx.call, dy.contiguous(), kept, factors, d_factors)
        finish(x)
        return None, None, dx, d_weights, *d_factors
