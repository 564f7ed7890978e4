"""A stock stack of experts, computed from its layer's flat parameters.

The module stays in the model for its biases, its activation and its norm, which are reached through the
attributes of transformers' experts interface.
"""

from typing import Any

from torch import Tensor, nn

from prep.errors import UserError
from prep.format.layout import MatrixSpec
from train.kernels.experts import Routing, expert_linear
from train.model.layers import PackedLayer


def swap_experts(causal_lm: nn.Module, layer: PackedLayer) -> None:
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
        module.forward = PackedExperts(layer, module, matrices)


class PackedExperts:
    """Stands in for the experts' `forward`."""

    def __init__(self, layer: PackedLayer, module: Any, matrices: dict[str, MatrixSpec]) -> None:
        self._layer, self._module, self._matrices = layer, module, matrices
        self._count = matrices["down_proj"].shape[0]
        self._normed = getattr(module, "has_post_expert_norm", False)

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, width], given each token's experts and their weights [tokens, k]."""
        # An index past the last expert stands for none.
        module, routing = self._module, Routing(top_k_index.clamp(max=self._count - 1), self._count)
        shares = (top_k_weights * (top_k_index < self._count)).to(hidden_states.dtype)
        shares = shares.reshape(-1, 1).index_select(0, routing.order)
        rows = routing.spread(hidden_states)
        if module.has_gate:
            inner = module._apply_gate(self._project("gate_up_proj", rows, routing))
        else:
            inner = module.act_fn(self._project("up_proj", rows, routing))
        if not (module.has_bias or self._normed):
            # What follows is linear. Weighing its input spares backward a copy of its output.
            return routing.collect(self._project("down_proj", inner * shares, routing))
        rows = self._project("down_proj", inner, routing)
        if self._normed:
            rows = module._apply_post_expert_norm(rows, routing.experts)
        return routing.collect(rows * shares).to(hidden_states.dtype)

    def _project(self, name: str, x: Tensor, routing: Routing) -> Tensor:
        spec = self._matrices[name]
        own = self._layer.operands[spec.name]
        y = expert_linear(
            x, routing, own.packed, spec, own.lora_a, own.lora_b, own.weight, dropout=self._layer.dropout
        )
        if self._module.has_bias:
            y = y + nn.functional.embedding(routing.experts, getattr(self._module, f"{name}_bias"))
        return y
