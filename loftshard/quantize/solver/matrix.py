"""Quantize one matrix: from its weights to what is stored, with the errors that the report shows.

The stacked experts of an MoE layer are quantized a chunk at a time, and then joined.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loftshard.format.codebook import default_codebook
from loftshard.format.layout import MatrixSpec
from loftshard.format.matrix import PackedMatrix, as_in_model, dequantize
from loftshard.quantize.solver.hessian import Hessian, proxy_loss
from loftshard.quantize.solver.loftq import loftq
from loftshard.quantize.solver.lowrank import (
    LoraAB,
    balanced_factors,
    coarsened,
    default_lora_init,
    whitened_factors,
)
from loftshard.quantize.solver.rtn import round_to_nearest

_CHUNK_ELEMENTS = 2**27  # of weights and Hessians, for the experts that are quantized together


@dataclass(frozen=True)
class SolverOptions:
    seed: int = 0
    iters: int | None = None  # None: 2 for a calibrated matrix under 4 bits, else 1
    principal_init: bool = False


@dataclass(frozen=True)
class Problem:
    """Some experts of a stack, or a whole matrix as a batch of one."""

    weight: Tensor  # float32 [batch, rows, columns]
    target: Tensor  # what Q + BA should be: the weight, or that corrected for the errors of earlier layers
    hessian: Hessian | None = None
    unreached: int = 0  # how many of the batch calibration never reached


@dataclass(frozen=True)
class Errors:
    """Relative errors: the square root of the proxy loss over that of a zero matrix. Over experts, the RMS."""

    loftq: float  # of Q + BA
    rtn: float  # of round-to-nearest at the same bits, with no adapter
    unreached: int  # matrices or experts that no calibration token reached


@dataclass(frozen=True)
class QuantizedMatrix:
    """Q, A and B as they are stored, on the CPU."""

    packed: PackedMatrix
    factors: LoraAB | None  # B is already divided by LoRA's scale
    errors: Errors

    def plain(self) -> list[Any]:
        """As another process can be sent it."""
        return [vars(self.packed), self.factors, vars(self.errors)]

    @classmethod
    def from_plain(cls, plain: list[Any]) -> "QuantizedMatrix":
        packed, factors, errors = plain
        return cls(PackedMatrix(**packed), factors and tuple(factors), Errors(**errors))


def chunks_of(spec: MatrixSpec) -> list[range]:
    """The experts that are quantized together. An ordinary matrix is expert 0 of 1."""
    count, size = spec.experts or 1, max(1, _CHUNK_ELEMENTS // (spec.columns * (spec.rows + spec.columns)))
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def as_batch(stored: Tensor, spec: MatrixSpec, chunk: range, device: torch.device) -> Tensor:
    """float32 [batch, rows, columns], from a weight as transformers keeps it."""
    stack = stored if spec.experts else stored.unsqueeze(0)
    return as_in_model(stack[chunk.start : chunk.stop].to(device), spec).float().contiguous()


def quantize_chunk(
    problem: Problem, spec: MatrixSpec, chunk: range, options: SolverOptions
) -> QuantizedMatrix:
    generator, hessian = _generator(spec, chunk, options.seed), problem.hessian
    iters = options.iters or (2 if hessian is not None and spec.bits < 4 else 1)
    best = loftq(problem.target, spec, hessian, iters, generator, options.principal_init)
    factors = None
    if best.low_rank is not None:
        a, b = (
            balanced_factors(best.low_rank)
            if hessian is None
            else whitened_factors(best.low_rank, options.principal_init)
        )
        factors = a.cpu(), coarsened(b.cpu()) / spec.lora_scale
    rtn_error = round_to_nearest(problem.weight, spec, default_codebook(spec.bits)).values.sub_(
        problem.target
    )
    size = proxy_loss(problem.target, hessian).clamp(min=1e-300)
    ours, rtn = ((loss / size).mean().sqrt().item() for loss in (best.loss, proxy_loss(rtn_error, hessian)))
    return QuantizedMatrix(_moved(best.packed, "cpu"), factors, Errors(ours, rtn, problem.unreached))


def keep_in_16_bits(stored: Tensor, spec: MatrixSpec, seed: int) -> QuantizedMatrix:
    """A 16-bit matrix: the weights as they are, and ordinary LoRA."""
    count = spec.experts or 1
    codes = as_in_model(stored, spec).bfloat16().contiguous().view(-1, spec.columns).view(torch.uint8)
    factors = default_lora_init(spec, count, _generator(spec, range(count), seed)) if spec.lora_rank else None
    return QuantizedMatrix(PackedMatrix(codes, None, None), factors, Errors(0.0, 0.0, 0))


def join_chunks(parts: Sequence[QuantizedMatrix], chunks: Sequence[range]) -> QuantizedMatrix:
    if len(parts) == 1:
        return parts[0]

    def over_experts(errors: list[float]) -> float:
        return (sum(e * e * len(c) for e, c in zip(errors, chunks, strict=True)) / chunks[-1].stop) ** 0.5

    codes = torch.cat([part.packed.codes for part in parts])
    block_scales = _joined([part.packed.block_scales for part in parts])
    row_scales = _joined([part.packed.row_scales for part in parts])
    pairs = [part.factors for part in parts if part.factors]
    factors = (torch.cat([a for a, _ in pairs]), torch.cat([b for _, b in pairs])) if pairs else None
    errors = Errors(
        over_experts([part.errors.loftq for part in parts]),
        over_experts([part.errors.rtn for part in parts]),
        sum(part.errors.unreached for part in parts),
    )
    return QuantizedMatrix(PackedMatrix(codes, block_scales, row_scales), factors, errors)


def effective_weight(
    matrix: QuantizedMatrix, spec: MatrixSpec, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Q + sBA, shaped as transformers keeps it. To the last bit, it does not depend on s."""
    weight = dequantize(_moved(matrix.packed, device), spec).contiguous()
    if matrix.factors is not None:
        a, b = (
            matrix.factors[0].to(device, copy=True),
            coarsened(matrix.factors[1] * spec.lora_scale).to(device),
        )
        weight = weight.view(-1, spec.rows, spec.columns).baddbmm(b, a).view(spec.shape)
    return as_in_model(weight, spec).to(dtype).contiguous()


def _generator(spec: MatrixSpec, chunk: range, seed: int) -> torch.Generator:
    """Its own for each piece of work, so that neither order nor resuming changes what is drawn."""
    digest = hashlib.sha256(f"{seed} {spec.name} {chunk.start}".encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:7]))


def _moved(packed: PackedMatrix, device: torch.device | str) -> PackedMatrix:
    scales = (None if part is None else part.to(device) for part in (packed.block_scales, packed.row_scales))
    return PackedMatrix(packed.codes.to(device), *scales)


def _joined(parts: list[Tensor | None]) -> Tensor | None:
    present = [part for part in parts if part is not None]
    return torch.cat(present) if present else None
