"""LoRA's small products for up to three joined matrices, in plain PyTorch.

    low = x Aᵀ        y += s low Bᵀ        dB = s dyᵀ low
    d_low = dy B      dx += s d_low A      dA = s d_lowᵀ x

A is [parts * lora_rank, columns] and B is [rows, lora_rank]: each part's factor above the next one's.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from prep.format.layout import MatrixSpec


class LoraProducts:
    """Every tensor is contiguous."""

    def __init__(self, spec: MatrixSpec, part_rows: Sequence[int]) -> None:
        self._part_rows, self._lora_rank, self._scale = list(part_rows), spec.lora_rank, spec.lora_scale
        self._low_width = len(part_rows) * spec.lora_rank

    def low(self, x: Tensor, a: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, a)

    def d_low(self, dy: Tensor, b: Tensor) -> Tensor:
        d_low = dy.new_empty((dy.shape[0], self._low_width))
        for dy_part, d_low_part, b_part in self._parts(dy, d_low, b):
            torch.mm(dy_part, b_part, out=d_low_part)
        return d_low

    def add_to_output(self, y: Tensor, low: Tensor, b: Tensor) -> None:
        for y_part, low_part, b_part in self._parts(y, low, b):
            y_part.addmm_(low_part, b_part.T, alpha=self._scale)

    def add_to_input_gradient(self, dx: Tensor, d_low: Tensor, a: Tensor) -> None:
        dx.addmm_(d_low, a, alpha=self._scale)

    def write_gradients(
        self, x: Tensor, dy: Tensor, low: Tensor, d_low: Tensor, da: Tensor, db: Tensor
    ) -> None:
        self.write_da(x, d_low, da)
        self.write_db(dy, low, db)

    def write_da(self, x: Tensor, d_low: Tensor, da: Tensor) -> None:
        da.addmm_(d_low.T, x, beta=0, alpha=self._scale)

    def write_db(self, dy: Tensor, low: Tensor, db: Tensor) -> None:
        for dy_part, low_part, db_part in self._parts(dy, low, db):
            db_part.addmm_(dy_part.T, low_part, beta=0, alpha=self._scale)

    def _parts(self, wide: Tensor, low: Tensor, tall: Tensor) -> Sequence[tuple[Tensor, ...]]:
        """Each part's columns of [tokens, rows] and of [tokens, parts * lora_rank], and its rows of a B."""
        rows = self._part_rows
        if len(rows) == 1:
            return [(wide, low, tall)]
        lows = low.split_with_sizes([self._lora_rank] * len(rows), 1)
        return list(zip(wide.split_with_sizes(rows, 1), lows, tall.split_with_sizes(rows), strict=True))
