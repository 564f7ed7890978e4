"""Our GPTQ against the paper's, written out in float64 with the inverse Hessian. Every code must be the same."""

import pytest
import torch

from loftshard.format.codebook import INT8, NF4, Codebook, searched_codebook
from loftshard.format.layout import MatrixSpec
from loftshard.quantize.solver import gptq as ours
from loftshard.quantize.solver.hessian import damped_hessian
from loftshard.quantize.solver.rtn import CELLS, lookup_table

CPU = torch.device("cpu")
# Our lookup is exact where the midpoints between values lie on its cells' edges. NF4 is moved there.
CODEBOOKS = {
    2: searched_codebook(2),
    3: searched_codebook(3),
    4: Codebook("nf4 on cell edges", tuple(round(value * 1024) / 1024 for value in NF4.values)),
    8: INT8,
}


def random_hessian(columns):
    torch.manual_seed(0)
    mixing = torch.randn(columns, columns) * torch.arange(1, columns + 1).pow(-0.7)[:, None]
    inputs = torch.randn(400, columns) @ mixing
    return damped_hessian((inputs.T @ inputs)[None], torch.tensor([400]))


def published_gptq(weight, factor, scale, codebook):
    """Algorithm 1 of the paper, with `factor` the upper Cholesky factor of H⁻¹. The values, and each row's loss."""
    table = torch.tensor(codebook.values).double()
    weight, values, loss = weight.clone(), torch.empty_like(weight), 0
    for column in range(weight.shape[1]):
        values[:, column] = table[((weight[:, column] / scale)[:, None] - table).abs().argmin(-1)]
        error = (weight[:, column] - scale * values[:, column]) / factor[column, column]
        weight -= error[:, None] * factor[column]
        loss += error.square()
    return values, loss


@pytest.mark.parametrize("bits", CODEBOOKS)
def test_the_inner_loop_gives_the_published_codes_and_losses(bits):
    hessian = random_hessian(64).matrix[0].double()
    weight, scales = torch.randn(50, 64).double(), (2 + torch.rand(2, 50)).double()
    scales[1] *= -1
    upper, table = torch.linalg.cholesky(hessian).T, lookup_table(CODEBOOKS[bits], CPU)
    values, losses = ours.gptq_block_torch(weight.T[None], upper[None], scales[None], table)
    factor = torch.linalg.cholesky(hessian.flip(0, 1).inverse(), upper=True)  # We go from the last column.
    for trial, scale in enumerate(scales):
        expected, loss = published_gptq(weight.flip(1), factor, scale, CODEBOOKS[bits])
        assert torch.equal(values[0, :, trial].T, expected.flip(1))
        torch.testing.assert_close(losses[0, trial], loss, rtol=1e-9, atol=0)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_a_whole_matrix_gets_the_published_update_between_blocks(bits):
    hessian, weight = random_hessian(192), torch.randn(12, 192)
    spec = MatrixSpec("w", 12, 192, bits, CODEBOOKS[bits], 0, 1.0, scale_format="float32")
    result = ours.gptq(weight[None], spec, hessian).values[0]

    # Activation ordering that keeps each block's columns together.
    diagonal = hessian.diagonal[0].view(3, 64)
    blocks = diagonal.sum(1).argsort(descending=True)
    order = torch.cat([64 * block + diagonal[block].argsort(descending=True) for block in blocks])
    damped = (hessian.matrix[0] + ours._FREE_DIRECTION_DAMPING * hessian.damping[0].diag()).double()
    factor = torch.linalg.cholesky(damped[order][:, order].inverse(), upper=True)
    left = weight.double()[:, order]
    for block in torch.arange(192).split(64):
        target, own = left[:, block], factor[block][:, block]
        largest = target.gather(1, target.abs().argmax(1, keepdim=True))[:, 0]
        trials = [published_gptq(target, own, largest * c, spec.codebook) for c in ours._CANDIDATES[bits]]
        values, losses = map(torch.stack, zip(*trials, strict=True))
        best, whiten = values[losses.argmin(0), torch.arange(12)], own.inverse()
        expected = (
            best * torch.linalg.lstsq((best @ whiten)[..., None], (target @ whiten)[..., None])[0][:, 0]
        )
        # One other code would be off by a tenth or more. This allows only for the float32 scale.
        torch.testing.assert_close(result[:, order[block]].double(), expected, rtol=1e-4, atol=0)
        left -= (target - expected) @ whiten @ factor[block]


def test_the_lookup_moves_a_boundary_of_nf4_by_at_most_half_a_cell():
    points, values = torch.linspace(-1, 1, 100_001)[:-1].double(), torch.tensor(NF4.values).double()
    looked_up = lookup_table(NF4, CPU).cell_values[((points + 1) * CELLS).long()]
    excess = (points - looked_up).abs() - (points[:, None] - values).abs().amin(1)
    assert excess.max() <= 1 / CELLS
