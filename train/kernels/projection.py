"""The arithmetic of y = x (Q + sBA)ᵀ and of its gradients, outside autograd, on any device."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from prep.format.layout import MatrixSpec
from prep.format.matrix import view_matrix
from train.kernels.dispatch import require_fp8, triton_reads, triton_runs_on
from train.kernels.portable import dequantize_portable

if TYPE_CHECKING:
    from train.kernels.product import TritonProduct

# Of joined matrices, one above another: A [parts * lora_rank, columns] and B [rows, lora_rank].
Factors = tuple[Tensor, Tensor]

_MOST_PARTS = 3
_PART_ALIGNMENT_ROWS = 128  # no tile of a kernel straddles two parts
_SEGMENTS = {
    "codes_offset": "codes_bytes",
    "block_scales_offset": "block_scales_bytes",
    "row_scales_offset": "row_scales_bytes",
    "lora_a_offset": "lora_a_elements",
    "lora_b_offset": "lora_b_elements",
}
_SHARED = ("columns", "bits", "codebook", "block_size", "scale_format", "lora_rank", "lora_scale", "experts")


def joinable(specs: Sequence[MatrixSpec]) -> bool:
    """Whether these matrices, in this order, lie in their layer exactly as one taller matrix would."""

    def adjoins(above: MatrixSpec, below: MatrixSpec) -> bool:
        return (
            above.rows % _PART_ALIGNMENT_ROWS == 0
            and all(getattr(above, name) == getattr(below, name) for name in _SHARED)
            and all(
                getattr(above, start) + getattr(above, size) == getattr(below, start)
                for start, size in _SEGMENTS.items()
            )
        )

    return len(specs) <= _MOST_PARTS and all(adjoins(*pair) for pair in pairwise(specs))


class Projection:
    """One matrix, or `joinable` ones that read the same input. Activations are contiguous [tokens, width].

    `low` is x Aᵀ and `d_low` is dy B. A method that had to compute one returns it, so none is made twice.
    """

    def __init__(
        self, specs: Sequence[MatrixSpec], device: torch.device, dtype: torch.dtype, fp8: bool
    ) -> None:
        assert joinable(specs) and specs[0].experts is None
        if fp8 and not triton_runs_on(device):
            require_fp8(device)
        self.part_rows = [spec.rows for spec in specs]
        self.spec = replace(specs[0], rows=sum(self.part_rows))
        self._codes_end = self.spec.codes_offset + self.spec.codes_bytes
        self._triton: TritonProduct | None = None
        if triton_reads(self.spec, device):
            from train.kernels import product

            self._triton = product.TritonProduct(self.spec, self.part_rows, device, dtype, fp8)

    def view_factors(self, lora: Tensor) -> Factors:
        """Views into a layer's flat `lora`, or into its gradient."""
        spec, start = self.spec, lora.storage_offset()
        a_shape = (len(self.part_rows) * spec.lora_rank, spec.columns)
        return (
            lora.as_strided(a_shape, (spec.columns, 1), start + spec.lora_a_offset),
            lora.as_strided((spec.rows, spec.lora_rank), (spec.lora_rank, 1), start + spec.lora_b_offset),
        )

    def forward(self, x: Tensor, packed: Tensor, factors: Factors | None) -> tuple[Tensor, Tensor | None]:
        """y and `low`."""
        if factors is None or self._folds(x):
            return self._multiply(x, packed, False, factors), None
        y = self._multiply(x, packed, False, None)
        return y, self._add_lora(y, x, factors)

    def _add_lora(self, y: Tensor, x: Tensor, factors: Factors) -> Tensor:
        """Add s x Aᵀ Bᵀ to y, in place. Returns `low`."""
        low = torch.nn.functional.linear(x, factors[0])
        for y_part, low_part, b_part in self._parts(y, low, factors[1]):
            y_part.addmm_(low_part, b_part.T, alpha=self.spec.lora_scale)
        return low

    def input_gradient(
        self, dy: Tensor, packed: Tensor, factors: Factors | None
    ) -> tuple[Tensor, Tensor | None]:
        """dx and `d_low`."""
        if factors is None or self._folds(dy):
            return self._multiply(dy, packed, True, factors), None
        d_low = self._lower_gradient(dy, factors)
        dx = self._multiply(dy, packed, True, None)
        return dx.addmm_(d_low, factors[0], alpha=self.spec.lora_scale), d_low

    def _lower_gradient(self, dy: Tensor, factors: Factors) -> Tensor:
        """`d_low`."""
        if len(self.part_rows) == 1:
            return torch.mm(dy, factors[1])
        d_low = dy.new_empty((dy.shape[0], factors[0].shape[0]))
        for dy_part, d_low_part, b_part in self._parts(dy, d_low, factors[1]):
            torch.mm(dy_part, b_part, out=d_low_part)
        return d_low

    def factor_gradients(
        self, x: Tensor, dy: Tensor, factors: Factors, low: Tensor | None, d_low: Tensor | None, out: Factors
    ) -> None:
        """Write dA and dB to `out`."""
        kernels = self._triton and self._triton.lora_gradients(x.shape[0])
        if kernels and low is None and d_low is None:
            low, d_low = kernels.lows(x, dy, *factors)
        low = torch.nn.functional.linear(x, factors[0]) if low is None else low
        d_low = self._lower_gradient(dy, factors) if d_low is None else d_low
        if kernels:
            kernels.write(x, dy, low, d_low, *out)
            return
        out[0].addmm_(d_low.T, x, beta=0, alpha=self.spec.lora_scale)
        for dy_part, low_part, db_part in self._parts(dy, low, out[1]):
            db_part.addmm_(dy_part.T, low_part, beta=0, alpha=self.spec.lora_scale)

    def _folds(self, x: Tensor) -> bool:
        return self._triton is not None and self._triton.folds(x.shape[0])

    def _multiply(self, x: Tensor, packed: Tensor, backward: bool, factors: Factors | None) -> Tensor:
        # A kernel would read past the end without a word.
        assert packed.nbytes >= self._codes_end, "the layer's `packed` parameter is not gathered"
        if self._triton is not None:
            return self._triton.multiply(x, packed, backward, factors)
        weight = dequantize_portable(view_matrix(packed, self.spec), self.spec, x.dtype)
        return torch.mm(x, weight) if backward else torch.nn.functional.linear(x, weight)

    def _parts(self, wide: Tensor, low: Tensor, tall: Tensor) -> Sequence[tuple[Tensor, ...]]:
        """Each part's columns of [tokens, rows] and of [tokens, parts * lora_rank], and its rows of a B."""
        rows = self.part_rows
        if len(rows) == 1:
            return [(wide, low, tall)]
        lows = low.split_with_sizes([self.spec.lora_rank] * len(rows), 1)
        return list(zip(wide.split_with_sizes(rows, 1), lows, tall.split_with_sizes(rows), strict=True))


def projection_for(
    specs: Sequence[MatrixSpec], device: torch.device, dtype: torch.dtype, fp8: bool
) -> Projection:
    """Layers that are laid out alike share one."""
    return _shared_projection(tuple(replace(spec, name="") for spec in specs), device, dtype, fp8)


_shared_projection = cache(Projection)
