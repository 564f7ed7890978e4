"""Bit packing. Within a byte, earlier codes take the lower bits.

A row of 3-bit codes is two planes: the low two bits of every code, then the high bit of every code.
No code then straddles a byte, and a kernel unpacks it with shifts alone.
"""

import torch
from torch import Tensor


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
