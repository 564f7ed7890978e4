"""Dequantization in plain PyTorch, for CPUs and for accelerators that Triton does not serve."""

from functools import cache

import torch
from torch import Tensor

from prep.format.bits import unpack_codes
from prep.format.codebook import Codebook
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
