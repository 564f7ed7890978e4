"""Matrices of a layer that read the same input, such as q, k and v."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from train.kernels.linear.operands import Held, LoraFactors
from train.kernels.linear.projection import Projection, joinable, projection_for
from train.model.layer import QuantizedLayer

# One tensor for each projection of a group: x Aᵀ or dy B, where a step had to compute it.
Shrunk = Sequence[Tensor | None]


@dataclass(frozen=True)
class Flat:
    """A layer's flat parameters while they are gathered, and the gradient of `lora` if it is wanted."""

    packed: Tensor
    lora: Tensor | None
    d_lora: Tensor | None
    held: Held | None
    _views: dict[Projection, LoraFactors] = field(default_factory=dict)

    def factors(self, projection: Projection) -> LoraFactors | None:
        if self.lora is not None and projection.spec.lora_rank and projection not in self._views:
            self._views[projection] = projection.view_factors(self.lora)
        return self._views.get(projection)


class Group:
    """One taller GEMM where the matrices are stored alike; else, as with mixed bits, one GEMM each.

    Outputs and their gradients are lists with one contiguous tensor for each GEMM.
    """

    def __init__(self, layer: QuantizedLayer, paths: Sequence[str], device: torch.device) -> None:
        linears: list[Any] = [layer.module.get_submodule(path) for path in paths]
        joined = joinable([linear.spec for linear in linears]) and len({m.bias is None for m in linears}) == 1
        runs = [linears] if joined else [[linear] for linear in linears]
        options = layer.options
        self.projections = [
            projection_for([m.spec for m in run], device, options.dtype, layer.fp8) for run in runs
        ]
        self._biased = [[linear for linear in run if linear.bias is not None] for run in runs]
        self.widths = [linear.spec.rows for linear in linears]
        # Elements from one token to the next, in each matrix's output.
        self.strides = [sum(self.widths)] * len(linears) if joined else self.widths

    def parts(self, outputs: list[Tensor]) -> Sequence[Tensor]:
        """Each matrix's output, as a view."""
        return outputs if len(outputs) == len(self.widths) else outputs[0].split_with_sizes(self.widths, 1)

    def forward(self, x: Tensor, flat: Flat, with_xas: bool = False) -> tuple[list[Tensor], Shrunk]:
        outputs, xas = [], []
        for projection, biased in zip(self.projections, self._biased, strict=True):
            factors = flat.factors(projection)
            y, xa = projection.forward(x, flat.packed, factors, flat.held)
            if with_xas and factors and xa is None:
                xa = projection.lora.xa(x, factors[0])
            if biased:
                y += torch.cat([linear.bias for linear in biased])
            outputs.append(y)
            xas.append(xa)
        return outputs, xas

    def input_gradient(self, gradients: list[Tensor], flat: Flat) -> tuple[Tensor, Shrunk]:
        total, dybs = None, []
        for projection, dy in zip(self.projections, gradients, strict=True):
            dx, dyb = projection.input_gradient(dy, flat.packed, flat.factors(projection), flat.held)
            total = dx if total is None else total.add_(dx)
            dybs.append(dyb)
        assert total is not None
        return total, dybs

    def lora_gradients(
        self, x: Tensor, gradients: list[Tensor], flat: Flat, xas: Shrunk, dybs: Shrunk
    ) -> None:
        """Write this group's stretch of `flat.d_lora`."""
        for projection, dy, xa, dyb in zip(self.projections, gradients, xas, dybs, strict=True):
            if flat.d_lora is not None and (factors := flat.factors(projection)):
                projection.factor_gradients(x, dy, factors, xa, dyb, projection.view_factors(flat.d_lora))
