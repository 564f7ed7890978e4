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
    """Replaces the experts' `forward`."""

    def __init__(self, layer: QuantizedLayer, module: Any, matrices: dict[str, MatrixSpec]) -> None:
        self._layer, self._module, self._matrices = layer, module, matrices
        self._count = matrices["down_proj"].shape[0]
        self._normed = has_output_norm(module)
        self._gemms: dict[tuple[str, torch.dtype], ExpertGemms] = {}
        self._swiglu = None
        if layer.options.fuse and triton_runs_on(layer.options.device) and _gates_by_silu(module, matrices):
            from train.kernels.moe.swiglu import weighted_swiglu

            self._swiglu = weighted_swiglu

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, width], given each token's experts and their weights [tokens, k]."""
        # An index past the last expert stands for none.
        module, routing = self._module, Routing(top_k_index.clamp(max=self._count - 1), self._count)
        router_weights = (top_k_weights * (top_k_index < self._count)).flatten().gather(0, routing.order)
        rows = routing.spread(hidden_states)
        rows = self._project("gate_up_proj" if module.has_gate else "up_proj", rows, routing)
        # Where the rest is linear, its input is weighed, which spares backward a copy of its output.
        linear = not (module.has_bias or self._normed)
        if linear and self._swiglu:
            return routing.collect(self._project("down_proj", self._swiglu(rows, router_weights), routing))
        inner = activate(module, rows)
        router_weights = router_weights.to(inner.dtype)[:, None]
        if linear:
            return routing.collect(self._project("down_proj", inner * router_weights, routing))
        rows = self._project("down_proj", inner, routing)
        if self._normed:
            rows = normalize_output(module, rows, routing.experts)
        return routing.collect(rows * router_weights).to(hidden_states.dtype)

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


def _gates_by_silu(module: Any, matrices: dict[str, MatrixSpec]) -> bool:
    """Try the gate, on values large enough to show a clamp. One with parameters of its own does not qualify."""
    if not module.has_gate or next(module.parameters(), None) is not None:
        return False
    draws = torch.randn(
        3, matrices["gate_up_proj"].rows, generator=torch.Generator().manual_seed(0), device="cpu"
    )
    gate_up = draws * torch.tensor([[1.0], [10.0], [1000.0]], device="cpu")
    gate, up = gate_up.chunk(2, -1)
    return torch.allclose(activate(module, gate_up.clone()), nn.functional.silu(gate) * up)
