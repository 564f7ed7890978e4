"""Each low-bit kernel against the reference dequantizer, on sizes off every tile and off the block."""

import pytest
import torch

pytest.importorskip("triton")

from loftshard.format.codebook import Codebook
from loftshard.format.matrix import view_lora, view_matrix
from loftshard.kernels.linear.autograd import lowbit_linear
from loftshard.kernels.linear.dequantize import Dequantize
from loftshard.kernels.linear.fp8 import Fp8Gemm
from loftshard.kernels.linear.gemm import LowBitGemm
from loftshard.kernels.linear.projection import Projection
from loftshard.kernels.linear.triton_path import CROSSOVER_TOKENS, TILE_CONFIGS
from tests.support.matrices import draw, error, stored

FORMATS = [(2, "int8"), (3, "int8"), (4, "int8"), (8, "int8"), (3, "float32"), (4, "float32")]


def needs_fp8(device):
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("needs a GPU with FP8")


@pytest.mark.parametrize(("bits", "scale_format"), FORMATS)
@pytest.mark.parametrize(("rows", "columns"), [(37, 603), (32, 1024)])
def test_dequantize_equals_the_reference_to_the_bit(device, dtype, bits, scale_format, rows, columns):
    matrix = stored(rows, columns, bits, device=device, scale_format=scale_format)
    assert torch.equal(Dequantize(matrix.spec, device)(matrix.packed, dtype), matrix.base(dtype))


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_any_codebook_is_read(device, bits):
    codebook = Codebook("other", tuple(draw(2**bits).sort().values.tolist()))
    matrix = stored(20, 130, bits, device=device, codebook=codebook)
    assert torch.equal(
        Dequantize(matrix.spec, device)(matrix.packed, torch.float32), matrix.base(torch.float32)
    )


@pytest.mark.parametrize(("bits", "scale_format"), FORMATS)
@pytest.mark.parametrize("backward", [False, True])
def test_the_lowbit_gemm_matches_float64(device, dtype, rounding, bits, scale_format, backward):
    matrix = stored(150, 331, bits, device=device, scale_format=scale_format)
    weight = matrix.base() if backward else matrix.base().T
    x = draw(7, len(weight), device=device, dtype=dtype)
    kernel = LowBitGemm(matrix.spec, device, TILE_CONFIGS[0][backward], backward)
    assert error(kernel(x, matrix.packed), x.double() @ weight) < 1.5 * rounding


@pytest.mark.parametrize("configs", TILE_CONFIGS, ids=lambda pair: f"{pair[0].tokens} tokens")
def test_every_tile_config_matches_float64_and_repeats(device, dtype, rounding, configs):
    matrix = stored(*((4112, 2048) if device.type == "cuda" else (144, 256)), device=device)
    for backward, config in enumerate(configs):
        weight = matrix.base() if backward else matrix.base().T
        x = draw(config.tokens - 3, len(weight), device=device, dtype=dtype)
        kernel = LowBitGemm(matrix.spec, device, config, bool(backward))
        first = kernel(x, matrix.packed)
        assert error(first, x.double() @ weight) < 1.5 * rounding
        for _ in range(200 if device.type == "cuda" else 1):
            kernel(2 * x, matrix.packed)  # leaves other partial sums behind
            assert torch.equal(kernel(x, matrix.packed), first)


@pytest.mark.parametrize(("bits", "lora_rank"), [(2, 8), (3, 24), (4, 64), (8, 128)])
@pytest.mark.parametrize("tokens", [5, CROSSOVER_TOKENS + 3])
def test_joined_matrices_give_each_one_its_own_lora(device, dtype, rounding, bits, lora_rank, tokens):
    matrices = stored([128, 128, 40], 200, bits, lora_rank, device, dtype)
    projection = Projection(matrices.specs, device, dtype, eight_bit=None)
    x, dy = (draw(tokens, width, device=device, dtype=dtype) for width in (200, 296))
    factors, d_lora = projection.view_factors(matrices.lora), torch.zeros_like(matrices.lora)
    y, xa = projection.forward(x, matrices.packed, factors)
    dx, dyb = projection.input_gradient(dy, matrices.packed, factors)
    projection.factor_gradients(x, dy, factors, xa, dyb, projection.view_factors(d_lora))

    leaves = [x.double().requires_grad_(), matrices.lora.double().requires_grad_()]
    expected = leaves[0] @ matrices.merged(leaves[1]).T
    for ours, exact in zip(
        (y, dx, d_lora), (expected, *torch.autograd.grad(expected, leaves, dy.double())), strict=True
    ):
        assert error(ours, exact) < 2 * rounding


def test_a_held_matrix_serves_one_backward_and_is_then_let_go(device, dtype):
    matrix, held = stored(70, 100, device=device, dtype=dtype), {}
    projection = Projection(matrix.specs, device, dtype, eight_bit=None)
    x, dy = (draw(CROSSOVER_TOKENS + 1, width, device=device, dtype=dtype) for width in (100, 70))
    factors = projection.view_factors(matrix.lora)
    expected = projection.input_gradient(dy, matrix.packed, factors)[0]
    projection.forward(x, matrix.packed, factors, held)
    assert torch.equal(
        projection.input_gradient(dy, torch.zeros_like(matrix.packed), factors, held)[0], expected
    )
    assert held == {}


