"""The product with one frozen matrix on a card: which kernel serves which token count.

Every kernel that any token count could need is compiled at the start, so none is compiled in mid-run.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from prep.format.layout import MatrixSpec
from train.kernels.dequantize import LARGEST_FOLDED_RANK, Dequantize
from train.kernels.dispatch import tensor_cores_take
from train.kernels.fp8 import Fp8Matmul, fits_fp8
from train.kernels.launch import compiling_together
from train.kernels.matmul import FusedMatmul, Tiling

# The most tokens that each tiling serves, forward and backward. Above the last, dequantizing for cuBLAS wins.
# Chosen on an H100 by `benchmarks/kernels_sweep.py`.
TILINGS = (
    (16, Tiling(16, 64, 128, 4, 3, 4), Tiling(16, 128, 64, 4, 3, 4)),
    (64, Tiling(64, 64, 128, 4, 3, 3), Tiling(64, 128, 64, 4, 3, 2)),
    (256, Tiling(128, 128, 64, 8, 3, 2), Tiling(128, 128, 64, 4, 3, 2)),
)


class TritonProduct:
    def __init__(
        self, spec: MatrixSpec, part_rows: Sequence[int], device: torch.device, dtype: torch.dtype, fp8: bool
    ) -> None:
        self._dtype = dtype
        narrow = tensor_cores_take(dtype, device)
        self._fused = [
            (most, (FusedMatmul(spec, device, forward, False), FusedMatmul(spec, device, backward, True)))
            for most, forward, backward in (TILINGS if narrow else ())
        ]
        self._crossover = self._fused[-1][0] if self._fused else 0
        fp8 = fp8 and narrow and fits_fp8(spec)
        self._fp8 = [Fp8Matmul(spec, device, backward) for backward in (False, True) if fp8]
        self._plain = Dequantize(spec, device)
        foldable = narrow and not fp8 and 0 < spec.lora_rank <= LARGEST_FOLDED_RANK
        self._folded = Dequantize(spec, device, part_rows) if foldable else None
        with compiling_together():
            fused = [kernel for _, pair in self._fused for kernel in pair]
            for kernel in (*fused, *self._fp8, self._plain, self._folded):
                if kernel is not None:
                    kernel.compile(dtype)

    def folds(self, tokens: int) -> bool:
        """Whether `multiply` takes LoRA's factors at this token count."""
        return self._folded is not None and tokens > self._crossover

    def multiply(
        self, x: Tensor, packed: Tensor, backward: bool, factors: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """x Wᵀ, or x W for backward, where W is Q, or Q + sBA given `factors`."""
        tokens = x.shape[0]
        if 0 < tokens <= self._crossover:
            for most, pair in self._fused:
                if tokens <= most:
                    return pair[backward](x, packed)
        if self._fp8 and tokens:
            return self._fp8[backward](x, packed)
        weight = (self._folded if factors and self._folded else self._plain)(packed, self._dtype, factors)
        return torch.mm(x, weight) if backward else torch.nn.functional.linear(x, weight)
