"""Compressed scales: a signed byte s for each block and a float32 for each row.

    scale = row_scale * (s * |s|)

The square keeps steps near 2% around a row's largest scale and still resolves blocks a thousand
times smaller, which a linear byte would round to zero beside an outlier.
"""

import torch
from torch import Tensor

LARGEST_LEVEL = 127


def row_scales_for(largest: Tensor) -> Tensor:
    """The row scales at which the top level stands for `largest` [rows], each row's greatest |scale|."""
    return largest.float() / LARGEST_LEVEL**2


def compress_scales(scales: Tensor, row_scales: Tensor) -> Tensor:
    """The nearest levels: float [rows, blocks] -> int8 [rows, blocks]."""
    divisor = torch.where(row_scales == 0, 1.0, row_scales).unsqueeze(-1)
    levels = (scales.abs() / divisor).sqrt().round().clamp(max=LARGEST_LEVEL)
    return (levels * scales.sign()).to(torch.int8)


def expand_scales(levels: Tensor, row_scales: Tensor) -> Tensor:
    """int8 [rows, blocks] and float32 [rows] -> float32 [rows, blocks]."""
    signed = levels.float()
    return row_scales.unsqueeze(-1) * (signed * signed.abs())
