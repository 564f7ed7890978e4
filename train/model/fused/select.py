"""Let the fused layer take over wherever it computes exactly what the stock layer does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from train.kernels.dispatch import triton_runs_on
from train.model.attention import Segments
from train.model.fused.probe import LayerShape, probe_around_experts, probe_layer
from train.model.layer import QuantizedLayer


def fuse(layer: QuantizedLayer) -> None:
    """Call this once the layer's matrices are swapped. A layer that does not fit keeps the general path."""
    options = layer.options
    if not (options.fuse and triton_runs_on(options.device)):
        return
    if layer.full_weights and options.dtype is not torch.bfloat16:
        return  # `packed` is then held widened, and the fused layer reads it as stored.
    from train.model.fused.layer import FusedLayer
    from train.model.fused.moe_layer import MoeLayer

    for probe, kind in ((probe_layer, FusedLayer), (probe_around_experts, MoeLayer)):
        if shape := probe(layer):
            layer.fused = _Gate(layer, shape, kind)


class _Gate:
    """Passes on the calls that the fused layer can serve, and returns None for the others."""

    def __init__(self, layer: QuantizedLayer, shape: LayerShape, kind: type) -> None:
        self._layer, self._shape, self._kind = layer, shape, kind
        self._fused: dict[bool, Callable[..., Tensor]] = {}  # with FP8 and without

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        layer = self._layer
        segments, angles = kwargs.get("attention_mask"), kwargs.get("position_embeddings")
        if (
            args
            or layer.dropout
            or not isinstance(segments, Segments)
            or kwargs.get("past_key_values") is not None
            or not isinstance(angles, tuple)
            or angles[0].shape[1:] != (hidden.shape[1], self._shape.head_width)
            or hidden.dtype is not layer.options.dtype
            or (torch.is_grad_enabled() and self._trains_more_than_lora())
        ):
            return None
        if layer.fp8 not in self._fused:
            self._fused[layer.fp8] = self._kind(layer, self._shape, hidden.device)
        return self._fused[layer.fp8](hidden, segments, *angles)

    def _trains_more_than_lora(self) -> bool:
        lora = getattr(self._layer.module, "lora", None)
        return any(parameter.requires_grad and parameter is not lora for parameter in self._layer.parameters)
