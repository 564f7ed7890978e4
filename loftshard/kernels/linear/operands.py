"""What the low-bit GEMMs are given, whichever kernels compute them."""

from torch import Tensor

from loftshard.format.layout import MatrixSpec

LARGEST_TILED_RANK = 128  # a tile of wider factors would not fit in shared memory

# Of joined matrices, one above another: A [parts * lora_rank, columns] and B [rows, lora_rank].
LoraFactors = tuple[Tensor, Tensor]
# The operands of LoRA's second GEMM: s x Aᵀ and B for forward, s dy B and A for backward.
Expansion = tuple[Tensor, Tensor]
# Where a recomputed forward leaves the matrices that it dequantized, for the backward that follows at once.
Held = dict[object, Tensor]


def scaled(xa: Tensor, spec: MatrixSpec) -> Tensor:
    return xa if spec.lora_scale == 1 else xa.mul_(spec.lora_scale)


def gathered(packed: Tensor, spec: MatrixSpec) -> Tensor:
    # A kernel would read past the end without a word.
    assert packed.nbytes >= spec.row_scales_offset, "the layer's `packed` is not gathered"
    return packed
