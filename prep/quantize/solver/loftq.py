"""LoftQ: find low-bit Q and rank-r BA with Q + BA close to W, by turns (arXiv 2310.08659, Algorithm 1).

Every function takes a batch of float32 matrices [batch, rows, columns]: one, or some experts of a stack.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from prep.format.layout import MatrixSpec
from prep.format.matrix import PackedMatrix
from prep.quantize.solver.gptq import quantize_with_feedback
from prep.quantize.solver.hessian import Hessian, energy
from prep.quantize.solver.lowrank import LowRank, fit_low_rank
from prep.quantize.solver.rtn import Quantized, round_to_nearest

# Plain rounding error is nearly white, and its flat spectrum needs many steps to reach 99% of the exact
# SVD's gain. The metric makes it steeper. Where BA holds a part of W it is steep, and then has a warm start.
_PLAIN_STEPS = 20
_CALIBRATED_STEPS = 6
_SHARING_STEPS = 3
_RUINED = 3  # times plain rounding's error in the weights


@dataclass(frozen=True)
class Iterate:
    packed: PackedMatrix
    low_rank: LowRank | None  # None at rank 0
    error: Tensor  # [batch]: ‖W − Q − BA‖² in the fit's metric


def loftq(
    weight: Tensor,
    spec: MatrixSpec,
    metric: Hessian | None,
    iters: int,
    generator: torch.Generator,
    shares_weight: bool = False,
) -> Iterate:
    """The best of `iters` rounds. With no metric it is the paper's algorithm.

    BA corrects Q's error. If it `shares_weight`, it holds W's strongest directions too, which leaves less error.
    """
    if shares_weight and metric is not None and spec.lora_rank:
        rounds = _sharing(weight, spec, metric, generator)
    else:
        rounds = _correcting(weight, spec, metric, generator)
    return min(islice(rounds, iters if spec.lora_rank else 1), key=lambda iterate: iterate.error.sum().item())


def _correcting(
    weight: Tensor, spec: MatrixSpec, metric: Hessian | None, generator: torch.Generator
) -> Iterator[Iterate]:
    assert spec.codebook is not None
    low_rank, steps = None, _PLAIN_STEPS if metric is None else _CALIBRATED_STEPS
    while True:
        if metric is None:
            quantized = round_to_nearest(_less(weight, low_rank), spec, spec.codebook)
        else:
            quantized = _guarded_feedback(_less(weight, low_rank), spec, metric)
        packed, residual = quantized.packed, weight - quantized.values
        del quantized
        if spec.lora_rank:
            low_rank = fit_low_rank(residual, spec.lora_rank, metric, steps, generator)
        error = energy(_less(residual, low_rank), metric)
        del residual
        yield Iterate(packed, low_rank, error)


def _guarded_feedback(weight: Tensor, spec: MatrixSpec, metric: Hessian) -> Quantized:
    """A massive channel's error can be worth so much that feedback ruins the other weights to cancel it.

    Then it is left to BA. That is no rule for every matrix: it makes B large, and SmolLM2 trained worse for it.
    """
    assert spec.codebook is not None
    if spec.lora_rank < 2:
        return quantize_with_feedback(weight, spec, metric, None)
    limit = _RUINED**2 * energy(round_to_nearest(weight, spec, spec.codebook).values.sub_(weight), None)
    quantized = quantize_with_feedback(weight, spec, metric, None)
    if not (energy(quantized.values - weight, None) > limit).any():
        return quantized
    del quantized
    return quantize_with_feedback(weight, spec, metric, None, tamed=spec.lora_rank // 2)


def _sharing(
    weight: Tensor, spec: MatrixSpec, metric: Hessian, generator: torch.Generator
) -> Iterator[Iterate]:
    """The same turns, with Q chosen in the knowledge that B is fitted afterwards.

    Along the rows of A, B undoes any error. So Q need not hold that part of W, and feedback is free
    to push errors there. A starts as the directions that give most of the layer's output.
    """
    low_rank = fit_low_rank(weight, spec.lora_rank, metric, _SHARING_STEPS, generator)
    while True:
        free = low_rank.right
        quantized = quantize_with_feedback(_without(weight, free), spec, metric, free)
        packed, residual = quantized.packed, weight - quantized.values
        del quantized
        low_rank = fit_low_rank(residual, spec.lora_rank, metric, _SHARING_STEPS, generator, start=free)
        error = energy(_less(residual, low_rank), metric)
        del residual
        yield Iterate(packed, low_rank, error)


def _less(weight: Tensor, low_rank: LowRank | None) -> Tensor:
    return weight if low_rank is None else weight.baddbmm(low_rank.left, low_rank.right, alpha=-1)


def _without(weight: Tensor, directions: Tensor) -> Tensor:
    """The smallest matrix that differs from `weight` only along `directions`."""
    basis = torch.linalg.qr(directions.mT).Q
    return weight.baddbmm(weight @ basis, basis.mT, alpha=-1)
