"""The attention half of a Llama-style layer, and the norm after it, with backward written out.

    middle = x + o(attention(rotate(q(n)), rotate(k(n)), v(n)))     n = norm(x)

The dense layer and the MoE layer both build on it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from train.kernels.attention import Gradients
from train.kernels.rms_norm import RmsNorm
from train.kernels.rope import Rotary
from train.model.attention import Segments, attend_with_backward
from train.model.fused.probe import HEAD_NORMS, NORMS, OUTPUT, QKV, LayerShape
from train.model.fused.projections import Flat, Group, Shrunk
from train.model.layer import QuantizedLayer


@dataclass(frozen=True)
class LayerInputs:
    rows: int
    segments: Segments
    cos: Tensor  # [positions, head_width]
    sin: Tensor

    @classmethod
    def of(cls, hidden: Tensor, segments: Segments, cos: Tensor, sin: Tensor) -> "LayerInputs":
        return cls(hidden.shape[0], segments, *(flat_tokens(angle.to(hidden.dtype)) for angle in (cos, sin)))


@dataclass(frozen=True)
class Attended:
    qkv: list[Tensor]
    mixed: Tensor  # attention's output
    attention_gradients: Gradients
    middle: Tensor
    xas: tuple[Shrunk, Shrunk]  # of each group, in order


class AttentionHalf:
    def __init__(self, layer: QuantizedLayer, shape: LayerShape, device: torch.device) -> None:
        self._layer, self._shape = layer, shape
        self._qkv, self._output = Group(layer, QKV, device), Group(layer, OUTPUT, device)
        # Parameters, never views of them: ZeRO-3 frees their data between forward and backward.
        self._packed: Tensor = layer.module.get_parameter("packed")
        self._lora: Tensor | None = getattr(layer.module, "lora", None)
        weights = {path: layer.module.get_parameter(f"{path}.weight") for path in shape.epsilons}
        self._gains = [weights[path] for path in NORMS]
        self._head_gains = [weights.get(path) for path in HEAD_NORMS]
        self._norms = [RmsNorm(self._output.widths[0], shape.epsilons[path]) for path in NORMS]
        self._rotaries = [
            Rotary(width // shape.head_width, shape.head_width, stride, shape.epsilons.get(path))
            for width, stride, path in zip(self._qkv.widths, self._qkv.strides, HEAD_NORMS, strict=False)
        ]

    def gathered(self, *, holding: bool = False, wants_gradient: bool = False) -> Flat:
        lora = None if self._lora is None else self._lora.data
        # A kernel would misread any other without a word.
        assert lora is None or lora.dtype is self._layer.options.dtype, "LoRA's factors must keep their dtype"
        d_lora = torch.zeros_like(lora) if lora is not None and wants_gradient else None
        return Flat(self._packed, lora, d_lora, {} if holding else None)

    def attend(self, x: Tensor, batch: LayerInputs, flat: Flat) -> tuple[Attended, Tensor]:
        """From x [tokens, width] as far as norm(middle)."""
        qkv, qkv_xas = self._qkv.forward(self._norms[0].forward(x, self._gains[0]), flat)
        parts = list(self._qkv.parts(qkv))
        for index, rotary in enumerate(self._rotaries):
            parts[index] = rotary.forward(parts[index], batch.cos, batch.sin, self._head_gains[index])
        shape = self._shape
        mixed, gradients = attend_with_backward(
            parts, batch.rows, shape.head_width, batch.segments, shape.attention_scale
        )
        (middle,), output_xas = self._output.forward(mixed, flat)
        normed = self._norms[1].add_and_forward(x, middle, self._gains[1])
        return Attended(qkv, mixed, gradients, middle, (qkv_xas, output_xas)), normed

    def attention_backward(
        self, x: Tensor, d_middle: Tensor, batch: LayerInputs, kept: Attended, flat: Flat
    ) -> Tensor:
        d_mixed, dybs = self._output.input_gradient([d_middle], flat)
        self._output.lora_gradients(kept.mixed, [d_middle], flat, kept.xas[1], dybs)
        gradients = kept.attention_gradients(d_mixed)
        parts = self._qkv.parts(kept.qkv)
        for index, rotary in enumerate(self._rotaries):
            rotary.backward(parts[index], batch.cos, batch.sin, self._head_gains[index], gradients[index])
        parts[2].copy_(gradients[2])
        buffer, dybs = self._qkv.input_gradient(kept.qkv, flat)
        dx = self._norms[0].backward(x, self._gains[0], buffer, d_middle)
        self._qkv.lora_gradients(buffer, kept.qkv, flat, kept.xas[0], dybs)
        return dx


def flat_tokens(rows: Tensor) -> Tensor:
    return rows.flatten(0, 1).contiguous()
