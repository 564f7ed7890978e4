"""The GEMMs of one matrix on Hopper: the fused kernel at every token count, with LoRA inside it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from loftshard.format.layout import MatrixSpec
from loftshard.kernels import hopper
from loftshard.kernels.hopper.config import FEW_TOKENS, MANY_TOKENS
from loftshard.kernels.hopper.gemm import FusedGemm
from loftshard.kernels.linear.operands import Expansion, Held, LoraFactors


class HopperGemms:
    """It has the methods of `TritonGemms`."""

    def __init__(self, spec: MatrixSpec, part_rows: Sequence[int], device: torch.device) -> None:
        self._expands = hopper.takes_lora(spec)
        self._kernels = [
            [FusedGemm(spec, part_rows, device, tiles, backward) for tiles in (FEW_TOKENS, MANY_TOKENS)]
            for backward in (False, True)
        ]

    def folds(self, tokens: int) -> bool:
        return False

    def expands(self, tokens: int) -> bool:
        return self._expands

    def multiply(
        self,
        x: Tensor,
        packed: Tensor,
        backward: bool,
        factors: LoraFactors | None,
        expansion: Expansion | None,
        held: Held | None,
    ) -> Tensor:
        return self._kernels[backward][x.shape[0] > FEW_TOKENS.sizes[-1]](x, packed, expansion)
