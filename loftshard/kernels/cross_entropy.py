"""Cross entropy that overwrites the logits with their gradient, so no second copy of them is made."""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from loftshard.kernels.launch import Launch

_CHUNK = 16384


@triton.jit
def _transform(logits, scale, cap, CAPPED: tl.constexpr):
    logits = logits.to(tl.float32) * scale
    if CAPPED:
        logits = cap * (2 * tl.sigmoid(logits * (2 / cap)) - 1)  # tanh
    return logits


@triton.jit
def _cross_entropy(
    logits, targets, losses, vocabulary, scale, cap,
    CAPPED: tl.constexpr, DIFFERENTIATE: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    row = logits + tl.program_id(0).to(tl.int64) * vocabulary
    target = tl.load(targets + tl.program_id(0))
    chosen = _transform(tl.load(row + target), scale, cap, CAPPED)
    largest, total = chosen, tl.zeros((), tl.float32)
    for first in range(0, vocabulary, CHUNK):
        column = first + tl.arange(0, CHUNK)
        final = _transform(tl.load(row + column, column < vocabulary, other=0.0), scale, cap, CAPPED)
        final = tl.where(column < vocabulary, final, float("-inf"))
        larger = tl.maximum(largest, tl.max(final))
        total = total * tl.exp(largest - larger) + tl.sum(tl.exp(final - larger))
        largest = larger
    log_total = largest + tl.log(total)
    tl.store(losses + tl.program_id(0), log_total - chosen)
    if DIFFERENTIATE:
        for first in range(0, vocabulary, CHUNK):
            column = first + tl.arange(0, CHUNK)
            final = _transform(tl.load(row + column, column < vocabulary, other=0.0), scale, cap, CAPPED)
            gradient = (tl.exp(final - log_total) - (column == target.to(tl.int32)).to(tl.float32)) * scale
            if CAPPED:
                gradient *= 1 - (final / cap) * (final / cap)
            tl.store(row + column, gradient.to(logits.dtype.element_ty), column < vocabulary)


@cache
def _launch(
    vocabulary: int,
    scale: float,
    cap: float | None,
    differentiate: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> Launch:
    chunk = min(max(triton.next_power_of_2(vocabulary), 1024), _CHUNK)
    return Launch(
        _cross_entropy,
        vocabulary=vocabulary,
        scale=float(scale),
        cap=float(cap or 1),
        CAPPED=cap is not None,
        DIFFERENTIATE=differentiate,
        CHUNK=chunk,
        num_warps=chunk // 1024,
    )


def cross_entropy_in_place(
    logits: Tensor, targets: Tensor, scale: float, cap: float | None, differentiate: bool
) -> Tensor:
    """Each token's float32 loss under cap * tanh(scale * logits / cap). `logits` is contiguous."""
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    launch = _launch(logits.shape[1], scale, cap, differentiate, logits.dtype, logits.device)
    # A slice of the targets may start anywhere, and an unaligned pointer costs a fresh compile.
    launch((len(logits), 1, 1), logits, targets.clone(), losses)
    return losses
