"""MoE routing: the permutation that groups tokens by expert, and its inverse.

A token that is sent to k experts makes k pairs. The pairs are sorted by expert, so each expert multiplies
one run of rows. No shape depends on the routing, and on a GPU it needs no host sync.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

# LoRA's expand GEMM, to add to a grouped GEMM: its input [pairs, lora_rank] and its [experts, outputs, lora_rank].
Addend = tuple[Tensor, Tensor]


class Routing:
    """The sorted pairs of `chosen` [tokens, k], which holds each token's experts."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        self.experts, self.order = chosen.flatten().sort(stable=True)
        self.tokens = self.order // chosen.shape[1]
        every = torch.arange(max(chosen.numel(), experts + 1), device=chosen.device)
        # [tokens, k]: where each pair went
        self.places = torch.empty_like(self.order).scatter_(0, self.order, every).view(chosen.shape)
        # int32 [experts + 1]: expert e has the rows from bounds[e] to bounds[e + 1]
        self.bounds = torch.searchsorted(self.experts, every[: experts + 1], out_int32=True)

    @cached_property
    def runs(self) -> list[tuple[int, slice]]:
        """Each expert that has pairs, with its rows. This is a host sync."""
        bounds = self.bounds.tolist()
        return [(e, slice(*bounds[e : e + 2])) for e in range(len(bounds) - 1) if bounds[e] < bounds[e + 1]]

    def spread(self, x: Tensor) -> Tensor:
        """[tokens, width] -> [pairs, width]."""
        return _Permute.apply(x, self, True)

    def collect(self, rows: Tensor) -> Tensor:
        """[pairs, width] -> [tokens, width], the sum of each token's rows."""
        return _Permute.apply(rows, self, False)


class _Permute(torch.autograd.Function):
    """Each direction is the other's gradient. Autograd's own would add atomically, in bf16 and in any order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, routing: Routing, spreading: bool) -> Tensor:
        ctx.routing, ctx.spreading = routing, spreading
        if spreading:
            return x.index_select(0, routing.tokens)
        return x.index_select(0, routing.places.flatten()).unflatten(0, routing.places.shape).sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Permute.apply(gradient, ctx.routing, not ctx.spreading), None, None
