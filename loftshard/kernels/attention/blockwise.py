"""Attention in plain PyTorch, a block of queries at a time, so that no score matrix or mask is ever whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from loftshard.data.prefix_tree import PrefixTree

BLOCK = 256


@dataclass(frozen=True)
class BlockwiseAttention:
    lengths: tuple[int, ...]
    window: int | None
    scale: float
    softcap: float | None
    tree: PrefixTree | None = None

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output = query.new_empty((*query.shape[:2], value.shape[2]))
        q, k, v = _grouped(key.shape[1], query, key, value)
        logsumexp = q.new_empty(q.shape[:3])
        for own, seen in self._blocks(query.device):
            scores, _ = self._scores(q, k, own, seen)
            logsumexp[..., own] = scores.logsumexp(-1)
            output[own] = _by_token(scores.softmax(-1) @ v[:, :, seen])
        return output, logsumexp.flatten(0, 1)[None]

    def backward(
        self, d_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor
    ) -> Sequence[Tensor]:
        d_out, q, k, v, out = _grouped(key.shape[1], d_output, query, key, value, output)
        dq, dk, dv = map(torch.zeros_like, (q, k, v))
        delta, logsumexp = (d_out * out).sum(-1, keepdim=True), logsumexp.view(*q.shape[:3], 1)
        for own, seen in self._blocks(query.device):
            scores, slope = self._scores(q, k, own, seen)
            weights = (scores - logsumexp[:, :, own]).exp()
            d_scores = weights * (d_out[:, :, own] @ v[:, :, seen].mT - delta[:, :, own]) * slope
            dq[:, :, own] = d_scores @ k[:, :, seen]
            dk[:, :, seen] += (d_scores.mT @ q[:, :, own]).sum(1, keepdim=True)
            dv[:, :, seen] += (weights.mT @ d_out[:, :, own]).sum(1, keepdim=True)
        return [_by_token(gradient).to(query.dtype) for gradient in (dq, dk, dv)]

    def _blocks(self, device: torch.device) -> Iterator[tuple[slice, slice | Tensor]]:
        """Each block's queries, and the keys that any of them sees. Those end with the block's own."""
        if self.tree:
            for node, path in self.tree.paths():
                for first in range(node.start, node.stop, BLOCK):
                    end, depth = min(first + BLOCK, node.stop), len(path) - (node.stop - first)
                    seen = path[max(depth + 1 - (self.window or len(path)), 0) : depth + end - first]
                    yield slice(first, end), torch.tensor(seen, device=device)
            return
        for start, stop in pairwise(accumulate(self.lengths, initial=0)):
            for first in range(start, stop, BLOCK):
                end = min(first + BLOCK, stop)
                yield slice(first, end), slice(max(start, first + 1 - (self.window or stop)), end)

    def _scores(
        self, q: Tensor, k: Tensor, own: slice, seen: slice | Tensor
    ) -> tuple[Tensor, Tensor | float]:
        """A block's masked scores, and their derivative by the dot products."""
        scores, slope = q[:, :, own] @ k[:, :, seen].mT * self.scale, self.scale
        if self.softcap is not None:
            squashed = torch.tanh(scores / self.softcap)
            scores, slope = squashed * self.softcap, (1 - squashed**2) * self.scale  # type: ignore[assignment]
        diagonal = scores.shape[3] - scores.shape[2]
        visible = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril(diagonal)
        visible = visible.triu(diagonal + 1 - self.window) if self.window else visible
        return scores.masked_fill(~visible, -torch.inf), slope


def _grouped(groups: int, *tensors: Tensor) -> list[Tensor]:
    """[tokens, heads, width] -> [groups, heads of a group, tokens, width], in at least float32."""
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)
    return [tensor.transpose(0, 1).unflatten(0, (groups, -1)).to(dtype) for tensor in tensors]


def _by_token(grouped: Tensor) -> Tensor:
    return grouped.flatten(0, 1).transpose(0, 1)
