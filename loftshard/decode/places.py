"""How a kernel finds a row's cache. Each row has one buffer of its own:

    the mixers' states | block 0: every attention layer's keys and values of BLOCK tokens | block 1 | ...

A kernel is given one fixed address, the anchor, and reads each buffer's distance from it on the device. So rows
grow, move and are freed under a CUDA graph. Distances count units of 16 bytes, so the compiler sees their alignment.
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 64
UNIT_BYTES = 16
_UNIT_BITS = tl.constexpr(8 * UNIT_BYTES)


class Places(NamedTuple):
    """The first arguments of every kernel that uses the cache."""

    anchor: Tensor  # in the dtype of what the layer keeps
    rows: Tensor  # int64 [tokens]: from the anchor to each token's buffer
    positions: Tensor  # int64 [tokens]
    start: int  # from a buffer's beginning to this layer's part of it


@triton.jit
def locate(anchor, units):
    return anchor + units * (_UNIT_BITS // anchor.dtype.element_ty.primitive_bitwidth)


def strided(x: Tensor) -> tuple[Tensor | int, ...]:
    """A tensor whose last dimension is contiguous, and its other strides."""
    x = x if x.stride(-1) == 1 else x.contiguous()
    return x, *x.stride()[:-1]
