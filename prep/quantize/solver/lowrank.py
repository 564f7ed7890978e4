"""The best rank-r fit of a matrix in the metric H, by subspace iteration.

With H = RRᵀ this is the truncated SVD of MR with R undone (as in QERA and CLoQ). Its left singular
vectors U are the eigenvectors of M H Mᵀ and the fit is U Uᵀ M, so R itself is never needed.

How a low-rank fit is shared between A and B. The product is fixed, but the sharing steers training.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from prep.format.layout import MatrixSpec
from prep.quantize.solver.hessian import Hessian, weighted


@dataclass(frozen=True)
class LowRank:
    """The product `left @ right`, strongest direction first."""

    left: Tensor  # [batch, rows, r]: orthogonal columns, whose lengths are the singular values
    right: Tensor  # [batch, r, columns]: orthonormal rows under H


def fit_low_rank(
    matrix: Tensor,
    lora_rank: int,
    metric: Hessian | None,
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


Factors = tuple[Tensor, Tensor]  # A [batch, r, columns] and B [batch, rows, r], with LoRA's scale at 1

# Where B holds a real part of W, each step of A moves the outputs far. A longer A and a shorter B even that out:
# in benchmarks/quality_finetune.py, at 4 bits, 6 ended 0.01 lower than 2.
_SHARING_A_LENGTH = 6.0


def even_factors(fit: LowRank) -> Factors:
    """As in the paper: each factor takes the root of the singular values."""
    strengths = fit.left.norm(dim=1, keepdim=True)
    roots = torch.where(strengths == 0, 1.0, strengths.sqrt())
    return fit.right * roots.mT, fit.left / roots


def whitened_factors(fit: LowRank, shares_weight: bool) -> Factors:
    """A's outputs are uncorrelated and of one size, so that every column of B learns at the same rate."""
    length = _SHARING_A_LENGTH if shares_weight else 1.0
    return fit.right * length, fit.left / length


def fresh_factors(spec: MatrixSpec, batch: int, generator: torch.Generator) -> Factors:
    """Ordinary LoRA, as PEFT starts it: A uniform within ±1/√columns, and B zero."""
    a = torch.rand(batch, spec.lora_rank, spec.columns, generator=generator)
    return (2 * a - 1) * spec.columns**-0.5, torch.zeros(batch, spec.rows, spec.lora_rank)


def coarsened(b: Tensor) -> Tensor:
    """B rounded to 16 significant bits, which dividing by LoRA's scale and multiplying again cannot change.

    Later layers are calibrated through this one, where a difference in the last bit would alter their codes.
    """
    return ((b.contiguous().view(torch.int32) + 128) & -256).view(torch.float32)