@pytest.mark.parametrize("bits", [4, 16])
def test_the_autograd_function_matches_float64_at_any_token_count(device, dtype, rounding, bits):
    matrix = stored(70, 100, bits, device=device, dtype=dtype)
    for tokens in (0, 1, 17, CROSSOVER_TOKENS + 1, 1025):
        x = draw(1, tokens, 100, device=device, dtype=dtype).requires_grad_()
        lora = matrix.lora.clone().requires_grad_()
        y = lowbit_linear(x, matrix.packed, matrix.spec, *view_lora(lora, matrix.spec))
        exact = [x.detach().double().requires_grad_(), lora.detach().double().requires_grad_()]
        expected = exact[0] @ matrix.merged(exact[1]).T
        dy = draw(*y.shape, device=device, dtype=dtype)
        ours = (y, *torch.autograd.grad(y, (x, lora), dy))
        for got, wanted in zip(
            ours, (expected, *torch.autograd.grad(expected, exact, dy.double())), strict=True
        ):
            assert error(got, wanted) < 2.5 * rounding if tokens else not got.any()


@pytest.mark.parametrize(("bits", "scale_format"), [(2, "int8"), (3, "float32"), (4, "int8"), (8, "int8")])
def test_codes_unpack_to_the_same_row_scaled_fp8_in_both_directions(device, bits, scale_format):
    needs_fp8(device)
    matrix = stored(144, 208, bits, device=device, scale_format=scale_format)
    weights, row_factors = Fp8Gemm(matrix.spec, device, backward=False).unpack(matrix.packed)
    transposed, same_factors = Fp8Gemm(matrix.spec, device, backward=True).unpack(matrix.packed)
    assert torch.equal(weights.float(), transposed.float().T) and torch.equal(
        row_factors, same_factors.float()
    )
    exact = matrix.base() / row_factors.T
    assert 200 < exact.abs().max() <= 448.001
    if device.type == "cuda":  # The interpreter's own conversion to FP8 rounds some values wrongly.
        assert error(weights.float(), exact.float().to(weights.dtype).double()) < 2e-3


def test_fp8_gemms_are_within_two_roundings_of_float64():
    device = torch.device("cuda", 0)
    needs_fp8(device)
    matrix = stored(1040, 8208, device=device)
    for backward in (False, True):
        weight = matrix.base() if backward else matrix.base().T
        sizes = torch.logspace(-8, 3, 333, device=device)[:, None]  # each token has its own scale
        x = (draw(333, len(weight), device=device) * sizes).bfloat16()
        x[5] = 0
        y = Fp8Gemm(matrix.spec, device, backward)(x, matrix.packed)
        assert error(y / sizes, x.double() @ weight / sizes) < 0.04  # e4m3 leaves 2.7% in each operand


@pytest.mark.parametrize("eight_bit", [None, "int8"])
def test_a_new_token_count_compiles_nothing(monkeypatch, eight_bit):
    import triton

    device = torch.device("cuda", 0)
    matrix = stored(256, 1024, lora_rank=16, device=device, dtype=torch.bfloat16)
    factors = [factor.requires_grad_() for factor in view_lora(matrix.lora, matrix.spec)]
    compiled = []
    for index, tokens in enumerate((300, 1, 2, 16, 17, 64, 100, 128, 255, 512, 1000, 4097)):
        if index == 1:
            monkeypatch.setattr(
                triton.knobs.runtime, "jit_cache_hook", lambda **job: compiled.append(job["repr"])
            )
        x = draw(tokens, 1024, device=device, dtype=torch.bfloat16).requires_grad_()
        lowbit_linear(x, matrix.packed, matrix.spec, *factors, eight_bit=eight_bit).sum().backward()
    assert compiled == []


def test_indices_past_two_to_the_31_are_reached():
    device, rows, columns = torch.device("cuda", 0), 2**17 + 64, 2**14
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    last = stored(64, columns, 8, 0, device)
    tall = stored(rows, columns, 8, 0, device)
    for whole, end in zip(*(vars(view_matrix(m.packed, m.spec)).values() for m in (tall, last)), strict=True):
        whole[-64:] = end
    assert torch.equal(
        Dequantize(tall.spec, device)(tall.packed, torch.bfloat16)[-64:], last.base(torch.bfloat16)
    )
    x = draw(3, columns, device=device, dtype=torch.bfloat16)
    y = LowBitGemm(tall.spec, device, TILE_CONFIGS[0][0], backward=False)(x, tall.packed)
    assert error(y[:, -64:], x.double() @ last.base().T) < 3e-3
    dy = torch.zeros_like(y)
    dy[:, -64:] = y[:, -64:]
    dx = LowBitGemm(tall.spec, device, TILE_CONFIGS[0][1], backward=True)(dy, tall.packed)
    assert error(dx, dy[:, -64:].double() @ last.base()) < 3e-3
