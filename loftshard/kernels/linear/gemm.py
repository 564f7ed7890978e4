"""The low-bit GEMM. It dequantizes in registers: x Qᵀ for forward, dy Q for the input gradient.

The weights are the left operand, because only that one can reach the tensor cores from registers:

    forward    yᵀ[outputs, tokens] = Q[outputs, depth]  · xᵀ[depth, tokens]
    backward  dxᵀ[outputs, tokens] = Qᵀ[outputs, depth] · dyᵀ[depth, tokens]

Few tokens make too few tiles to fill a GPU, so it also uses split-K, over the depth.
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from loftshard.format.layout import MatrixSpec
from loftshard.kernels.launch import Launch, ceil_div, compile_target, gdc_wait, multiprocessors
from loftshard.kernels.linear.unpack import OFFSETS, matrix_arguments, weight_tile
from loftshard.kernels.split_k import most_splits, reduce_partials, scratch_on, store_partial


@dataclass(frozen=True)
class GemmTileConfig:
    """Each program makes [outputs, tokens], and reads `depth` of the inner dimension at a time."""

    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int
    programs_per_multiprocessor: float  # split-K goes on until there are this many


@triton.jit
def swizzle(tile, WARPS: tl.constexpr):
    """[depth, outputs] -> [outputs, depth], reordered so that a thread's outputs come from one word."""
    DEPTH: tl.constexpr = tile.shape[0]
    OUTPUTS: tl.constexpr = tile.shape[1]
    tile = tl.reshape(tile, (DEPTH, WARPS, 8, OUTPUTS // (16 * WARPS), 2))
    return tl.reshape(tl.permute(tile, (3, 1, 4, 2, 0)), (OUTPUTS, DEPTH))


@triton.jit
def unswizzle(total, WARPS: tl.constexpr):
    OUTPUTS: tl.constexpr = total.shape[0]
    TOKENS: tl.constexpr = total.shape[1]
    total = tl.reshape(total, (OUTPUTS // (16 * WARPS), WARPS, 2, 8, TOKENS))
    return tl.reshape(tl.permute(total, (1, 3, 0, 2, 4)), (OUTPUTS, TOKENS))


@triton.jit
def _store(y, total, token, tokens, first_output, outputs, BACKWARD: tl.constexpr, WARPS: tl.constexpr):
    total = total.to(y.dtype.element_ty)
    if BACKWARD:
        total = unswizzle(total, WARPS)
    output = first_output + tl.arange(0, total.shape[0])[:, None]
    tl.store(y + token * outputs + output, total, (token < tokens) & (output < outputs))


@triton.jit(do_not_specialize=["tokens", "split_steps", *OFFSETS])
def _lowbit_gemm(
    x, packed, y, partials, arrivals, tokens, split_steps,
    table, codes_at, block_scales_at, row_scales_at, rows, columns, blocks,
    BITS: tl.constexpr, INT8_SCALES: tl.constexpr, LOOKUP: tl.constexpr, BACKWARD: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, WARPS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    outputs = columns if BACKWARD else rows
    depth = rows if BACKWARD else columns
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[None, :]).to(tl.int64)
    first_output = tl.program_id(1) * OUTPUTS
    split, splits = tl.program_id(2), tl.num_programs(2)

    total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    for step in range(split * split_steps, tl.minimum((split + 1) * split_steps, tl.cdiv(depth, DEPTH))):
        along = step * DEPTH + tl.arange(0, DEPTH)
        if BACKWARD:
            weights = weight_tile(
                packed, table, codes_at, block_scales_at, row_scales_at, blocks,
                along, along < rows, first_output // 64, BITS, INT8_SCALES, LOOKUP, OUTPUTS // 64,
            )  # fmt: skip
            weights = swizzle(weights, WARPS)
        else:
            row = first_output + tl.arange(0, OUTPUTS)
            weights = weight_tile(
                packed, table, codes_at, block_scales_at, row_scales_at, blocks,
                row, row < rows, step * (DEPTH // 64), BITS, INT8_SCALES, LOOKUP, DEPTH // 64,
            )  # fmt: skip
        inside = (token < tokens) & (along < depth)[:, None]
        inputs = tl.load(x + token * depth + along[:, None], inside, other=0.0)
        total = tl.dot(weights.to(inputs.dtype), inputs, total)

    tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    parts = partials + tile * splits * (OUTPUTS * TOKENS)
    if splits == 1:
        _store(y, total, token, tokens, first_output, outputs, BACKWARD, WARPS)
    elif store_partial(total, parts, arrivals + tile, split, splits):
        whole = reduce_partials(total, parts, arrivals + tile, splits, WARPS)
        _store(y, whole, token, tokens, first_output, outputs, BACKWARD, WARPS)


class LowBitGemm:
    """One direction of one matrix, at one tile config."""

    def __init__(
        self, spec: MatrixSpec, device: torch.device, config: GemmTileConfig, backward: bool
    ) -> None:
        self.config = config = replace(config, depth=min(config.depth, compile_target().deepest_lowbit_tile))
        self._device, self._most_splits = device, most_splits()
        self._outputs, depth = (spec.columns, spec.rows) if backward else (spec.rows, spec.columns)
        self._steps = ceil_div(depth, config.depth)
        self._programs = int(config.programs_per_multiprocessor * multiprocessors(device))
        self._launch = Launch(
            _lowbit_gemm,
            **matrix_arguments(spec, device),
            BACKWARD=backward,
            TOKENS=config.tokens,
            OUTPUTS=config.outputs,
            DEPTH=config.depth,
            WARPS=config.warps,
            num_warps=config.warps,
            num_stages=config.stages,
        )

    def compile(self, dtype: torch.dtype) -> object:
        return self._launch.compile(dtype, torch.bfloat16, dtype, torch.float32, torch.int32, 1, 1)

    def __call__(self, x: Tensor, packed: Tensor) -> Tensor:
        """Contiguous [tokens, depth] -> [tokens, outputs]."""
        tokens, config = x.shape[0], self.config
        across, down = ceil_div(tokens, config.tokens), ceil_div(self._outputs, config.outputs)
        split_steps = ceil_div(self._steps, min(max(self._programs // (across * down), 1), self._most_splits))
        splits = ceil_div(self._steps, split_steps)
        size = across * down * splits * config.tokens * config.outputs if splits > 1 else 1
        partials, arrivals = scratch_on(self._device, size)
        y = x.new_empty((tokens, self._outputs))
        self._launch((across, down, splits), x, packed, y, partials, arrivals, tokens, split_steps)
        return y
