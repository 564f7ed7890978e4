"""Let the fused layer take over wherever it computes exactly what the stock layer does."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from train.kernels.dispatch import triton_runs_on
from train.model.attention import Segments
from train.model.fused_probe import LayerShape, probe_layer
from train.model.layers import PackedLayer

if TYPE_CHECKING:
    from train.model.fused_layer import FusedLayer


def fuse(layer: PackedLayer) -> None:
    """Call this once the layer's matrices are swapped. A layer that does not fit keeps the general path."""
    options = layer.options
    if options.fuse and triton_runs_on(options.device) and (shape := probe_layer(layer)):
        layer.fused = _Gate(layer, shape)


class _Gate:
    """Passes on the calls that the fused layer can serve, and returns None for the others."""

    def __init__(self, layer: PackedLayer, shape: LayerShape) -> None:
        self._layer, self._shape = layer, shape
        self._fused: FusedLayer | None = None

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
        if self._fused is None:
            from train.model import fused_layer

            self._fused = fused_layer.FusedLayer(layer, self._shape, hidden.device)
        return self._fused(hidden, segments, *angles)

    def _trains_more_than_lora(self) -> bool:
        lora = getattr(self._layer.module, "lora", None)
        return any(parameter.requires_grad and parameter is not lora for parameter in self._layer.parameters)
