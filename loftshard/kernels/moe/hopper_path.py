"""The grouped GEMMs on Hopper: the fused kernel for the codes, and Triton's for LoRA's small ones."""

from typing import Any

import torch
from torch import Tensor

from loftshard.format.layout import MatrixSpec
from loftshard.kernels import hopper
from loftshard.kernels.hopper.config import FEW_TOKENS, MANY_PAIRS
from loftshard.kernels.hopper.gemm import FusedGemm
from loftshard.kernels.moe.routing import Addend, Routing
from loftshard.kernels.moe.triton_path import GroupedGemms

_FEW_PAIRS = 40  # for each expert, on average


class HopperGroupedGemms(GroupedGemms):
    def __init__(self, spec: MatrixSpec, device: torch.device, dtype: torch.dtype) -> None:
        self._fused = [
            [FusedGemm(spec, [spec.rows], device, tiles, backward) for tiles in (FEW_TOKENS, MANY_PAIRS)]
            for backward in (False, True)
        ]
        super().__init__(spec, device, dtype)

    def multiply_packed(
        self,
        x: Tensor,
        packed: Tensor,
        backward: bool,
        routing: Routing,
        addend: Addend | None,
        by_token: bool = False,
    ) -> Tensor:
        kernel = self._fused[backward][routing.pairs > _FEW_PAIRS * self._experts]
        inside = addend if hopper.takes_lora(self.spec) else None
        assert inside is None or (inside[1].mT if backward else inside[1]).is_contiguous()
        y = kernel(x.index_select(0, routing.tokens) if by_token else x, packed, inside, routing.bounds)
        return y.add_(self.multiply(*addend, routing)) if addend and not inside else y

    def _shrink(
        self, x: Tensor, factor: Tensor, routing: Routing, by_token: bool
    ) -> tuple[Tensor, Tensor, bool]:
        """TMA cannot gather rows, and a gather by `cp.async` makes the GEMM a third slower. So this copies them."""
        if not by_token:
            return super()._shrink(x, factor, routing, by_token)
        spread = x.new_empty((routing.pairs, x.shape[1]))
        kernel = self._dense(*factor.shape[1:], not factor.is_contiguous(), 0, True)
        return spread, kernel(x, factor, routing, (spread, spread), by_token), False

    def _packed_kernels(self) -> list[Any]:
        return []
