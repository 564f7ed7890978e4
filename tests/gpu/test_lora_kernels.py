"""LoRA's small gemms, in Triton and in PyTorch, against one block-diagonal B in float64."""

import pytest
import torch

pytest.importorskip("triton")

from prep.format.codebook import NF4
from prep.format.layout import MatrixSpec
from tests.support.matrices import draw, error
from train.kernels.linear.lora import TritonLoraGemms
from train.kernels.linear.torch_path import LoraGemms

SCALE = 1.5


def spec_of(part_rows, columns, lora_rank):
    return MatrixSpec("", sum(part_rows), columns, 4, NF4, lora_rank, SCALE)


@pytest.mark.parametrize("in_triton", [True, False])
@pytest.mark.parametrize(
    ("part_rows", "columns", "lora_rank", "tokens"),
    [
        ([70], 331, 5, 1),
        ([640, 128, 40], 200, 24, 67),
        ([256, 256], 576, 128, 3),
        ([128], 64, 64, 600),
        ([50], 64, 64, 2100),
    ],
)
def test_every_gemm_matches_float64(
    device, dtype, rounding, in_triton, part_rows, columns, lora_rank, tokens
):
    spec, inner = spec_of(part_rows, columns, lora_rank), len(part_rows) * lora_rank
    gemms = TritonLoraGemms(spec, part_rows, device) if in_triton else LoraGemms(spec, part_rows)
    shapes = [(tokens, columns), (tokens, spec.rows), (inner, columns), (spec.rows, lora_rank)]
    x, dy, a, b = (draw(*shape, device=device, dtype=dtype) for shape in shapes)
    joined = torch.block_diag(*b.double().split(part_rows))

    xa, dyb = gemms.xa(x, a), gemms.dyb(dy, b)
    y, dx, da, db = 30 * dy, 30 * x, torch.full_like(a, torch.nan), torch.full_like(b, torch.nan)
    expected = [
        x.double() @ a.double().T,
        dy.double() @ joined,
        y.double() + SCALE * xa.double() @ joined.T,
        dx.double() + SCALE * dyb.double() @ a.double(),
        SCALE * dyb.double().T @ x.double(),
        SCALE * (dy.double().T @ xa.double())[joined != 0].view_as(b),
    ]
    gemms.add_to_output(y, xa, b)
    gemms.add_to_input_gradient(dx, dyb, a)
    gemms.write_gradients(x, dy, xa, dyb, da, db)
    for found, wanted in zip((xa, dyb, y, dx, da, db), expected, strict=True):
        assert error(found, wanted) < 1.5 * rounding
    gemms.write_da(x, dyb, da.fill_(torch.nan))
    gemms.write_db(dy, xa, db.fill_(torch.nan))
    assert error(da, expected[4]) < 1.5 * rounding and error(db, expected[5]) < 1.5 * rounding


@pytest.mark.parametrize("tokens", [100, 4099])
def test_split_k_repeats_to_the_bit(tokens):
    device, part_rows = torch.device("cuda", 0), [4096, 1024, 1024]
    gemms = TritonLoraGemms(spec_of(part_rows, 4096, 64), part_rows, device)
    dy, b = (draw(*shape, device=device, dtype=torch.bfloat16) for shape in ((tokens, 6144), (6144, 64)))
    first = gemms.dyb(dy, b)
    assert error(first, dy.double() @ torch.block_diag(*b.double().split(part_rows))) < 3e-3
    for _ in range(200):
        gemms.dyb(2 * dy, b)  # leaves other partial sums behind
        assert torch.equal(gemms.dyb(dy, b), first)


def test_activations_past_two_to_the_31_are_reached():
    device, tokens, width = torch.device("cuda", 0), 2**17 + 64, 2**14
    if torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB")
    gemms = TritonLoraGemms(spec_of([width], width, 16), [width], device)
    end, a = (draw(rows, width, device=device, dtype=torch.bfloat16) for rows in (64, 16))
    wide, b = end.new_zeros(tokens, width), a.T.contiguous()
    wide[-64:] = end
    xa, dyb, da, db = gemms.xa(wide, a), gemms.dyb(wide, b), a.clone(), b.clone()
    gemms.write_gradients(wide, wide, xa, dyb, da, db)
    gemms.add_to_output(wide, xa, b)
    for found in (xa, dyb):
        assert error(found[-64:], end.double() @ b.double()) < 3e-3
    for found in (da, db.T):
        assert error(found, SCALE * xa[-64:].double().T @ end.double()) < 3e-3
    assert error(wide[-64:], end.double() + SCALE * xa[-64:].double() @ a.double()) < 3e-3
