"""The gated delta rule under autograd: two launches forward and two backward, and more in a prefix tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from loftshard.data.prefix_tree import PrefixTree
from loftshard.kernels.launch import Launch, ceil_div, compiling_together
from loftshard.kernels.mixers.delta_chunks import (
    CHUNK,
    FACTORS,
    ROWS,
    delta_rule_gradients,
    delta_rule_prepare,
    delta_rule_scan,
)
from loftshard.kernels.mixers.forks import levels_of
from loftshard.kernels.upload import upload


@dataclass(frozen=True)
class Chunks:
    """The examples, each cut into chunks. Both are int32, and end with the total."""

    bounds: Tensor  # each chunk's first token
    first_chunks: Tensor  # each example's
    tree: PrefixTree | None = None  # whose nodes the examples are


@lru_cache(maxsize=1)
def chunks_of(lengths: tuple[int, ...], device: torch.device) -> Chunks:
    ends = [0, *accumulate(lengths)]
    bounds = [*(token for pair in pairwise(ends) for token in range(*pair, CHUNK)), ends[-1]]
    first_chunks = [0, *accumulate(ceil_div(length, CHUNK) for length in lengths)]
    return Chunks(upload(np.array(bounds), device), upload(np.array(first_chunks), device))


class DeltaLaunches:
    """`layouts` has the heads, the width and the token stride of query, key and value."""

    def __init__(self, layouts: Sequence[tuple[int, ...]], normalize: bool, tree: bool = False) -> None:
        (key_heads, width, q_stride), (_, _, k_stride), (heads, v_width, v_stride) = layouts
        padded, v_padded = max(triton.next_power_of_2(width), 16), ceil_div(v_width, ROWS) * ROWS
        self.state_shape, self.parts = (heads, v_padded, padded), v_padded // ROWS
        keys = {"HEADS": heads, "GROUP": heads // key_heads, "Q_STRIDE": q_stride, "K_STRIDE": k_stride}
        keys |= {"WIDTH": width, "PADDED": padded}
        norms, values = (
            {"SCALE": width**-0.5, "NORMALIZE": normalize},
            {"V_WIDTH": v_width, "V_PADDED": v_padded},
        )
        self.prepare = Launch(delta_rule_prepare, **keys, **norms, num_warps=2)
        self._tree, no_tree = tree, {} if tree else dict.fromkeys(("level", "sources", "carried"))
        self.forward, self.backward = (
            Launch(delta_rule_scan, **keys, **values, **no_tree, V_STRIDE=stride, BACKWARD=backward)
            for stride, backward in ((v_stride, False), (heads * v_width, True))
        )
        self.gradients = Launch(delta_rule_gradients, **keys, **norms, **values, num_stages=2)

    def compile(self, dtype: torch.dtype, g: torch.dtype, beta: torch.dtype) -> list[Any]:
        inputs, prepared = (dtype, dtype, g, beta, torch.int32), (dtype, dtype, torch.float32)
        scanned = (*[dtype] * 3, torch.int32, torch.int32, *prepared, *[dtype] * 3)
        scanned += (torch.int32, torch.int32, torch.float32) if self._tree else ()
        return [
            self.prepare.compile(*inputs, *prepared),
            self.forward.compile(*scanned),
            self.backward.compile(*scanned),
            self.gradients.compile(*inputs, *[dtype] * 7, g, beta),
        ]


@cache
def _compiled(device: torch.device, dtypes: tuple[torch.dtype, ...], *details: Any) -> DeltaLaunches:
    launches = DeltaLaunches(*details)
    with compiling_together():
        launches.compile(*dtypes)
    return launches


def _forward(launches: DeltaLaunches, chunks: Chunks, *inputs: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The output, and what backward needs."""
    query, key, value, g, beta = inputs
    count, heads = chunks.bounds.shape[0] - 1, value.shape[1]
    prepared = [value.new_empty((count, heads, CHUNK, CHUNK)) for _ in range(2)]
    prepared.append(value.new_empty((count, heads, FACTORS, CHUNK), dtype=torch.float32))
    launches.prepare((count * heads, 1, 1), query, key, g, beta, chunks.bounds, *prepared)
    output, written = value.new_empty(value.shape), value.new_empty(value.shape)
    states = value.new_empty((count, *launches.state_shape))
    _scan(launches, chunks, False, (query, key, value), *prepared, output, written, states)
    return output, (query, key, g, beta, written, states, *prepared)


