"""Any `AttentionKernel`, with runs of tokens that also see the later ones of their run, as an image's do in Gemma.

Seeing only later tokens is causal attention over the run in reverse, with each key one token after its query. So a
second kernel computes that, and the two softmaxes are merged by their logsumexps. Each kernel's own backward is
exact when it is given the merged output and logsumexp.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from loftshard.kernels.attention import AttentionKernel


def later_pairs(runs: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor]:
    """The tokens that have a later one in their run, with each run reversed; and the `cu_seqlens` of those."""
    own = [range(end - 2, start - 1, -1) for start, end in runs if end - start > 1]
    queries = torch.tensor([token for run in own for token in run], dtype=torch.int64)
    return queries, torch.tensor([0, *accumulate(map(len, own))], dtype=torch.int32)


@dataclass(frozen=True)
class BothWays:
    causal: AttentionKernel
    later: AttentionKernel  # over the `cu_seqlens` of `later_pairs`, with a logsumexp of one run
    queries: Tensor
    keys: Tensor

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, logsumexp = self.causal.forward(query, key, value)
        more, (of_later,) = self.later.forward(*self._gathered(query, key, value))
        by_head = _by_head(logsumexp)
        whole = torch.logaddexp(by_head.index_select(1, self.queries), of_later)
        share = (of_later - whole).exp_().T[..., None]
        merged = output.index_select(0, self.queries).to(share.dtype).lerp_(more.to(share.dtype), share)
        by_head = by_head.index_copy(1, self.queries, whole)
        return (
            output.index_copy_(0, self.queries, merged.to(output.dtype)),
            by_head.unflatten(1, (len(logsumexp), -1)).transpose(0, 1).contiguous(),
        )

    def backward(
        self, d_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor
    ) -> Sequence[Tensor]:
        gradients = self.causal.backward(d_output, query, key, value, output, logsumexp)
        more = self.later.backward(
            d_output.index_select(0, self.queries),
            *self._gathered(query, key, value),
            output.index_select(0, self.queries),
            _by_head(logsumexp).index_select(1, self.queries)[None],
        )
        places = (self.queries, self.keys, self.keys)  # None repeats, so the sums have no order.
        return [
            each.index_add_(0, own, added) for each, own, added in zip(gradients, places, more, strict=True)
        ]

    def _gathered(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return (
            query.index_select(0, self.queries),
            key.index_select(0, self.keys),
            value.index_select(0, self.keys),
        )


def _by_head(logsumexp: Tensor) -> Tensor:
    return logsumexp.transpose(0, 1).flatten(1)
