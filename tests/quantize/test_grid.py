import pytest
import torch

from loftshard.format.layout import MatrixSpec
from loftshard.quantize.grid import IQ4_NL, Q4_0, Q8_0, W4A16
from loftshard.quantize.solver.hessian import damped_hessian


def rounded(weight, grid):
    """Plain rounding, with each block's largest weight on the grid's long end."""
    blocks, levels = weight.unflatten(-1, (-1, grid.block_size)), torch.tensor(grid.levels).float()
    scales = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / levels[0]
    nearest = ((blocks / scales).nan_to_num().unsqueeze(-1) - levels).abs().argmin(-1)
    return (levels[nearest] * scales).flatten(-2)


@pytest.mark.parametrize("grid", [IQ4_NL, Q4_0, Q8_0, W4A16], ids=lambda grid: grid.name)
def test_gptq_stays_on_the_grid_and_beats_rounding_on_held_out_inputs(grid):
    generator = torch.Generator().manual_seed(0)
    columns = 3 * grid.block_size
    weight = 0.05 * torch.randn(2, 24, columns, generator=generator)
    weight[0, 3] = 0
    mixing = torch.randn(2, columns, columns, generator=generator) * torch.logspace(0, -2, columns)[:, None]
    seen, held_out = torch.randn(2, 2, 2048, columns, generator=generator) @ mixing
    spec = MatrixSpec("w", 24, columns, 16, None, 0, 1.0, experts=2)
    matrix = grid.quantize(weight, spec, damped_hessian(seen.mT @ seen, torch.tensor([2048, 2048])))

    assert (matrix.scales.dtype, matrix.scales.shape) == (grid.scale_dtype, (2, 24, 3))
    assert bool((matrix.scales < 0).any()) == grid.signed_scales
    scales = matrix.scales.double().repeat_interleave(grid.block_size, -1)
    values = torch.tensor(grid.levels)[matrix.codes.long()] * scales
    assert torch.equal(grid.dequantize(matrix).double(), values) and not values[0, 3].any()
    ours, plain = ((held_out @ (w.float() - weight).mT).norm() for w in (values, rounded(weight, grid)))
    assert ours < 0.7 * plain