def _backward(
    launches: DeltaLaunches, chunks: Chunks, saved: Sequence[Tensor], d_output: Tensor
) -> list[Tensor]:
    query, key, g, beta, written, states, *prepared = saved
    d_value, d_states, d_g, d_beta = map(torch.empty_like, (written, states, g, beta))
    _scan(launches, chunks, True, (query, key, d_output), *prepared, d_value, d_value, d_states)
    (tokens, key_heads, width), heads = key.shape, written.shape[1]
    d_both = key.new_empty((2, tokens, key_heads, heads // key_heads, width))
    launches.gradients(
        (states.shape[0] * heads, 1, 1), query, key, g, beta, chunks.bounds,
        d_output, d_value, written, states, d_states, *d_both.unbind(), d_g, d_beta,
    )  # fmt: skip
    return [*(d_both.sum(3) if heads > key_heads else d_both.squeeze(3)).unbind(), d_value, d_g, d_beta]


def _scan(
    launches: DeltaLaunches, chunks: Chunks, backward: bool, inputs: Sequence[Tensor], *others: Tensor
) -> None:
    launch = launches.backward if backward else launches.forward
    programs = launches.state_shape[0] * launches.parts
    tensors = *inputs, chunks.bounds, chunks.first_chunks, *others
    if not chunks.tree:
        launch(((chunks.first_chunks.shape[0] - 1) * programs, 1, 1), *tensors)
        return
    levels = chunks.tree.table(levels_of, backward, chunks.bounds.device)
    carried = inputs[0].new_empty((levels.slots, *launches.state_shape), dtype=torch.float32)
    for level in levels.rows:
        launch((level.shape[0] * programs, 1, 1), *tensors, level, levels.sources, carried)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launches: DeltaLaunches, chunks: Chunks, *inputs: Tensor) -> Tensor:
        output, saved = _forward(launches, chunks, *inputs)
        ctx.launches, ctx.chunks = launches, chunks
        ctx.save_for_backward(*saved)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_backward(ctx.launches, ctx.chunks, ctx.saved_tensors, d_output.contiguous())


def gated_delta_rule(
    qkv: Sequence[Tensor],
    g: Tensor,
    beta: Tensor,
    lengths: tuple[int, ...],
    normalize: bool,
    tree: PrefixTree | None = None,
) -> Tensor:
    """Query, key and value are [tokens, heads, width]; value heads may share the others' in groups.

    `g`, the log of the decay, and `beta` are [tokens, value heads]. `normalize` gives queries and keys unit length.
    With a `tree`, `lengths` are those of its nodes.
    """
    return _DeltaRule.apply(*_operands(qkv, g, beta, lengths, normalize, tree))


def gated_delta_rule_with_backward(
    qkv: Sequence[Tensor],
    g: Tensor,
    beta: Tensor,
    lengths: tuple[int, ...],
    normalize: bool,
    tree: PrefixTree | None = None,
) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
    """The same outside autograd: the output, and a function from its contiguous gradient to the five inputs'."""
    launches, chunks, *inputs = _operands(qkv, g, beta, lengths, normalize, tree)
    output, saved = _forward(launches, chunks, *inputs)
    return output, partial(_backward, launches, chunks, saved)


def _operands(
    qkv: Sequence[Tensor],
    g: Tensor,
    beta: Tensor,
    lengths: tuple[int, ...],
    normalize: bool,
    tree: PrefixTree | None,
) -> tuple[Any, ...]:
    qkv = [part if part.stride()[1:] == (part.shape[2], 1) else part.contiguous() for part in qkv]
    layouts = tuple((*part.shape[1:], part.stride(0)) for part in qkv)
    launches = _compiled(g.device, (qkv[0].dtype, g.dtype, beta.dtype), layouts, normalize, bool(tree))
    chunks = chunks_of(lengths, g.device)
    return launches, replace(chunks, tree=tree) if tree else chunks, *qkv, g.contiguous(), beta.contiguous()
