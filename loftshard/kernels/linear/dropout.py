"""LoRA dropout for a `Projection`. It spares the init B₀A₀, for the reason that `loftshard.model.layer` gives:

    y = x (Q + s B₀A₀)ᵀ + s · dropout(x) (BA − B₀A₀)ᵀ

The first term is the projection with the init as its factors. The second is LoRA of twice the rank, [A; A₀]
and [B, −B₀], whose GEMMs make dropout's masks from a seed as they go.
"""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from loftshard.kernels.linear.operands import LoraFactors
from loftshard.kernels.linear.projection import Projection, lora_gemms_for


class DroppedUpdate:
    """The second term."""

    def __init__(self, projection: Projection, device: torch.device, dtype: torch.dtype, rate: float) -> None:
        spec, self._parts = projection.spec, len(projection.part_rows)
        self._lora_rank, doubled = spec.lora_rank, replace(spec, lora_rank=2 * spec.lora_rank)
        self.gemms = lora_gemms_for(doubled, projection.part_rows, device, dtype, rate)

    def factors(self, now: LoraFactors, init: LoraFactors) -> LoraFactors:
        a = torch.cat([now[0].view(self._parts, -1), init[0].view(self._parts, -1)], 1)
        return a.view(-1, now[0].shape[1]), torch.cat([now[1], -init[1]], 1)

    def write_gradients(
        self, x: Tensor, dy: Tensor, xa: Tensor, dyb: Tensor, out: LoraFactors, seed: int
    ) -> None:
        """Write dA and dB to `out`. The init's halves are left out."""
        da = x.new_empty((self._parts, 2, self._lora_rank * x.shape[1]))
        db = x.new_empty((dy.shape[1], 2 * self._lora_rank))
        self.gemms.write_gradients(x, dy, xa, dyb, da.view(-1, x.shape[1]), db, seed)
        out[0].view(self._parts, -1).copy_(da[:, 0])
        out[1].copy_(db[:, : self._lora_rank])


dropped_update = cache(DroppedUpdate)
