"""The algorithm on single matrices, against PEFT and float64."""

from itertools import pairwise

import pytest
import torch
from peft.utils.loftq_utils import loftq_init

from loftshard.format.codebook import searched_codebook
from loftshard.format.layout import MatrixSpec
from loftshard.format.matrix import dequantize
from loftshard.quantize.solver.hessian import damped_hessian
from loftshard.quantize.solver.loftq import loftq
from loftshard.quantize.solver.lowrank import coarsened, truncated_svd, whitened_factors


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


METHODS = {"plain": (False, False), "residual init": (True, False), "principal init": (True, True)}
EACH_METHOD = pytest.mark.parametrize(("calibrated", "principal_init"), METHODS.values(), ids=METHODS)


def generator():
    return torch.Generator().manual_seed(0)


def spec_for(weight, bits=4, lora_rank=8, **details):
    return MatrixSpec("w", *weight.shape, bits, searched_codebook(bits), lora_rank, 1.0, **details)


def correlated_inputs(tokens, columns):
    mixing = torch.randn(columns, columns) * torch.arange(1, columns + 1).pow(-0.7)[:, None]
    return torch.randn(tokens, columns) @ mixing


def hessian_of(inputs):
    return damped_hessian((inputs.T @ inputs)[None], torch.tensor([len(inputs)]))


def solved(weight, spec, hessian, iters=1, principal_init=False):
    """Q + BA as a reader would decode it, and the iterate."""
    best = loftq(weight[None], spec, hessian, iters, generator(), principal_init)
    product = (best.low_rank.left @ best.low_rank.right)[0] if best.low_rank else 0
    return dequantize(best.packed, spec) + product, best


def test_plain_loftq_gives_pefts_q_and_product():
    weight = torch.randn(96, 192) * 0.05
    spec = spec_for(weight, scale_format="float32")
    ours, best = solved(weight, spec, None)
    q, a, b = loftq_init(weight, 4, 8)
    assert (dequantize(best.packed, spec) != q).float().mean() < 1e-3  # ties at a midpoint
    assert (ours - (q + b @ a)).norm() < 0.02 * (weight - q).norm()


def test_more_plain_iterations_gain_as_pefts_do():
    weight = torch.randn(96, 192) * 0.05
    ours, _ = solved(weight, spec_for(weight, scale_format="float32"), None, iters=4)
    q, a, b = loftq_init(weight, 4, 8, num_iter=4)
    assert 0.99 < (weight - ours).norm() / (weight - q - b @ a).norm() < 1.01


def test_subspace_iteration_reaches_the_exact_gain_on_a_flat_spectrum():
    weight = torch.randn(512, 768)
    spec = spec_for(weight, lora_rank=16)
    ours, best = solved(weight, spec, None)
    error = (weight - dequantize(best.packed, spec)).double()
    gain = error.square().sum() - (weight - ours).double().square().sum()
    assert gain > 0.99 * torch.linalg.svdvals(error)[:16].square().sum()


