"""Dequantize a whole matrix for cuBLAS: Q, or Q + sBA, at the speed of the GPU's memory.

With LoRA folded in, forward and the input gradient are one GEMM each, and no pass over the activations
is spent on it. The sum is made in float32 and rounded once, so an update smaller than a bf16 step still
moves the weights by the right amount on average.
"""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from loftshard.format.layout import MatrixSpec
from loftshard.kernels.launch import Launch, ceil_div, gdc_wait
from loftshard.kernels.linear.unpack import OFFSETS, matrix_arguments, weight_tile


@dataclass(frozen=True)
class DequantizeTileConfig:
    """Each program writes `steps` tiles side by side, each of `rows` by 64 * `blocks`."""

    rows: int
    blocks: int
    steps: int
    warps: int
    stages: int


# The quickest of about a dozen each, on Llama-3-8B's shapes on an H200.
PLAIN = DequantizeTileConfig(8, 4, 1, 1, 1)
FOLDED = DequantizeTileConfig(64, 1, 8, 4, 3)


@triton.jit(do_not_specialize=["second_part", "third_part", *OFFSETS])
def _dequantize(
    packed, lora_a, lora_b, out, lora_scale, second_part, third_part,
    table, codes_at, block_scales_at, row_scales_at, rows, columns, blocks,
    BITS: tl.constexpr, INT8_SCALES: tl.constexpr, LOOKUP: tl.constexpr, LORA_RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr, STEPS: tl.constexpr,
    STAGES: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
    first_row = tl.program_id(1) * ROWS
    row = first_row + tl.arange(0, ROWS)
    live = row < rows
    if LORA_RANK:
        inner = tl.arange(0, PADDED_RANK)
        b_at = row[:, None] * LORA_RANK + inner[None, :]
        b = tl.load(lora_b + b_at, live[:, None] & (inner < LORA_RANK)[None, :], other=0.0)
        part = (first_row >= second_part).to(tl.int32) + (first_row >= third_part).to(tl.int32)
        a_rows = lora_a + (part * LORA_RANK + inner[:, None]) * columns
    for step in tl.range(0, STEPS, num_stages=STAGES):
        first_block = (tl.program_id(0) * STEPS + step) * BLOCKS
        column = first_block * 64 + tl.arange(0, 64 * BLOCKS)[None, :]
        weights = weight_tile(
            packed, table, codes_at, block_scales_at, row_scales_at, blocks,
            row, live, first_block, BITS, INT8_SCALES, LOOKUP, BLOCKS, FETCH_AHEAD=STEPS > 1,
        )  # fmt: skip
        if LORA_RANK:
            a = tl.load(a_rows + column, (inner < LORA_RANK)[:, None] & (column < columns), other=0.0)
            weights += tl.dot(b, a) * lora_scale
        at = row[:, None].to(tl.int64) * columns + column
        tl.store(out + at, weights.to(out.dtype.element_ty), live[:, None] & (column < columns))


MOST_ROWS = 65535 * PLAIN.rows  # the limit of a grid's second dimension


class Dequantize:
    """Writes Q; or Q + sBA if `part_rows` gives the heights of the up to three matrices that `spec` joins."""

    def __init__(self, spec: MatrixSpec, device: torch.device, part_rows: Sequence[int] = ()) -> None:
        config = FOLDED if part_rows else PLAIN
        assert all(rows % config.rows == 0 for rows in part_rows[:-1]), "a tile must not straddle two parts"
        lora_rank = spec.lora_rank if part_rows else 0
        second_part, third_part = [*accumulate(part_rows), spec.rows, spec.rows][:2]
        self._shape = (spec.stacked_rows, spec.columns)
        across = ceil_div(spec.blocks_per_row, config.blocks * config.steps)
        self._grid = (across, ceil_div(spec.stacked_rows, config.rows), 1)
        self._launch = Launch(
            _dequantize,
            lora_scale=float(spec.lora_scale),
            second_part=second_part,
            third_part=third_part,
            **matrix_arguments(spec, device),
            LORA_RANK=lora_rank,
            PADDED_RANK=max(triton.next_power_of_2(lora_rank), 16),
            ROWS=config.rows,
            BLOCKS=config.blocks,
            STEPS=config.steps,
            STAGES=config.stages,
            num_warps=config.warps,
        )

    def compile(self, dtype: torch.dtype) -> object:
        return self._launch.compile(torch.bfloat16, dtype, dtype, dtype)

    def __call__(
        self, packed: Tensor, dtype: torch.dtype, factors: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """[rows, columns]. `factors` are contiguous: the parts' A one above another, and their B likewise."""
        out = packed.new_empty(self._shape, dtype=dtype)
        self._launch(self._grid, packed, *(factors or (out, out)), out)
        return out
