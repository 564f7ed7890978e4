"""Give the gated RMSNorms inside a stock part one kernel each way. In PyTorch they keep three float32 copies."""

from typing import Any

from torch import Tensor

from loftshard.model.attention import current_segments
from loftshard.model.fused.probe.norm import probe_gated_norm
from loftshard.model.fused.recipe import Norm
from loftshard.model.layer import QuantizedLayer


def swap_gated_norms(layer: QuantizedLayer, path: str) -> None:
    for name, module in layer.module.get_submodule(path).named_modules(prefix=path):
        if norm := probe_gated_norm(layer.module, name):
            module.forward = _GatedNormForward(layer, module, norm)


class _GatedNormForward:
    def __init__(self, layer: QuantizedLayer, module: Any, norm: Norm) -> None:
        self._dtype, self._module, self._norm, self._stock = layer.options.dtype, module, norm, module.forward
        self._kernel: Any = None

    def __call__(self, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
        weight, segments = self._module.weight, current_segments()
        if gate is None or weight.requires_grad or (segments and segments.plain):
            return self._stock(hidden_states, gate)
        if not (hidden_states.dtype is gate.dtype is self._dtype):
            return self._stock(hidden_states, gate)
        if self._kernel is None or self._kernel.weight is not weight:  # Loading replaces the weight.
            from loftshard.kernels.gated_norm import GatedNorm

            self._kernel = GatedNorm(len(weight), self._norm.epsilon, weight, self._norm.offset)
        return self._kernel(hidden_states, gate)
