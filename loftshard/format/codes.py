"""How codes and block scales are encoded.

Codes are bit-packed: within a byte, earlier codes take the lower bits. A row of 3-bit codes is two planes, the
low two bits of every code and then the high bit of every code. No code then straddles a byte, and a kernel
unpacks it with shifts alone.

Block scales are quantized too (QLoRA's double quantization), to an int8 s for each block and a float32 for
each row:

    scale = row_scale * (s * |s|)

The square keeps steps near 2% around a row's largest scale and still resolves blocks a thousand
times smaller, which a linear int8 would round to zero beside an outlier.
"""

import torch
from torch import Tensor

LARGEST_LEVEL = 127  # of an int8 block scale


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 [..., columns] -> uint8 [..., columns * bits / 8]. `columns` is a multiple of 8."""
    if bits == 3:
        return torch.cat([pack_codes(codes & 3, 2), pack_codes(codes >> 2, 1)], dim=-1)
    groups = codes.unflatten(-1, (-1, 8 // bits))
    packed = groups[..., 0].clone(memory_format=torch.contiguous_format)
    for place in range(1, 8 // bits):
        packed |= groups[..., place] << (place * bits)
    return packed


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    """The inverse of `pack_codes`."""
    if bits == 3:
        low_plane = packed.shape[-1] * 2 // 3
        return unpack_codes(packed[..., :low_plane], 2) | (unpack_codes(packed[..., low_plane:], 1) << 2)
    mask = (1 << bits) - 1
    return torch.stack([(packed >> shift) & mask for shift in range(0, 8, bits)], dim=-1).flatten(-2)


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
