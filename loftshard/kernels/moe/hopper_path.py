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
        self._fused = {
            (many, backward, by_token): FusedGemm(spec, [spec.rows], device, tiles, backward, by_token)
            for many, tiles in enumerate((FEW_TOKENS, MANY_PAIRS))
            for backward in (False, True)
            for by_token in (False, True)
        }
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
        kernel = self._fused[routing.pairs > _FEW_PAIRS * self._experts, backward, by_token]
        inside = addend if hopper.takes_lora(self.spec) else None
        y = kernel(x, packed, inside, routing.bounds, routing.tokens if by_token else None)
        return y.add_(self.multiply(*addend, routing)) if addend and not inside else y

    def _packed_kernels(self) -> list[Any]:
        return []
