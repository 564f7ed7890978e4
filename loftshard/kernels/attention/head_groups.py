"""Any `AttentionKernel`, on a few heads at a time.

A kernel's backward takes scratch space of several times the queries' size: a float32 sum of their gradient, and a
gradient of keys and values for every query head. This divides that by the number of groups.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from loftshard.kernels.attention import AttentionKernel


@dataclass(frozen=True)
class ByHeadGroups:
    kernel: AttentionKernel
    groups: int  # a divisor of the number of key heads

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, logsumexps = query.new_empty((*query.shape[:2], value.shape[2])), []
        for place, qkv in zip(output.chunk(self.groups, 1), self._split(query, key, value), strict=True):
            own, logsumexp = self.kernel.forward(*qkv)
            place.copy_(own)
            logsumexps.append(logsumexp)
        return output, torch.cat(logsumexps, 1)

    def backward(
        self, d_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor
    ) -> Sequence[Tensor]:
        gradients = [part.new_empty(part.shape) for part in (query, key, value)]
        for group, tensors in enumerate(self._split(d_output, query, key, value, output, logsumexp)):
            places = [gradient.chunk(self.groups, 1)[group] for gradient in gradients]
            for place, own in zip(places, self.kernel.backward(*tensors), strict=True):
                place.copy_(own)
        return gradients

    def _split(self, *tensors: Tensor) -> Iterator[list[Tensor]]:
        """Contiguous, so that the offsets within a library's kernel stay small too."""
        for group in range(self.groups):
            yield [tensor.chunk(self.groups, 1)[group].contiguous() for tensor in tensors]
