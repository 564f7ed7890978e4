"""MoE routing: the permutation that groups tokens by expert, and its inverse.

A token that is sent to k experts makes k pairs. The pairs are sorted by expert, so each expert multiplies
one run of rows. No shape depends on the routing, and on a GPU it needs no host sync.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from loftshard.kernels.dispatch import triton_runs_on

# LoRA's expand GEMM, to add to a grouped GEMM: its input [pairs, lora_rank] and its [experts, outputs, lora_rank].
Addend = tuple[Tensor, Tensor]


class Routing:
    """The sorted pairs of `chosen` [tokens, k], which holds each token's experts.

    An index past the last expert is sorted with the last. Each row has its pair's flat index in `order`, and its
    token in `tokens`. `places` [tokens, k] has each pair's row. Expert e has the rows from bounds[e] to bounds[e + 1].
    """

    def __init__(self, chosen: Tensor, experts: int, in_pytorch: bool = False) -> None:
        self.chosen, self.pairs, self._last = chosen.contiguous(), chosen.numel(), experts - 1
        if triton_runs_on(chosen.device) and not in_pytorch:
            from loftshard.kernels.moe.permute import sort_pairs

            self.order, self.tokens, self.places, self.bounds = sort_pairs(self.chosen, experts)
        else:
            self.order = chosen.flatten().clamp(max=self._last).argsort(stable=True)
            self.tokens, self.places = self.order // chosen.shape[1], self.order.argsort().view(chosen.shape)
            self.bounds = torch.searchsorted(self.experts, torch.arange(experts + 1, device=chosen.device))
            # As the kernels take them, which a model may still hold after Triton is set aside.
            self.order, self.tokens, self.places, self.bounds = (
                each.int() for each in (self.order, self.tokens, self.places, self.bounds)
            )

    @cached_property
    def experts(self) -> Tensor:
        """Each row's expert."""
        return self.chosen.flatten().index_select(0, self.order).clamp_(max=self._last)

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
