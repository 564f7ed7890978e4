"""GPTQ's inner loop, `gptq.gptq_block_torch`, as one Triton kernel. Imported only on a GPU.

A program takes one candidate scale of a few rows, and keeps their errors in registers:

              rows of this program
            +----------------------+
    columns |  0   0   0   0   0   |   not yet rounded
            |  aim, round, record  |   <- the loop moves up
            |  e   e   e   e   e   |   fed back through one row of `upper`
            +----------------------+
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loftshard.quantize.solver.rtn import CELLS, LookupTable

_ROWS = 32


@triton.jit(do_not_specialize=["rows", "trials"])
def gptq_block_kernel(
    target: tl.tensor,
    upper: tl.tensor,
    scales: tl.tensor,
    cell_values: tl.tensor,
    values: tl.tensor,
    losses: tl.tensor,
    rows: tl.tensor,
    trials: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    trial, matrix = tl.program_id(1), tl.program_id(2).to(tl.int64)
    inside = row < rows
    columns = tl.arange(0, SIZE)
    slot = (matrix * trials + trial) * rows + row
    scale = tl.load(scales + slot, mask=inside, other=1.0)
    scale = tl.where(scale == 0, 1e-30, scale)
    errors = tl.zeros((SIZE, ROWS), tl.float32)
    loss = tl.zeros((ROWS,), tl.float32)
    for step in range(SIZE):
        column = SIZE - 1 - step
        line = matrix * SIZE + column
        pivot = tl.load(upper + line * SIZE + column)
        wanted = tl.load(target + line * rows + row, mask=inside, other=0.0)
        aim = wanted + tl.sum(errors * tl.load(upper + line * SIZE + columns)[:, None], axis=0) / pivot
        cell = tl.minimum(tl.maximum(aim / scale * CELLS + CELLS, 0.0), 2 * CELLS - 1).to(tl.int32)
        value = tl.load(cell_values + cell)
        tl.store(values + (line * trials + trial) * rows + row, value, mask=inside)
        errors = tl.where(columns[:, None] == column, (wanted - value * scale)[None, :], errors)
        miss = (aim - value * scale) * pivot
        loss += miss * miss
    tl.store(losses + slot, loss, mask=inside)


def gptq_block_triton(
    target: Tensor, upper: Tensor, scales: Tensor, table: LookupTable
) -> tuple[Tensor, Tensor]:
    batch, size, rows = target.shape
    trials = scales.shape[1]
    values, losses = target.new_empty(batch, size, trials, rows), target.new_empty(batch, trials, rows)
    inputs = (tensor.contiguous() for tensor in (target, upper, scales, table.cell_values))
    with torch.accelerator.device_index(target.device.index):
        gptq_block_kernel[triton.cdiv(rows, _ROWS), trials, batch](
            *inputs, values, losses, rows, trials, SIZE=size, ROWS=_ROWS, CELLS=CELLS, num_warps=1,
            enable_fp_fusion=True,  # the default until Triton 3.10
        )  # fmt: skip
    return values, losses
