"""Our kernels in a traced graph: each is one opaque operator forward and one backward, which call back into Python.

A kernel keeps what its backward needs for itself, and writes LoRA's gradients as a side effect.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loftshard.model.attention import Mixing

# Runs the kernel with this index, forward or backward, on these tensors.
Runner = Callable[[int, bool, list[Tensor]], Sequence[Tensor]]
running: ContextVar[Runner] = ContextVar("running")
_DENSE = torch.contiguous_format


@dataclass(frozen=True)
class Matrices:
    """Matrices that are one GEMM. Paths are within the layer."""

    paths: tuple[str, ...]
    rows: int  # of them all


@dataclass(frozen=True)
class Mixer:
    """Attention, a convolution or a scan."""

    mixing: Mixing
    segments: int  # which of the call's leaves holds them


@dataclass(frozen=True)
class StackedExperts:
    path: str


Kernel = Matrices | Mixer | StackedExperts


def _run(index: int, backward: bool, tensors: list[Tensor], sizes: list[int], kinds: str) -> list[Tensor]:
    # The compiled code takes each result to be contiguous and aligned.
    return [
        result
        if result.is_contiguous() and not result.data_ptr() % 16
        else result.clone(memory_format=_DENSE)
        for result in running.get()(index, backward, tensors)
    ]


def _empty(index: int, backward: bool, tensors: list[Tensor], sizes: list[int], kinds: str) -> list[Tensor]:
    """`kinds` has each result's dtype and number of dimensions, and `sizes` has all their sizes."""
    results, left = [], iter(sizes)
    for dtype, dimensions in (kind.split(":") for kind in kinds.split()):
        size = [next(left) for _ in range(int(dimensions))]
        results.append(tensors[0].new_empty(size, dtype=getattr(torch, dtype)))
    return results


# `torch.library.custom_op` would cost the host several times as much at each call, and keep autograd out of kernels.
_library = torch.library.Library("loftshard", "DEF")
_library.define("kernel(int index, bool backward, Tensor[] tensors, SymInt[] sizes, str kinds) -> Tensor[]")
_library.impl("kernel", _run, "CompositeExplicitAutograd")
_library.impl("kernel", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("loftshard::kernel", _empty, lib=_library)
OPERATOR = torch.ops.loftshard.kernel.default

Layout = tuple[Sequence[Any], torch.dtype]  # a tensor's size and dtype


def _call(index: int, backward: bool, tensors: Sequence[Tensor], results: Sequence[Layout]) -> list[Tensor]:
    kinds = " ".join(f"{str(dtype).removeprefix('torch.')}:{len(size)}" for size, dtype in results)
    return OPERATOR(index, backward, list(tensors), [each for size, _ in results for each in size], kinds)


class TracedKernel(torch.autograd.Function):
    """Puts the two operators in the graph that is being traced."""

    @staticmethod
    def forward(ctx: Any, index: int, result: Layout, *inputs: Tensor) -> Tensor:
        ctx.index, ctx.gradients = index, [(each.shape, each.dtype) for each in inputs if each.requires_grad]
        return _call(index, False, inputs, [result])[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found = iter(_call(ctx.index, True, [gradient.contiguous()], ctx.gradients))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)
