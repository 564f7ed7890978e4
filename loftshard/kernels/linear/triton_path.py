"""The GEMMs of one matrix on a GPU: which kernel serves which token count.

Every kernel that any token count could need is compiled up front, so none is compiled in mid-run.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from loftshard.format.layout import MatrixSpec
from loftshard.kernels.dispatch import EightBit, tensor_cores_take
from loftshard.kernels.launch import compiling_together
from loftshard.kernels.linear.dequantize import Dequantize
from loftshard.kernels.linear.fp8 import Fp8Gemm, fits_fp8
from loftshard.kernels.linear.gemm import GemmTileConfig, LowBitGemm
from loftshard.kernels.linear.int8.matrix import Int8Matrix, fits_int8
from loftshard.kernels.linear.operands import LARGEST_TILED_RANK, Expansion, Held, LoraFactors

# Forward's and backward's, each for up to its own `tokens`: from a sweep of 63 on Llama-3-8B's shapes on an
# H200, among those that fit any GPU's shared memory. docs/performance.md shows the crossover to cuBLAS.
TILE_CONFIGS = (
    (GemmTileConfig(16, 64, 128, 4, 3, 4), GemmTileConfig(16, 128, 128, 4, 3, 2)),
    (GemmTileConfig(64, 64, 128, 4, 3, 2), GemmTileConfig(64, 128, 64, 4, 3, 2)),
    (GemmTileConfig(128, 64, 64, 4, 3, 3), GemmTileConfig(128, 64, 128, 4, 3, 2)),
)
CROSSOVER_TOKENS = TILE_CONFIGS[-1][0].tokens


class TritonGemms:
    def __init__(
        self,
        spec: MatrixSpec,
        part_rows: Sequence[int],
        device: torch.device,
        dtype: torch.dtype,
        eight_bit: EightBit | None,
    ) -> None:
        self._dtype = dtype
        narrow = tensor_cores_take(dtype, device)
        self._fused = [
            [LowBitGemm(spec, device, pair[backward], backward) for pair in TILE_CONFIGS if narrow]
            for backward in (False, True)
        ]
        fp8 = eight_bit == "fp8" and narrow and fits_fp8(spec)
        self._fp8 = [Fp8Gemm(spec, device, backward) for backward in (False, True) if fp8]
        int8 = eight_bit == "int8" and narrow and fits_int8(spec)
        self._int8 = Int8Matrix(spec, part_rows, device, dtype) if int8 else None
        self._plain = Dequantize(spec, device)
        tiled = narrow and 0 < spec.lora_rank <= LARGEST_TILED_RANK
        self._folded = Dequantize(spec, device, part_rows) if tiled and not (fp8 or int8) else None
        self._expands = tiled and int8
        # Folding costs time for each weight, and LoRA's own GEMMs for each activation: about 8 times more.
        self._fold_above = max(spec.weight_count // (8 * (spec.rows + spec.columns)), CROSSOVER_TOKENS)
        kernels = (*self._fused[0], *self._fused[1], *self._fp8, self._plain, self._folded)
        with compiling_together():
            for kernel in filter(None, kernels):
                kernel.compile(dtype)
            if self._int8:
                self._int8.compile()

    def folds(self, tokens: int) -> bool:
        """Whether `multiply` takes LoRA's factors at this token count."""
        return self._folded is not None and tokens > self._fold_above

    def expands(self, tokens: int) -> bool:
        """Whether `multiply` takes an `Expansion` at this token count."""
        return self._expands and tokens > CROSSOVER_TOKENS

    def multiply(
        self,
        x: Tensor,
        packed: Tensor,
        backward: bool,
        factors: LoraFactors | None,
        expansion: Expansion | None,
        held: Held | None,
    ) -> Tensor:
        """x Wᵀ, or x W for backward, where W is Q, or Q + sBA given `factors` or `expansion`."""
        tokens = x.shape[0]
        if 0 < tokens <= CROSSOVER_TOKENS:
            for fused in self._fused[backward]:
                if tokens <= fused.config.tokens:
                    return fused(x, packed)
        if self._fp8 and tokens:
            return self._fp8[backward](x, packed)
        if self._int8 and tokens:
            return self._int8(x, packed, backward, expansion)
        weight = held.pop(self, None) if held else None
        if weight is None:
            weight = (self._folded if factors and self._folded else self._plain)(packed, self._dtype, factors)
        if held is not None and not backward:
            held[self] = weight
        return torch.mm(x, weight) if backward else torch.nn.functional.linear(x, weight)
