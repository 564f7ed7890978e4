"""The best rank-r fit of a matrix in the metric H, by subspace iteration.

With H = RRᵀ this is the truncated SVD of MR with R undone (as in QERA and CLoQ). Its left singular
vectors U are the eigenvectors of M H Mᵀ and the fit is U Uᵀ M, so R itself is never needed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from prep.quantize.metric import Metric, weighted


@dataclass(frozen=True)
class LowRank:
    """The product `left @ right`, strongest direction first."""

    left: Tensor  # [batch, rows, r]: orthogonal columns, whose lengths are the singular values
    right: Tensor  # [batch, r, columns]: orthonormal rows under H


def fit_low_rank(
    matrix: Tensor,
    lora_rank: int,
    metric: Metric | None,
    steps: int,
    generator: torch.Generator,
    start: Tensor | None = None,
) -> LowRank:
    """Fit `matrix` [batch, rows, columns]. The result is no worse than any fit whose right factor is `start`."""
    batch, rows, columns = matrix.shape
    width = lora_rank + max(lora_rank, 48)
    if 2 * width >= min(rows, columns):
        width, steps = min(rows, columns), 0  # the whole range: the fit is exact
    probes = torch.randn(batch, width, columns, generator=generator).to(matrix.device)
    if start is not None:
        probes[:, :lora_rank] = start

    def widen(directions: Tensor) -> Tensor:
        return torch.linalg.qr(matrix @ weighted(directions, metric).mT).Q

    basis = widen(probes)
    for _ in range(steps):
        basis = widen(basis.mT @ matrix)
    reduced = basis.mT @ matrix
    gram = weighted(reduced, metric).double() @ reduced.double().mT
    squares, vectors = (part[..., -lora_rank:].flip(-1) for part in torch.linalg.eigh(gram))
    # A matrix of lower rank leaves directions over. They get a random row, or they could never learn.
    used = (squares > 1e-13 * squares[:, :1]).logical_and(squares > 1e-40).unsqueeze(-1)
    right = torch.where(used, vectors.mT.float() @ reduced, probes[:, -lora_rank:])
    lengths = (weighted(right, metric).double() * right).sum(-1, keepdim=True).sqrt().float()
    return LowRank(basis @ vectors.float() * (lengths * used).mT, right / lengths)
