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
from prep.quantize.feedback import quantize_with_feedback
from prep.quantize.grid import round_to_nearest
from prep.quantize.lowrank import LowRank, fit_low_rank
from prep.quantize.metric import Metric, energy

# Plain rounding error is nearly white, and its flat spectrum needs many steps to reach 99% of the exact
# SVD's gain. The calibrated fit has a steep spectrum at first, and a warm start after that.
_PLAIN_STEPS = 20
_CALIBRATED_STEPS = 3


@dataclass(frozen=True)
class Iterate:
    packed: PackedMatrix
    low_rank: LowRank | None  # None at rank 0
    error: Tensor  # [batch]: ‖W − Q − BA‖² in the fit's metric


def loftq(
    weight: Tensor, spec: MatrixSpec, metric: Metric | None, iters: int, generator: torch.Generator
) -> Iterate:
    """The best of `iters` rounds. With no metric it is the paper's algorithm."""
    rounds = (
        _plain(weight, spec, generator) if metric is None else _calibrated(weight, spec, metric, generator)
    )
    return min(islice(rounds, iters if spec.lora_rank else 1), key=lambda iterate: iterate.error.sum().item())


def _plain(weight: Tensor, spec: MatrixSpec, generator: torch.Generator) -> Iterator[Iterate]:
    assert spec.codebook is not None
    low_rank = None
    while True:
        quantized = round_to_nearest(_less(weight, low_rank), spec, spec.codebook)
        residual = weight - quantized.values
        if spec.lora_rank:
            low_rank = fit_low_rank(residual, spec.lora_rank, None, _PLAIN_STEPS, generator)
        yield Iterate(quantized.packed, low_rank, energy(_less(residual, low_rank), None))


def _calibrated(
    weight: Tensor, spec: MatrixSpec, metric: Metric, generator: torch.Generator
) -> Iterator[Iterate]:
    """The same turns, in the metric H, and with Q chosen in the knowledge that B is fitted afterwards.

    Along the rows of A, B undoes any error. So Q need not hold that part of W, and feedback is free
    to push errors there. A starts as the directions that give most of the layer's output.
    """
    low_rank = (
        fit_low_rank(weight, spec.lora_rank, metric, _CALIBRATED_STEPS, generator) if spec.lora_rank else None
    )
    while True:
        free = None if low_rank is None else low_rank.right
        quantized = quantize_with_feedback(_without(weight, free), spec, metric, free)
        packed, residual = quantized.packed, weight - quantized.values
        del quantized
        if spec.lora_rank:
            low_rank = fit_low_rank(
                residual, spec.lora_rank, metric, _CALIBRATED_STEPS, generator, start=free
            )
        error = energy(_less(residual, low_rank), metric)
        del residual
        yield Iterate(packed, low_rank, error)


def _less(weight: Tensor, low_rank: LowRank | None) -> Tensor:
    return weight if low_rank is None else weight.baddbmm(low_rank.left, low_rank.right, alpha=-1)


def _without(weight: Tensor, directions: Tensor | None) -> Tensor:
    """The smallest matrix that differs from `weight` only along `directions`."""
    if directions is None:
        return weight
    basis = torch.linalg.qr(directions.mT).Q
    return weight.baddbmm(weight @ basis, basis.mT, alpha=-1)
