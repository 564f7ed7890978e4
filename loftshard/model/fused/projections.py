"""Matrices of a layer that read the same input, such as q, k and v."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from loftshard.kernels.linear.dropout import DroppedUpdate, dropped_update
from loftshard.kernels.linear.operands import Held, LoraFactors
from loftshard.kernels.linear.projection import Projection, joinable
from loftshard.model.fused.recipe import Columns
from loftshard.model.layer import QuantizedLayer


@dataclass(slots=True)
class Flat:
    """A layer's flat parameters while they are gathered, for one forward or one backward."""

    packed: Tensor
    lora: Tensor | None
    seed: int  # of dropout's masks
    init: Tensor | None  # `lora` as the shards hold it; only while dropout is on
    d_lora: Tensor | None = None  # only if it is wanted
    held: Held | None = None
    first_token: int = 0  # of the tile at hand, so that it finds its own part of dropout's masks
    factors: dict[object, LoraFactors] = field(default_factory=dict)  # the views made so far


class _Gemm:
    """One projection of a group. `xa` and `dyb` are s x Aᵀ and s dy B, where a step had to compute them."""

    def __init__(self, projection: Projection) -> None:
        self._projection = projection

    def forward(self, x: Tensor, flat: Flat) -> tuple[Tensor, Tensor | None]:
        return self._projection.forward(x, flat.packed, self._factors(flat), flat.held)

    def input_gradient(self, dy: Tensor, flat: Flat) -> tuple[Tensor, Tensor | None]:
        return self._projection.input_gradient(dy, flat.packed, self._factors(flat), flat.held)

    def lora_gradients(
        self, x: Tensor, dy: Tensor, flat: Flat, xa: Tensor | None, dyb: Tensor | None
    ) -> None:
        if flat.d_lora is not None and (factors := self._factors(flat)):
            out = self._projection.view_factors(flat.d_lora)
            self._projection.factor_gradients(x, dy, factors, xa, dyb, out)

    def _factors(self, flat: Flat) -> LoraFactors | None:
        if self not in flat.factors and flat.lora is not None and self._projection.spec.lora_rank:
            flat.factors[self] = self._projection.view_factors(flat.lora)
        return flat.factors.get(self)


class _GemmWithDropout(_Gemm):
    def __init__(self, projection: Projection, update: DroppedUpdate) -> None:
        super().__init__(projection)
        self._update = update

    def forward(self, x: Tensor, flat: Flat) -> tuple[Tensor, Tensor | None]:
        init, (a, b), seed = self._operands(flat)
        y, xa = (
            self._projection.forward(x, flat.packed, init, flat.held)[0],
            self._update.gemms.xa(x, a, seed),
        )
        self._update.gemms.add_to_output(y, xa, b)
        return y, xa

    def input_gradient(self, dy: Tensor, flat: Flat) -> tuple[Tensor, Tensor | None]:
        init, (a, b), seed = self._operands(flat)
        dx = self._projection.input_gradient(dy, flat.packed, init, flat.held)[0]
        dyb = self._update.gemms.dyb(dy, b)
        self._update.gemms.add_to_input_gradient(dx, dyb, a, seed)
        return dx, dyb

    def lora_gradients(
        self, x: Tensor, dy: Tensor, flat: Flat, xa: Tensor | None, dyb: Tensor | None
    ) -> None:
        if flat.d_lora is not None and dyb is not None:
            _, (a, _), seed = self._operands(flat)
            xa = self._update.gemms.xa(x, a, seed) if xa is None else xa
            self._update.write_gradients(x, dy, xa, dyb, self._projection.view_factors(flat.d_lora), seed)

    def _operands(self, flat: Flat) -> tuple[LoraFactors, LoraFactors, int]:
        """The init's factors, the update's, and this matrix's own seed, with the first token in its upper half."""
        assert flat.lora is not None and flat.init is not None
        view, update = self._projection.view_factors, self._update
        if self not in flat.factors:
            init = flat.factors[self] = view(flat.init)
            flat.factors[update] = update.factors(view(flat.lora), init)
        seed = hash((flat.seed, self._projection.spec.lora_a_offset)) % 2**31
        return flat.factors[self], flat.factors[update], seed + (flat.first_token << 32)


# One tensor for each GEMM of a group.
Shrunk = Sequence[Tensor | None]


class Group:
    """One taller GEMM where the matrices are stored alike; else, as with mixed bits, one GEMM each.

    Outputs and their gradients are lists with one contiguous tensor for each GEMM.
    """

    def __init__(self, layer: QuantizedLayer, paths: Sequence[str], device: torch.device) -> None:
        linears: list[Any] = [layer.module.get_submodule(path) for path in paths]
        joined = joinable([linear.spec for linear in linears]) and len({m.bias is None for m in linears}) == 1
        runs, dtype = [linears] if joined else [[linear] for linear in linears], layer.options.dtype
        projections = [layer.projection([m.spec for m in run]) for run in runs]
        self._gemms = [
            _GemmWithDropout(projection, dropped_update(projection, device, dtype, layer.dropout))
            if layer.dropout and projection.spec.lora_rank
            else _Gemm(projection)
            for projection in projections
        ]
        self._biased = [[linear for linear in run if linear.bias is not None] for run in runs]
        # For each matrix: its GEMM, its first column in that GEMM's output, and that output's width.
        self._places = [
            (index, sum(projection.part_rows[:part]), projection.spec.rows)
            for index, projection in enumerate(projections)
            for part in range(len(projection.part_rows))
        ]

    def strides(self, columns: Columns) -> tuple[int, int]:
        """Elements from one token to the next, and from one run of `columns` to the next."""
        return self._places[columns.matrix][2], columns.stride

    def view(self, outputs: list[Tensor], columns: Columns) -> Tensor:
        """[tokens, count, width]"""
        index, start, stride = self._places[columns.matrix]
        output = outputs[index]
        shape = (output.shape[0], columns.count, columns.width)
        return output.as_strided(shape, (stride, columns.stride, 1), start + columns.start)

    def forward(self, x: Tensor, flat: Flat) -> tuple[list[Tensor], Shrunk]:
        outputs, xas = [], []
        for gemm, biased in zip(self._gemms, self._biased, strict=True):
            y, xa = gemm.forward(x, flat)
            if biased:
                y += torch.cat([linear.bias for linear in biased])
            outputs.append(y)
            xas.append(xa)
        return outputs, xas

    def input_gradient(self, gradients: list[Tensor], flat: Flat) -> tuple[Tensor, Shrunk]:
        total, dybs = None, []
        for gemm, dy in zip(self._gemms, gradients, strict=True):
            dx, dyb = gemm.input_gradient(dy, flat)
            total = dx if total is None else total.add_(dx)
            dybs.append(dyb)
        assert total is not None
        return total, dybs

    def lora_gradients(
        self, x: Tensor, gradients: list[Tensor], flat: Flat, xas: Shrunk, dybs: Shrunk
    ) -> None:
        """Write this group's stretch of `flat.d_lora`."""
        for gemm, dy, xa, dyb in zip(self._gemms, gradients, xas, dybs, strict=True):
            gemm.lora_gradients(x, dy, flat, xa, dyb)
