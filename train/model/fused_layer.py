"""A whole Llama-style decoder layer as one autograd function, with its backward written out.

    middle = x + o(attention(rotate(q(n)), rotate(k(n)), v(n)))     n = norm(x)
    output = middle + down(silu(gate(m)) * up(m))                   m = norm(middle)

Backward overwrites each activation with its gradient. It gets n, m and the SwiGLU product back from the
kernels that differentiate them, so those are never kept, and a recomputation never runs `down`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from train.kernels.norm import RmsNorm
from train.kernels.rotary import Rotary
from train.kernels.swiglu import SwiGlu
from train.kernels.varlen import Gradients
from train.model.attention import Segments
from train.model.fused_attention import attend_by_hand
from train.model.fused_group import Flat, Group, Lows
from train.model.fused_probe import DOWN, GATE_UP, HEAD_NORMS, NORMS, OUTPUT, QKV, LayerShape
from train.model.layers import PackedLayer


@dataclass(frozen=True)
class _Batch:
    rows: int
    segments: Segments
    cos: Tensor  # [positions, head_width]
    sin: Tensor


@dataclass
class _Activations:
    qkv: list[Tensor]
    mixed: Tensor  # attention's output
    attention_gradients: Gradients
    middle: Tensor
    gate_up: list[Tensor]
    lows: list[Lows]  # of each group, in order


class FusedLayer:
    def __init__(self, layer: PackedLayer, shape: LayerShape, device: torch.device) -> None:
        self._layer, self._shape = layer, shape
        self._qkv, self._output, self._gate_up, self._down = (
            Group(layer, paths, device) for paths in (QKV, OUTPUT, GATE_UP, DOWN)
        )
        # Parameters, never views of them: ZeRO-3 frees their data between forward and backward.
        self._packed: Tensor = layer.module.get_parameter("packed")
        self._lora: Tensor | None = getattr(layer.module, "lora", None)
        weights = {path: layer.module.get_parameter(f"{path}.weight") for path in shape.epsilons}
        self._gains = [weights[path] for path in NORMS]
        self._head_gains = [weights.get(path) for path in HEAD_NORMS]
        self._norms = [RmsNorm(self._down.widths[0], shape.epsilons[path]) for path in NORMS]
        self._rotaries = [
            Rotary(width // shape.head_width, shape.head_width, stride, shape.epsilons.get(path))
            for width, stride, path in zip(self._qkv.widths, self._qkv.strides, HEAD_NORMS, strict=False)
        ]
        self._swiglu = SwiGlu(self._gate_up.widths[0], self._gate_up.strides[0])

    def __call__(self, hidden: Tensor, segments: Segments, cos: Tensor, sin: Tensor) -> Tensor:
        batch = _Batch(hidden.shape[0], segments, *(_flat(angle.to(hidden.dtype)) for angle in (cos, sin)))
        keep = torch.is_grad_enabled() and not self._layer.recompute
        return _LayerFunction.apply(hidden, self._lora, self, batch, keep)

    def gathered(self, wants_gradient: bool = False) -> Flat:
        lora = None if self._lora is None else self._lora.data
        return Flat(
            self._packed, lora, torch.zeros_like(lora) if lora is not None and wants_gradient else None
        )

    def expand(self, x: Tensor, batch: _Batch, flat: Flat) -> _Activations:
        """Forward as far as gate and up, from x [tokens, width]."""
        qkv, qkv_lows = self._qkv.forward(self._norms[0].forward(x, self._gains[0]), flat)
        parts = list(self._qkv.parts(qkv))
        for index, rotary in enumerate(self._rotaries):
            parts[index] = rotary.forward(parts[index], batch.cos, batch.sin, self._head_gains[index])
        shape = self._shape
        mixed, gradients = attend_by_hand(
            parts, batch.rows, shape.head_width, batch.segments, shape.attention_scale
        )
        (middle,), output_lows = self._output.forward(mixed, flat)
        normed = self._norms[1].add_and_forward(x, middle, self._gains[1])
        gate_up, gate_up_lows = self._gate_up.forward(normed, flat)
        return _Activations(
            qkv, mixed, gradients, middle, gate_up, [qkv_lows, output_lows, gate_up_lows, [None]]
        )

    def contract(self, kept: _Activations, flat: Flat, shape: torch.Size) -> Tensor:
        """The rest of forward."""
        product = self._swiglu.forward(*self._gate_up.parts(kept.gate_up))
        (update,), kept.lows[3] = self._down.forward(product, flat)
        return update.view(shape) + kept.middle.view(shape)

    def backward(self, x: Tensor, dy: Tensor, batch: _Batch, kept: _Activations, flat: Flat) -> Tensor:
        return self._attention_backward(x, self._mlp_backward(dy, kept, flat), batch, kept, flat)

    def _mlp_backward(self, dy: Tensor, kept: _Activations, flat: Flat) -> Tensor:
        gate_up, kept.gate_up = kept.gate_up, []  # so that it is freed before attention's backward
        buffer, d_lows = self._down.input_gradient([dy], flat)
        gate, up = self._gate_up.parts(gate_up)
        self._swiglu.backward(gate, up, buffer)
        self._down.lora_gradients(buffer, [dy], flat, kept.lows[3], d_lows)
        del buffer
        buffer, d_lows = self._gate_up.input_gradient(gate_up, flat)
        d_middle = self._norms[1].backward(kept.middle, self._gains[1], buffer, dy)
        self._gate_up.lora_gradients(buffer, gate_up, flat, kept.lows[2], d_lows)
        return d_middle

    def _attention_backward(
        self, x: Tensor, d_middle: Tensor, batch: _Batch, kept: _Activations, flat: Flat
    ) -> Tensor:
        d_mixed, d_lows = self._output.input_gradient([d_middle], flat)
        self._output.lora_gradients(kept.mixed, [d_middle], flat, kept.lows[1], d_lows)
        gradients = kept.attention_gradients(d_mixed)
        parts = self._qkv.parts(kept.qkv)
        for index, rotary in enumerate(self._rotaries):
            rotary.backward(parts[index], batch.cos, batch.sin, self._head_gains[index], gradients[index])
        parts[2].copy_(gradients[2])
        buffer, d_lows = self._qkv.input_gradient(kept.qkv, flat)
        dx = self._norms[0].backward(x, self._gains[0], buffer, d_middle)
        self._qkv.lora_gradients(buffer, kept.qkv, flat, kept.lows[0], d_lows)
        return dx


class _LayerFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, lora: Tensor | None, layer: FusedLayer, batch: _Batch, keep: bool
    ) -> Tensor:
        flat = layer.gathered()
        kept = layer.expand(_flat(hidden), batch, flat)
        ctx.save_for_backward(hidden)
        ctx.layer, ctx.batch, ctx.kept = layer, batch, kept if keep else None
        return layer.contract(kept, flat, hidden.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        x, flat = _flat(*ctx.saved_tensors), ctx.layer.gathered(ctx.needs_input_grad[1])
        # Backward spoils the activations, so a second one over the same graph recomputes them.
        kept, ctx.kept = ctx.kept or ctx.layer.expand(x, ctx.batch, flat), None
        dx = ctx.layer.backward(x, _flat(d_output), ctx.batch, kept, flat)
        return dx.view(d_output.shape), flat.d_lora, None, None, None


def _flat(rows: Tensor) -> Tensor:
    return rows.flatten(0, 1).contiguous()
