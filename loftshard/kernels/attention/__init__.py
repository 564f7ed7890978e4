"""Causal attention over packed examples, or over a prefix tree. Every kernel here is an `AttentionKernel`."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

# From the gradient of attention's output to those of query, key and value.
Gradients = Callable[[Tensor], Sequence[Tensor]]


class AttentionKernel(Protocol):
    """One call. Tensors are [tokens, heads, width], with fewer heads for key and value if they are grouped."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the scores' float32 logsumexp as [runs, heads, tokens // runs]."""

    def backward(
        self, d_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor
    ) -> Sequence[Tensor]:
        """The gradients of query, key and value."""
