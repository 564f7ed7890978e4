"""The fused layer's second half, down(silu(gate(m)) * up(m)), in the steps that its backward needs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from train.kernels.linear.lora import TritonLoraGemms
from train.kernels.linear.operands import LoraFactors
from train.kernels.linear.projection import Projection
from train.kernels.swiglu import SwiGlu
from train.kernels.swiglu_lora import SwiGluLoraBackward, pays_off
from train.model.fused.projections import Flat, Group, Shrunk


@dataclass
class Expanded:
    """The outputs of gate and up, which backward overwrites with their gradients."""

    gate_up: list[Tensor]
    xas: Shrunk


class Mlp:
    def __init__(self, gate_up: Group, down: Group) -> None:
        self.gate_up, self.down = gate_up, down
        self._swiglu = SwiGlu(gate_up.widths[0], gate_up.strides[0])

    def expand(self, m: Tensor, flat: Flat, for_backward: bool) -> Expanded:
        return Expanded(*self.gate_up.forward(m, flat))

    def contract(self, expanded: Expanded, flat: Flat) -> tuple[list[Tensor], Shrunk]:
        return self.down.forward(self._swiglu.forward(*self.gate_up.parts(expanded.gate_up)), flat)

    def swiglu_backward(
        self, expanded: Expanded, d_product: Tensor, dy: Tensor, flat: Flat, xas: Shrunk, dybs: Shrunk
    ) -> None:
        """It also writes down's LoRA gradients, from down's `xas` and `dybs`. `d_product` is spoilt."""
        gate, up = self.gate_up.parts(expanded.gate_up)
        self._swiglu.backward(gate, up, d_product)
        self.down.lora_gradients(d_product, [dy], flat, xas, dybs)

    def finish_gradients(self, m: Tensor, expanded: Expanded, flat: Flat, dybs: Shrunk) -> None:
        """Write what is left of the LoRA gradients of gate and up."""
        self.gate_up.lora_gradients(m, expanded.gate_up, flat, expanded.xas, dybs)


class WideMlp(Mlp):
    """For a pass that trains LoRA: SwiGLU's backward also makes the gradients that read its activations.

    It needs x Aᵀ of all three matrices, so forward computes them even where LoRA is folded in.
    """

    def __init__(self, gate_up: Group, down: Group) -> None:
        super().__init__(gate_up, down)
        (self._joined,), (self._down,) = gate_up.projections, down.projections
        self._backward = SwiGluLoraBackward(self._joined.spec, self._down.spec)

    @staticmethod
    def serves(gate_up: Group, down: Group, device: torch.device) -> bool:
        both = gate_up.projections + down.projections
        in_triton = all(isinstance(projection.lora, TritonLoraGemms) for projection in both)
        return len(both) == 2 and in_triton and pays_off(both[0].spec, both[1].spec, device)

    def expand(self, m: Tensor, flat: Flat, for_backward: bool) -> Expanded:
        return Expanded(*self.gate_up.forward(m, flat, with_xas=for_backward))

    def contract(self, expanded: Expanded, flat: Flat) -> tuple[list[Tensor], Shrunk]:
        product = self._swiglu.forward(*self.gate_up.parts(expanded.gate_up))
        return self.down.forward(product, flat, with_xas=True)

    def swiglu_backward(
        self, expanded: Expanded, d_product: Tensor, dy: Tensor, flat: Flat, xas: Shrunk, dybs: Shrunk
    ) -> None:
        (joined_xa,), (down_xa,) = expanded.xas, xas
        assert joined_xa is not None and down_xa is not None
        da, db = _factors(self._down, flat.d_lora)
        dyb = _dyb(self._down, dy, flat, dybs)
        self._down.lora.write_db(dy, down_xa, db)
        joined_db = _factors(self._joined, flat.d_lora)[1]
        self._backward(expanded.gate_up[0], d_product, joined_xa, dyb, da, joined_db)

    def finish_gradients(self, m: Tensor, expanded: Expanded, flat: Flat, dybs: Shrunk) -> None:
        dyb = _dyb(self._joined, expanded.gate_up[0], flat, dybs)
        self._joined.lora.write_da(m, dyb, _factors(self._joined, flat.d_lora)[0])


def _factors(projection: Projection, lora: Tensor | None) -> LoraFactors:
    assert lora is not None
    return projection.view_factors(lora)


def _dyb(projection: Projection, dy: Tensor, flat: Flat, known: Shrunk) -> Tensor:
    return projection.lora.dyb(dy, _factors(projection, flat.lora)[1]) if known[0] is None else known[0]
