"""Train a few tokens' rows of a frozen embedding or head.

What training adds to those rows is a small parameter of its own, which starts at zero. It is applied outside the
table's own call. So the table stays out of the graph, gets no gradient, and is not all-gathered for backward.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class TokenRows(nn.Module):
    deltas: nn.Parameter  # [len(ids), width]

    def hold(self, ids: Sequence[int], deltas: nn.Parameter, vocab_size: int, device: torch.device) -> None:
        self.deltas, self.ids = deltas, torch.tensor(ids, device=device)
        # Each token's place in `ids`, or one past the last.
        self.places = torch.full((vocab_size,), len(ids), device=device)
        self.places[self.ids] = torch.arange(len(ids), device=device)

    def forward(self) -> Tensor:
        """A copy, since ZeRO-3 frees the parameter after this call."""
        return self.deltas.clone()

    def embedded(self, tokens: Tensor) -> Tensor:
        table = nn.functional.pad(self(), (0, 0, 0, 1))
        return nn.functional.embedding(self.places[tokens], table, padding_idx=len(self.ids))

    def logits(self, hidden: Tensor) -> Tensor:
        """What is added to the logits of `ids`."""
        return nn.functional.linear(hidden, self())


def embedding_scale(embedding: Any, dtype: torch.dtype, device: torch.device) -> float | None:
    """The number by which an embedding multiplies its rows. None if it does anything else to them."""
    if not isinstance(embedding, nn.Embedding) or len(list(embedding.parameters())) > 1:
        return None
    table = torch.tensor([[1.0], [-2.0]], dtype=dtype, device=device).repeat(1, embedding.embedding_dim)
    probe = copy.copy(embedding)
    vars(probe).update(weight=table, padding_idx=None)
    output = probe.forward(torch.arange(2, device=device))
    scale = float(output[0, 0])
    return scale if torch.equal(output, scale * table) else None


def add_to_embedding(embedding: nn.Module, rows: TokenRows, scale: float) -> None:
    """A forward hook would run before ZeRO-3's, which would then see a gradient come back to the table."""
    stock: Any = type(embedding)

    def call(self: nn.Module, tokens: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return stock.__call__(self, tokens, *args, **kwargs).add(rows.embedded(tokens), alpha=scale)

    embedding.__class__ = type(stock.__name__, (stock,), {"__call__": call})
