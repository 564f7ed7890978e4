"""The inner loop of error feedback: one block's columns in turn, under several scales at once."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from prep.console import warn
from prep.format.codebook import NF4
from prep.format.layout import BLOCK_SIZE
from prep.quantize.grid import CELLS, Grid, grid_of

Sweep = Callable[[Tensor, Tensor, Tensor, Grid], Tensor]
_STRIDE = 8  # columns between matrix products, which are far quicker than feeding back one column at a time


def sweep_in_torch(target: Tensor, upper: Tensor, scales: Tensor, grid: Grid) -> Tensor:
    """The codebook values [batch, size, rows] that bring ‖upper @ (target − values × scale)‖ lowest.

    `upper` [batch, size, size] is triangular, and each row tries its own `scales` [batch, trials, rows].
    """
    batch, size, rows = target.shape
    pivots = upper.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)
    feedback = upper / pivots
    scales = torch.where(scales == 0, 1e-30, scales)
    # In units of each trial's scale: [batch, size, trials × rows].
    wanted = (target.unsqueeze(2) / scales.unsqueeze(1)).clamp_(-1e6, 1e6).flatten(2)
    aims, errors = wanted.clone(), torch.empty_like(wanted)
    values = torch.empty_like(wanted)
    middle = torch.tensor(float(CELLS), device=target.device)
    for stop in range(size, 0, -_STRIDE):
        start = stop - _STRIDE
        aims[:, start:stop].baddbmm_(feedback[:, start:stop, stop:], errors[:, stop:])
        for column in reversed(range(start, stop)):
            cells = torch.add(middle, aims[:, column], alpha=CELLS).clamp_(0, 2 * CELLS - 1).int()
            values[:, column] = grid.cell_values.index_select(0, cells.view(-1)).view(batch, -1)
            error = torch.sub(wanted[:, column], values[:, column], out=errors[:, column])
            aims[:, start:column].addcmul_(feedback[:, start:column, column, None], error.unsqueeze(1))
    losses = (pivots.mT.square() @ aims.sub_(values).square_()).view_as(scales) * scales.square()
    return keep_best(values.view(batch, size, -1, rows), losses)


def keep_best(values: Tensor, losses: Tensor) -> Tensor:
    """Of `values` [batch, size, trials, rows], each row's trial with the least of `losses` [batch, trials, rows]."""
    batch, size, _, rows = values.shape
    return values.gather(2, losses.min(1).indices.view(batch, 1, 1, rows).expand(-1, size, -1, -1)).squeeze(2)


@cache
def sweep_for(device: torch.device) -> Sweep:
    """The Triton kernel where it works: in PyTorch, launching the loop's small steps takes most of the time."""
    if device.type not in ("cuda", "xpu"):
        return sweep_in_torch
    try:
        from prep.quantize.sweep_kernel import sweep_in_triton

        ones = torch.ones(1, BLOCK_SIZE, BLOCK_SIZE, device=device)
        sweep_in_triton(ones, ones, ones, grid_of(NF4, device))
    except Exception as error:  # Triton is absent, or it has no C compiler for its launcher.
        warn(f"Triton cannot be used ({type(error).__name__}: {error}), so quantizing will be slower.")
        return sweep_in_torch
    return sweep_in_triton
