"""The types that a projection and its two implementations pass between them."""

from torch import Tensor

LARGEST_TILED_RANK = 128  # a tile of wider factors would not fit in shared memory

# Of joined matrices, one above another: A [parts * lora_rank, columns] and B [rows, lora_rank].
LoraFactors = tuple[Tensor, Tensor]
# The operands of LoRA's second GEMM: s x Aᵀ and B for forward, s dy B and A for backward.
Expansion = tuple[Tensor, Tensor]
# Where a recomputed forward leaves the matrices that it dequantized, for the backward that follows at once.
Held = dict[object, Tensor]
