"""The INT8 kernels against float64, with a Hadamard matrix that is built another way."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from loftshard.format.matrix import view_lora, view_matrix
from loftshard.kernels.linear.int8.gemm import Int8Gemm
from loftshard.kernels.linear.int8.matrix import Int8Matrix
from loftshard.kernels.linear.int8.quantize import QuantizeActivations, UnpackWeights
from loftshard.kernels.linear.projection import Projection
from loftshard.kernels.linear.triton_path import CROSSOVER_TOKENS
from tests.support.matrices import draw, error, rotated, stored


def assert_rounded(codes, scales, exact):
    assert (codes - exact / scales[:, None]).abs().max() < 0.501
    assert (codes.abs().amax(1) == 127).all()


@pytest.mark.parametrize("width", [192, 4096, 8192 + 320])
@pytest.mark.parametrize("backward", [False, True])
def test_each_token_is_rotated_and_rounded_at_its_own_scale(device, dtype, width, backward):
    x = (draw(6, width) * torch.logspace(-8, 3, 6)[:, None]).to(device, dtype)
    x[0, -1] *= 300
    x[3], x[4, -2], x[5, 0] = 0, torch.nan, torch.inf
    sizes = (2 * draw(width)).round().exp2().to(device, dtype)
    codes, scales = QuantizeActivations(width, device, dtype, backward)(x, sizes)
    assert_rounded(codes[:3], scales[:3], rotated(x * sizes if backward else x)[:3])
    assert not codes[3].any() and scales.isfinite().tolist() == [True] * 4 + [False] * 2


@pytest.mark.parametrize(("width", "backward"), [(6144, True), (14336, False), (28672, True)])
def test_a_full_gpu_rounds_llamas_widths_as_exactly(dtype, width, backward):
    x, sizes = draw(1024, width, device="cuda", dtype=dtype), draw(width).round().exp2().to("cuda", dtype)
    codes, scales = QuantizeActivations(width, x.device, dtype, backward)(x, sizes)
    assert_rounded(codes, scales, rotated(x * sizes if backward else x))


@pytest.mark.parametrize(("bits", "scale_format"), [(2, "int8"), (3, "float32"), (4, "int8"), (8, "int8")])
def test_the_weights_are_rotated_and_rounded_in_both_directions(device, dtype, bits, scale_format):
    rows = 1088 if device.type == "cuda" or bits == 4 else 64
    matrix = stored(
        rows, 576 if device.type == "cuda" else 128, bits, device=device, scale_format=scale_format
    )
    int8, weight = Int8Matrix(matrix.spec, [rows], device, dtype), matrix.base(dtype)
    scales = int8.scales(matrix.packed)
    for backward, operand in enumerate((weight, (weight / scales.row_sizes[:, None]).T)):
        unpack = UnpackWeights(matrix.spec, device, dtype, bool(backward))
        codes = unpack(matrix.packed, scales.outputs[backward], scales.row_sizes)
        assert_rounded(codes, scales.outputs[backward], rotated(operand))


@pytest.mark.parametrize(("part_rows", "lora_rank"), [([256, 128, 64], 24), ([256, 64], 128), ([64], 0)])
def test_the_gemm_is_exact_and_gives_each_part_its_own_lora(device, dtype, rounding, part_rows, lora_rank):
    # On a GPU, several bands of tiles.
    tokens, rows, columns = 20_003 if device.type == "cuda" else 261, sum(part_rows), 192
    matrices = stored(part_rows, columns, 4, lora_rank, device, dtype)
    spec = replace(matrices.spec, rows=rows)
    a, b = map(torch.cat, zip(*(view_lora(matrices.lora, part) for part in matrices.specs), strict=True))
    wide_b = torch.block_diag(*b.double().split(part_rows))
    for backward, (depth, width) in enumerate([(columns, rows), (rows, columns)]):
        x, w = ((40 * draw(n, depth, device=device)).clamp(-127, 127).char() for n in (tokens, width))
        x_scales, w_scales = (draw(n, device=device).exp() / 500 for n in (tokens, width))
        shrunk = draw(tokens, len(a), device=device, dtype=dtype)
        gemm = Int8Gemm(spec, part_rows, dtype, bool(backward))
        y = gemm(x, x_scales, w, w_scales, (shrunk, a if backward else b) if lora_rank else None)
        frozen = x.double() @ w.double().T * x_scales[:, None] * w_scales
        lora = shrunk.double() @ (a.double() if backward else wide_b.T)
        assert error(y, frozen + lora) < 2 * rounding


@pytest.mark.parametrize("lora_rank", [16, 136])
def test_a_projection_is_near_float64_despite_outliers_and_uneven_rows(device, dtype, lora_rank):
    matrices, tokens = stored([128, 64], 256, 4, lora_rank, device, dtype), CROSSOVER_TOKENS + 3
    projection = Projection(matrices.specs, device, dtype, "int8")
    x, dy = (draw(tokens, width, device=device, dtype=dtype) for width in (256, 192))
    x[:, 7] *= 100
    dy[:, 128:] *= 30
    # Another layer that is laid out alike, with small weights where the gradients are large, and a dead row.
    other = stored([128, 64], 256, 4, lora_rank, device, dtype)
    view_matrix(other.packed, other.specs[1]).row_scales.div_(30)[5] = 0
    for layer in (matrices, other):
        lora = layer.lora / 4
        factors, weight = projection.view_factors(lora), layer.merged(lora.double())
        y, dx = (
            projection.forward(x, layer.packed, factors)[0],
            projection.input_gradient(dy, layer.packed, factors)[0],
        )
        # Each operand keeps about 0.7% of error. In FP8 it is 2.7%.
        assert 1e-3 < error(y, x.double() @ weight.T) < 0.015
        assert 1e-3 < error(dx, dy.double() @ weight) < 0.02
