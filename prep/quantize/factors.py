"""How a low-rank fit is shared between A and B. The product is fixed, but the sharing steers training."""

import torch
from torch import Tensor

from prep.format.layout import MatrixSpec
from prep.quantize.lowrank import LowRank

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
