"""LoftQ (arXiv 2310.08659, Algorithm 1): find low-bit Q and rank-r BA such that Q + BA is close to W.

With no Hessian it is the paper's algorithm: RTN, then a plain SVD. With one, both steps lower the proxy loss
instead: GPTQ, then an SVD whitened by the Hessian. The adapter is initialized in one of two ways:

- Residual init, as in the paper. Q is close to W by itself and BA corrects its error, so training may rewrite
  BA freely.
- Principal-subspace init, as in PiSSA. BA also holds the directions that give most of W's output, which leaves
  less error. It needs a Hessian.

Every function takes a batch of float32 matrices [batch, rows, columns]: one, or some experts of an MoE layer.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from loftshard.format.layout import MatrixSpec
from loftshard.format.matrix import PackedMatrix
from loftshard.quantize.solver.gptq import gptq
from loftshard.quantize.solver.hessian import Hessian, proxy_loss
from loftshard.quantize.solver.lowrank import LowRank, truncated_svd
from loftshard.quantize.solver.rtn import Quantized, round_to_nearest

# Steps of subspace iteration. RTN's error is nearly white, and its flat spectrum needs many to reach 99% of the
# exact SVD's gain. The Hessian makes it steeper. Principal-subspace init makes it steep, and has a warm start.
_RTN_SVD_STEPS = 20
_RESIDUAL_SVD_STEPS = 6
_PRINCIPAL_SVD_STEPS = 3
_MAX_WEIGHT_ERROR = 3  # times RTN's


@dataclass(frozen=True)
class Iterate:
    packed: PackedMatrix  # Q
    low_rank: LowRank | None  # BA; None at rank 0
    loss: Tensor  # [batch]: the proxy loss of W − Q − BA


def loftq(
    weight: Tensor,
    spec: MatrixSpec,
    hessian: Hessian | None,
    iters: int,
    generator: torch.Generator,
    principal_init: bool = False,
) -> Iterate:
    """Alternate between quantization and SVD `iters` times, and return the best iterate."""
    principal_init = principal_init and hessian is not None and spec.lora_rank > 0
    residual_steps = _RTN_SVD_STEPS if hessian is None else _RESIDUAL_SVD_STEPS
    steps = _PRINCIPAL_SVD_STEPS if principal_init else residual_steps

    # BA ← 0, or SVD(W)
    low_rank = truncated_svd(weight, spec.lora_rank, hessian, steps, generator) if principal_init else None
    best = None
    for _ in range(iters if spec.lora_rank else 1):
        # Q ← quantize(W − BA)
        subspace = low_rank.right if principal_init and low_rank else None
        if hessian is None:
            quantized = _rtn(_minus(weight, low_rank), spec)
        elif subspace is None:
            quantized = _gptq_with_outlier_guard(_minus(weight, low_rank), spec, hessian)
        else:  # Along the rows of A, B undoes any error: Q need not hold W there, and GPTQ may push errors there.
            quantized = gptq(_project_out(weight, subspace), spec, hessian, free=subspace)
        packed, residual = quantized.packed, weight - quantized.values
        del quantized  # Like the residual, it is a float32 copy of the matrix.

        # BA ← SVD(W − Q)
        if spec.lora_rank:
            low_rank = truncated_svd(residual, spec.lora_rank, hessian, steps, generator, warm_start=subspace)

        loss = proxy_loss(_minus(residual, low_rank), hessian)
        del residual
        if best is None or loss.sum() < best.loss.sum():
            best = Iterate(packed, low_rank, loss)
    assert best is not None
    return best


def _rtn(weight: Tensor, spec: MatrixSpec) -> Quantized:
    assert spec.codebook is not None
    return round_to_nearest(weight, spec, spec.codebook)


def _gptq_with_outlier_guard(weight: Tensor, spec: MatrixSpec, hessian: Hessian) -> Quantized:
    """An outlier channel's error can cost so much that GPTQ ruins the other weights to cancel it.

    Only then is that channel left to BA. Doing so for every matrix makes B large, and fine-tuning ends worse.
    """
    if spec.lora_rank < 2:
        return gptq(weight, spec, hessian)
    limit = _MAX_WEIGHT_ERROR**2 * proxy_loss(_rtn(weight, spec).values.sub_(weight), None)
    quantized = gptq(weight, spec, hessian)
    if not (proxy_loss(quantized.values - weight, None) > limit).any():
        return quantized
    del quantized
    return gptq(weight, spec, hessian, outliers=spec.lora_rank // 2)


def _minus(weight: Tensor, low_rank: LowRank | None) -> Tensor:
    return weight if low_rank is None else weight.baddbmm(low_rank.left, low_rank.right, alpha=-1)


def _project_out(weight: Tensor, directions: Tensor) -> Tensor:
    """The smallest matrix that differs from `weight` only along `directions`."""
    basis = torch.linalg.qr(directions.mT).Q
    return weight.baddbmm(weight @ basis, basis.mT, alpha=-1)
