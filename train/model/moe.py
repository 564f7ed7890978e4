"""An MoE block's stacked experts, computed from its layer's flat parameters.

The module stays in the model for its biases, its activation and its norm, which are reached through the
attributes of transformers' experts interface.
"""

from typing import Any

import torch
from torch import Tensor, nn

from prep.errors import UserError
from prep.format.layout import MatrixSpec
from prep.hf.moe import activate, has_output_norm, normalize_output
from train.kernels.dispatch import triton_runs_on
from train.kernels.moe.autograd import ExpertGemms, expert_linear, gemms_for
from train.kernels.moe.routing import Routing
from train.model.layer import QuantizedLayer, dropout_term

_GATED = ("gate_up_proj", "down_proj")


def swap_experts(causal_lm: nn.Module, layer: QuantizedLayer) -> None:
    stacks: dict[str, dict[str, MatrixSpec]] = {}
    for matrix in layer.spec.matrices:
        if matrix.experts is not None:
            path, _, attribute = matrix.name.rpartition(".")
            stacks.setdefault(path, {})[attribute] = matrix
    if stacks and layer.options.fp8:
        raise UserError(
            "--compute fp8 does not cover stacked experts, which do most of this model's work. "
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
        self._layer, self._module, self._matrices = layer, module, matrices
        self._count = matrices["down_proj"].shape[0]
        self._normed = has_output_norm(module)
        self._gemms: dict[tuple[str, torch.dtype], ExpertGemms] = {}
        self._fused: dict[tuple[torch.dtype, torch.dtype], Any] = {}
        self.gate = None
        if layer.options.fuse and triton_runs_on(layer.options.device) and not self._normed:
            from train.model.expert_gate import probe_gate

            self.gate = probe_gate(module, matrices["down_proj"].columns)

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, width], given each token's experts and their weights [tokens, k].

        An index past the last expert stands for none.
        """
        routing = Routing(top_k_index, self._count)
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
        if self.gate is None:
            return None
        first, second = (self._layer.operands[self._matrices[name].name] for name in _GATED)
        bias = self._module.gate_up_proj_bias if self._module.has_bias else None
        trains_bias = bias is not None and bias.requires_grad
        if self._layer.dropout or first.weight is not None or trains_bias:
            return None
        dtypes = x.dtype, router_weights.dtype
        if dtypes not in self._fused:
            self._fused[dtypes] = self._make_fused(x)
        if (fused := self._fused[dtypes]) is None:
            return None
        factors = (first.lora_a, first.lora_b), (second.lora_a, second.lora_b)
        output = fused(x, routing, router_weights, first.packed, bias, factors)
        if bias is None:
            return output
        # Each token's weighted sum of its experts' output biases is one small GEMM.
        weights = x.new_zeros((x.shape[0], self._count + 1))
        weights = weights.scatter_add(
            1, routing.chosen.long().clamp(max=self._count), router_weights.to(x.dtype)
        )
        return output.addmm_(weights[:, :-1].contiguous(), self._module.down_proj_bias)

    def _make_fused(self, x: Tensor) -> Any:
        from train.kernels.moe.fused import FusedExperts
        from train.kernels.moe.gate import WeightedGate
        from train.kernels.moe.triton_path import GroupedGemms

        gate_up, down = (gemms_for(self._matrices[name], x.device, x.dtype) for name in _GATED)
        if not (self.gate and isinstance(gate_up, GroupedGemms) and isinstance(down, GroupedGemms)):
            return None
        return FusedExperts(
            gate_up, WeightedGate(self.gate, self._count, down.spec.columns, self._module.has_bias), down
        )

    def _project(self, name: str, x: Tensor, routing: Routing) -> Tensor:
        spec = self._matrices[name]
        own = self._layer.operands[spec.name]
        if (gemms := self._gemms.get((name, x.dtype))) is None:
            gemms = self._gemms[name, x.dtype] = gemms_for(spec, x.device, x.dtype)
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