def test_subspace_iteration_gives_the_whitened_svd():
    matrix, hessian = torch.randn(1, 70, 90), hessian_of(correlated_inputs(400, 90))
    low_rank = truncated_svd(matrix, 5, hessian, 3, generator())
    root = torch.linalg.cholesky(hessian.matrix[0].double())
    u, s, vh = torch.linalg.svd(matrix[0].double() @ root)
    expected = (u[:, :5] * s[:5]) @ vh[:5] @ root.inverse()
    torch.testing.assert_close((low_rank.left @ low_rank.right)[0].double(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("scale_format", ["int8", "float32"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_calibration_halves_the_held_out_output_error_at_a_width_off_the_block_size(bits, scale_format):
    weight, (seen, unseen) = torch.randn(48, 136), correlated_inputs(2000, 136).chunk(2)
    spec, hessian = spec_for(weight, bits, scale_format=scale_format), hessian_of(seen)
    (plain, _), (ours, best) = (
        solved(weight, spec, None),
        solved(weight, spec, hessian, principal_init=bits < 4),
    )
    assert (unseen @ (weight - ours).T).norm() < 0.5 * (unseen @ (weight - plain).T).norm()
    # The loss that the solver reports is that of the scales as they are stored.
    error = (weight - ours).double()
    assert best.loss.item() == pytest.approx(
        (error @ hessian.matrix[0].double() * error).sum().item(), rel=0.01
    )


def test_principal_init_leaves_less_error_and_residual_init_leaves_q_right_alone():
    weight, (seen, unseen) = torch.randn(48, 128), correlated_inputs(2000, 128).chunk(2)
    spec, errors = spec_for(weight), {}
    for principal_init in (False, True):
        ours, best = solved(weight, spec, hessian_of(seen), principal_init=principal_init)
        errors[principal_init] = [
            (unseen @ (weight - w).T).norm() for w in (ours, dequantize(best.packed, spec))
        ]
    assert errors[True][0] < errors[False][0]
    # So training may overwrite A and B at little cost.
    assert errors[False][0] < errors[False][1] < 1.5 * errors[False][0] < 0.1 * errors[True][1]


@EACH_METHOD
def test_more_iterations_never_give_a_worse_result(calibrated, principal_init):
    weight = torch.randn(40, 64)
    hessian = hessian_of(correlated_inputs(300, 64)) if calibrated else None
    errors = [
        solved(weight, spec_for(weight, 2), hessian, iters, principal_init)[1].loss.item()
        for iters in range(1, 7)
    ]
    assert all(later <= earlier for earlier, later in pairwise(errors))
    assert errors[-1] < errors[0]


HARD_INPUTS = {
    "one token": lambda: torch.randn(1, 128),
    "no token": lambda: torch.zeros(0, 128),
    "all zero": lambda: torch.zeros(500, 128),
    "mostly dead channels": lambda: torch.randn(500, 128) * (torch.arange(128) % 5 == 0),
    "identical channels": lambda: torch.randn(500, 1).expand(500, 128),
    "outlier channels": lambda: torch.randn(500, 128) + 1e5 * torch.randn(500, 1) * (torch.arange(128) < 3),
}


@pytest.mark.parametrize("principal_init", [False, True])
@pytest.mark.parametrize("kind", HARD_INPUTS)
def test_a_singular_or_lopsided_hessian_does_no_harm(kind, principal_init):
    weight, inputs = torch.randn(48, 128), HARD_INPUTS[kind]()
    ours, _ = solved(weight, spec_for(weight), hessian_of(inputs), principal_init=principal_init)
    plain, _ = solved(weight, spec_for(weight), None)
    assert (inputs @ (weight - ours).T).norm() <= (inputs @ (weight - plain).T).norm()
    assert (weight - ours).norm() < 2 * (weight - plain).norm()


HARD_WEIGHTS = {
    "zero": lambda: torch.zeros(48, 128),
    "zero rows and blocks": lambda: torch.randn(48, 128).triu(70) * (torch.arange(48) % 2)[:, None],
    "rank one": lambda: torch.randn(48, 1) * torch.randn(128),
    "one outlier": lambda: torch.randn(48, 128).index_put(
        (torch.tensor(3), torch.tensor(7)), torch.tensor(3e3)
    ),
    "tiny": lambda: torch.randn(48, 128) * 1e-12,
    "as narrow as its rank": lambda: torch.randn(48, 8),
}


@EACH_METHOD
@pytest.mark.parametrize("kind", HARD_WEIGHTS)
def test_degenerate_weights_are_quantized_and_every_rank_can_learn(kind, calibrated, principal_init):
    weight = HARD_WEIGHTS[kind]()
    hessian = hessian_of(correlated_inputs(500, weight.shape[1])) if calibrated else None
    ours, best = solved(weight, spec_for(weight), hessian, principal_init=principal_init)
    assert (weight - ours).norm() <= 0.2 * weight.norm()
    a, b = whitened_factors(best.low_rank, principal_init)
    assert b.isfinite().all()
    assert (a.norm(dim=-1) > 0.01).all()


def test_compressed_scales_cost_under_two_percent():
    weight, hessian = torch.randn(256, 256), hessian_of(correlated_inputs(2000, 256))
    small, exact = (
        solved(weight, spec_for(weight, scale_format=f), hessian)[1].loss for f in ("int8", "float32")
    )
    assert small < 1.02 * exact


def test_a_coarsened_b_survives_any_lora_scale():
    b = coarsened(torch.randn(100_000) * torch.logspace(-8, 3, 100_000))
    for scale in (0.1, 1 / 3, 1.7, 24 / 7):
        assert torch.equal(coarsened(b / scale * scale), b)
