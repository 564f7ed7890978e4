"""An MoE block's stacked experts, computed from its layer's flat parameters.

The module stays in the model for its biases, its activation and its norm, which are reached through the
attributes of transformers' experts interface.
"""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from loftshard.base.errors import UserError
from loftshard.format.layout import MatrixSpec
from loftshard.hf.layer.moe import activate, has_output_norm, normalize_output
from loftshard.kernels.dispatch import triton_runs_on
from loftshard.kernels.moe.autograd import ExpertGemms, LoopedGemms, expert_linear, gemms_for
from loftshard.kernels.moe.routing import Routing
from loftshard.model.layer import QuantizedLayer, dropout_term

if TYPE_CHECKING:
    from loftshard.kernels.moe.gate import Gate

_GATED = ("gate_up_proj", "down_proj")


def swap_experts(causal_lm: nn.Module, layer: QuantizedLayer) -> None:
    stacks: dict[str, dict[str, MatrixSpec]] = {}
    for matrix in layer.spec.matrices:
        if matrix.experts is not None:
            path, _, attribute = matrix.name.rpartition(".")
            stacks.setdefault(path, {})[attribute] = matrix
    if stacks and (kind := layer.options.eight_bit):
        raise UserError(
            f"--compute {kind} does not cover stacked experts, which do most of this model's work. "
            "Leave the option out."
        )
    for path, matrices in stacks.items():
        module = causal_lm.get_submodule(path)
        for attribute in matrices:
            delattr(module, attribute)
        module.forward = QuantizedExperts(layer, module, matrices)


class QuantizedExperts:
    """Replaces the experts' `forward`: with `FusedExperts` where that serves, and else step by step under autograd."""

    def __init__(self, layer: QuantizedLayer, module: Any, matrices: dict[str, MatrixSpec]) -> None:
        self._layer, self._module, self.matrices = layer, module, matrices
        self._count = matrices["down_proj"].shape[0]
        self._normed = has_output_norm(module)
        self._gemms: dict[tuple[str, torch.dtype], ExpertGemms] = {}
        self._fuses = layer.options.fuse and triton_runs_on(layer.options.device)
        self._in_pytorch = False

    def in_pytorch(self) -> "QuantizedExperts":
        """The same experts with none of our kernels."""
        plain = QuantizedExperts(self._layer, self._module, self.matrices)
        plain._fuses, plain._in_pytorch = False, True
        plain._gemms = {
            (name, self._layer.options.dtype): LoopedGemms(s) for name, s in self.matrices.items()
        }
        return plain

    @cached_property
    def gate(self) -> "Gate | None":
        """What the kernels would apply between the two stacks, if they can."""
        from loftshard.model.expert_gate import probe_gate

        return None if self._normed else probe_gate(self._module, self.matrices["down_proj"].columns)

    @property
    def stacks(self) -> list[MatrixSpec]:
        return [self.matrices[name] for name in _GATED]

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, width], given each token's experts and their weights [tokens, k].

        An index past the last expert stands for none.
        """
        routing = Routing(top_k_index, self._count, self._in_pytorch)
        if self._layer.routes is not None:
            self._layer.routes.append(top_k_index)
        if (output := self._run_fused(hidden_states, routing, top_k_weights)) is not None:
            return output
        module = self._module
        router_weights = (
            (top_k_weights * (top_k_index < self._count)).flatten().index_select(0, routing.order)
        )
        rows = routing.spread(hidden_states)
        inner = activate(
            module, self._project("gate_up_proj" if module.has_gate else "up_proj", rows, routing)
        )
        router_weights = router_weights.to(inner.dtype)[:, None]
        # Where the rest is linear, its input is weighed, which spares backward a copy of its output.
        if not (module.has_bias or self._normed):
            return routing.collect(self._project("down_proj", inner * router_weights, routing))
        rows = self._project("down_proj", inner, routing)
        if self._normed:
            rows = normalize_output(module, rows, routing.experts.long())
        return routing.collect(rows * router_weights).to(hidden_states.dtype)

    def _run_fused(self, x: Tensor, routing: Routing, router_weights: Tensor) -> Tensor | None:
        if not (self._fuses and self.gate):
            return None
        from loftshard.kernels.moe.fused import ExpertsCall, fused_experts

        first, second = (self._layer.operands[spec.name] for spec in self.stacks)
        gate_up, down = (self._gemms_of(name, x) for name in _GATED)
        bias = self._module.gate_up_proj_bias if self._module.has_bias else None
        trains_more = first.weight is not None or (bias is not None and bias.requires_grad)
        if self._layer.dropout or trains_more or LoopedGemms in (type(gate_up), type(down)):
            return None
        fused = fused_experts(
            gate_up, self.gate, down, bias is not None, routing.chosen.dtype, router_weights.dtype
        )
        factors = first.lora_a, first.lora_b, second.lora_a, second.lora_b
        output = fused(ExpertsCall(routing, first.packed, bias), x, router_weights, factors)
        if bias is None:
            return output
        # Each token's weighted sum of its experts' output biases is one small GEMM.
        weights = x.new_zeros((x.shape[0], self._count + 1))
        weights = weights.scatter_add(
            1, routing.chosen.long().clamp(max=self._count), router_weights.to(x.dtype)
        )
        return output.addmm_(weights[:, :-1].contiguous(), self._module.down_proj_bias)

    def _gemms_of(self, name: str, x: Tensor) -> ExpertGemms:
        if (name, x.dtype) not in self._gemms:
            self._gemms[name, x.dtype] = gemms_for(self.matrices[name], x.device, x.dtype)
        return self._gemms[name, x.dtype]

    def _project(self, name: str, x: Tensor, routing: Routing) -> Tensor:
        spec = self.matrices[name]
        own, gemms = self._layer.operands[spec.name], self._gemms_of(name, x)
        operands = own.packed, spec, own.lora_a, own.lora_b, own.weight
        y = expert_linear(x, routing, *operands, gemms=gemms)
        if own.lora_init and own.lora_a is not None and own.lora_b is not None:

            def multiply(rows: Tensor, factor: Tensor) -> Tensor:
                return expert_linear(rows, routing, own.packed, spec, None, None, factor, gemms=gemms)

            now = own.lora_a, own.lora_b
            y = y + dropout_term(x, self._layer.dropout, now, own.lora_init, spec.lora_scale, multiply)
        if self._module.has_bias:
            y = y + nn.functional.embedding(routing.experts, getattr(self._module, f"{name}_bias"))
        return y
