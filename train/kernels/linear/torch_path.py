"""LoRA's small products for up to three joined matrices, in plain PyTorch.

    low = x Aᵀ        y += s low Bᵀ        dB = s dyᵀ low
    d_low = dy B      dx += s d_low A      dA = s d_lowᵀ x

A is [parts * lora_rank, columns] and B is [rows, lora_rank]: each part's factor above the next one's.

Dequantization in plain PyTorch, for CPUs and for accelerators that Triton does not serve.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from prep.format.codebook import Codebook
from prep.format.codes import unpack_codes
from prep.format.layout import MatrixSpec
from prep.format.matrix import PackedMatrix


@cache
def _byte_table(codebook: Codebook, bits: int, device: torch.device) -> Tensor:
    """float32 [256, codes per byte]: the values that each byte stands for."""
    values = torch.tensor(codebook.values, dtype=torch.float32, device="cpu")
    every_byte = torch.arange(256, dtype=torch.uint8, device="cpu").unsqueeze(-1)
    return values[unpack_codes(every_byte, bits).long()].to(device)


def dequantize_portable(matrix: PackedMatrix, spec: MatrixSpec, dtype: torch.dtype) -> Tensor:
    """[rows of `matrix`, columns], equal to `prep.format.matrix.dequantize` to the last bit."""
    if spec.codebook is None:
        return matrix.codes.view(torch.bfloat16).to(dtype)
    codes = matrix.codes
    if spec.bits == 3:
        table = torch.tensor(spec.codebook.values, dtype=torch.float32, device=codes.device)
        values = table.index_select(0, unpack_codes(codes, 3).flatten().int())
    else:
        table = _byte_table(spec.codebook, spec.bits, codes.device)
        if codes.is_cpu:
            # A flat lookup of one wide element is several times quicker than one of a short row.
            wide = {2: torch.complex128, 4: torch.int64, 8: torch.float32}[spec.bits]
            table = table.view(wide).flatten()
        values = table.index_select(0, codes.flatten().int()).view(torch.float32)
    values = values.view(codes.shape[0], -1, spec.block_size).mul_(matrix.scales().unsqueeze(-1))
    return values.flatten(1)[:, : spec.columns].to(dtype)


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
