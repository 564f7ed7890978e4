"""Let the fused layer take over wherever it computes exactly what the stock layer does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from train.kernels.dispatch import why_not_triton
from train.model.attention import Segments
from train.model.fused.probe import LayerShape, probe_layer, probe_moe_layer
from train.model.layer import QuantizedLayer
from train.model.paths import ComputePath

LayerCall = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments and keywords that a layer was called with


def fuse(layer: QuantizedLayer, call: LayerCall | None) -> ComputePath:
    """Call this once the layer's matrices are swapped. Returns the path that a training step will take.

    `call` is from a dry run, if there was one.
    """
    options, is_moe = layer.options, any(matrix.experts for matrix in layer.spec.matrices)
    if not options.fuse:
        return ComputePath("stock", "fusion is turned off")
    if reason := why_not_triton(options.device):
        return ComputePath("stock", reason)
    if layer.full_weights and options.dtype is not torch.bfloat16:
        # `packed` is then held widened, and the fused layer reads it as stored.
        return ComputePath("stock", "its full weights are trained")
    shape = probe_moe_layer(layer) if is_moe else probe_layer(layer)
    if isinstance(shape, str):
        return ComputePath("stock", shape)
    from train.model.fused.layer import FusedLayer
    from train.model.fused.moe_layer import MoeLayer

    # Installed even where training cannot use it: evaluation has no dropout and no gradients.
    layer.fused = _Gate(layer, shape, MoeLayer if is_moe else FusedLayer)
    if reason := _why_not_in_training(layer, shape, call):
        return ComputePath("stock", reason)
    return ComputePath("fused attention + MoE" if is_moe else "fused")


def _why_not_in_training(layer: QuantizedLayer, shape: LayerShape, call: LayerCall | None) -> str | None:
    options, spec = layer.options, layer.spec
    if options.lora_dropout:
        return "LoRA dropout"
    if any(name.startswith(f"{spec.name}.") and name != spec.lora_name for name in options.trained):
        return "its full weights are trained"
    return _why_not_this_call(shape, *call) if call and call[0] else None


def _why_not_this_call(shape: LayerShape, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    angles = kwargs.get("position_embeddings")
    if len(args) > 1:
        return "the model passes it positional arguments"
    if not isinstance(kwargs.get("attention_mask"), Segments):
        return "it is given a full attention mask"
    if kwargs.get("past_key_values") is not None:
        return "it is given a KV cache"
    if not isinstance(angles, tuple) or angles[0].shape[1:] != (args[0].shape[1], shape.head_width):
        return "its RoPE does not cover the whole head"
    return None


class _Gate:
    """Passes on the calls that the fused layer can serve, and returns None for the others."""

    def __init__(self, layer: QuantizedLayer, shape: LayerShape, kind: type) -> None:
        self._layer, self._shape, self._kind = layer, shape, kind
        self._fused: dict[bool, Callable[..., Tensor]] = {}  # with FP8 and without

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor | None:
        layer, hidden = self._layer, args[0]
        if (
            layer.dropout
            or _why_not_this_call(self._shape, args, kwargs)
            or hidden.dtype is not layer.options.dtype
            or (torch.is_grad_enabled() and self._trains_more_than_lora())
        ):
            return None
        if layer.fp8 not in self._fused:
            self._fused[layer.fp8] = self._kind(layer, self._shape, hidden.device)
        return self._fused[layer.fp8](hidden, kwargs["attention_mask"], *kwargs["position_embeddings"])

    def _trains_more_than_lora(self) -> bool:
        lora = getattr(self._layer.module, "lora", None)
        return any(parameter.requires_grad and parameter is not lora for parameter in self._layer.parameters)
