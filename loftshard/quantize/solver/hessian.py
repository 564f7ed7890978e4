"""The Hessian H = XᵀX of a linear layer with inputs X, and the proxy loss that quantization minimizes.

An error E in the weights changes the outputs by ‖XEᵀ‖² = trace(E H Eᵀ). Where a function takes None for the
Hessian, H is the identity, and the proxy loss is the squared error in the weights.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# H is estimated from few tokens, and from other text than the model will see. So it is damped towards
# the identity, the more so the fewer tokens there are for each channel. The median sets the size of the
# damping, because outlier channels can be a million times the rest and would swamp a mean.
_OWN_DAMPING = 0.01
_BASE_DAMPING = 0.05
_DAMPING_PER_CHANNEL_PER_TOKEN = 1.0


@dataclass(frozen=True)
class Hessian:
    """A positive definite H [batch, columns, columns] with a mean diagonal of 1."""

    matrix: Tensor
    damping: Tensor  # [batch, columns]: the part of the diagonal that was added
    divisor: Tensor  # [batch]: what the damped XᵀX was divided by

    @property
    def diagonal(self) -> Tensor:
        return self.matrix.diagonal(dim1=-2, dim2=-1)


def damped_hessian(xtx: Tensor, tokens: Tensor) -> Hessian:
    """Damp XᵀX [batch, columns, columns], in place. Where no token was seen, H is the identity."""
    diagonal = xtx.diagonal(dim1=-2, dim2=-1)
    # Dead channels are left out of the median: behind a ReLU they can be the majority.
    typical = diagonal.masked_fill(diagonal == 0, torch.nan).nanquantile(0.5, dim=-1).nan_to_num(1.0)
    share = _BASE_DAMPING + _DAMPING_PER_CHANNEL_PER_TOKEN * xtx.shape[-1] / tokens.clamp(min=1)
    damping = _OWN_DAMPING * diagonal + (share * typical).unsqueeze(-1)
    diagonal += damping
    divisor = diagonal.mean(-1)
    return Hessian(xtx.div_(divisor[:, None, None]), damping / divisor[:, None], divisor)


def times_hessian(rows: Tensor, hessian: Hessian | None) -> Tensor:
    """rows @ H."""
    return rows if hessian is None else rows @ hessian.matrix


def proxy_loss(error: Tensor, hessian: Hessian | None) -> Tensor:
    """trace(E H Eᵀ) for each matrix of a batch, in float64."""
    pieces = error.split(max(1, 2**25 // (len(error) * error.shape[-1])), dim=1)
    return torch.stack(
        [(times_hessian(piece, hessian) * piece).sum((1, 2)).double() for piece in pieces]
    ).sum(0)


def cholesky(build: Callable[[], Tensor], boost: Tensor) -> Tensor:
    """The lower factor of `build()` + diag(boost). Where rounding leaves that indefinite, the boost grows."""
    for _ in range(12):
        matrix = build()
        matrix.diagonal(dim1=-2, dim2=-1).add_(boost)
        factor, failures = torch.linalg.cholesky_ex(matrix)
        if not failures.any():
            return factor
        del matrix, factor
        boost = torch.where(failures.unsqueeze(-1) > 0, boost * 10, boost)
    raise FloatingPointError("the Hessian is not finite")
