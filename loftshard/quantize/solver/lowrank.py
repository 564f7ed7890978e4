"""The best rank-r approximation of a matrix M under the proxy loss, and its split into LoRA's A and B.

With the Hessian H = RRᵀ it is the truncated SVD of MR with R undone (as in QERA and CLoQ). Its left singular
vectors U are the eigenvectors of M H Mᵀ and the approximation is U Uᵀ M, so R itself is never needed.

The split leaves the product BA unchanged, but it steers training.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from loftshard.format.layout import MatrixSpec
from loftshard.quantize.solver.hessian import Hessian, times_hessian

LoraAB = tuple[Tensor, Tensor]  # A [batch, r, columns] and B [batch, rows, r]

# Under principal-subspace init B holds a real part of W, so each step of A moves the outputs far. A longer A and a
# shorter B even that out: in benchmarks/quality/finetune.py, at 4 bits, 6 gave a loss 0.01 lower than 2.
_PRINCIPAL_A_LENGTH = 6.0


@dataclass(frozen=True)
class LowRank:
    """The product `left @ right`, strongest direction first."""

    left: Tensor  # [batch, rows, r]: orthogonal columns, whose lengths are the singular values
    right: Tensor  # [batch, r, columns]: orthonormal rows under H


def truncated_svd(
    matrix: Tensor,
    lora_rank: int,
    hessian: Hessian | None,
    steps: int,
    generator: torch.Generator,
    warm_start: Tensor | None = None,
) -> LowRank:
    """Approximate `matrix` [batch, rows, columns] by `steps` steps of randomized subspace iteration.

    The result is no worse than any product whose right factor is `warm_start`.
    """
    batch, rows, columns = matrix.shape
    width = lora_rank + max(lora_rank, 48)
    if 2 * width >= min(rows, columns):
        width, steps = min(rows, columns), 0  # the whole range: the SVD is exact
    probes = torch.randn(batch, width, columns, generator=generator).to(matrix.device)
    if warm_start is not None:
        probes[:, :lora_rank] = warm_start

    def widen(directions: Tensor) -> Tensor:
        return torch.linalg.qr(matrix @ times_hessian(directions, hessian).mT).Q

    basis = widen(probes)
    for _ in range(steps):
        basis = widen(basis.mT @ matrix)
    reduced = basis.mT @ matrix
    gram = times_hessian(reduced, hessian).double() @ reduced.double().mT
    squares, vectors = (part[..., -lora_rank:].flip(-1) for part in torch.linalg.eigh(gram))
    # A matrix of lower rank leaves directions over. They get a random row, or they could never learn.
    used = (squares > 1e-13 * squares[:, :1]).logical_and(squares > 1e-40).unsqueeze(-1)
    right = torch.where(used, vectors.mT.float() @ reduced, probes[:, -lora_rank:])
    lengths = (times_hessian(right, hessian).double() * right).sum(-1, keepdim=True).sqrt().float()
    return LowRank(basis @ vectors.float() * (lengths * used).mT, right / lengths)


def balanced_factors(low_rank: LowRank) -> LoraAB:
    """As in the LoftQ paper: each factor takes the square root of the singular values."""
    singular_values = low_rank.left.norm(dim=1, keepdim=True)
    roots = torch.where(singular_values == 0, 1.0, singular_values.sqrt())
    return low_rank.right * roots.mT, low_rank.left / roots


def whitened_factors(low_rank: LowRank, principal_init: bool) -> LoraAB:
    """A's outputs are uncorrelated and of one size, so that every column of B learns at the same rate."""
    length = _PRINCIPAL_A_LENGTH if principal_init else 1.0
    return low_rank.right * length, low_rank.left / length


def default_lora_init(spec: MatrixSpec, batch: int, generator: torch.Generator) -> LoraAB:
    """Ordinary LoRA, as PEFT initializes it: A uniform within ±1/√columns, and B zero."""
    a = torch.rand(batch, spec.lora_rank, spec.columns, generator=generator)
    return (2 * a - 1) * spec.columns**-0.5, torch.zeros(batch, spec.rows, spec.lora_rank)


def coarsened(b: Tensor) -> Tensor:
    """B rounded to 16 significant bits, which dividing by LoRA's scale and multiplying again cannot change.

    Later layers are calibrated through this one, where a difference in the last bit would alter their codes.
    """
    return ((b.contiguous().view(torch.int32) + 128) & -256).view(torch.float32)
