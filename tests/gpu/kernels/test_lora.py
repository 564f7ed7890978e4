"""LoRA's small gemms, in Triton and in PyTorch, against one block-diagonal B in float64."""

import pytest
import torch

pytest.importorskip("triton")

from loftshard.format.codebook import NF4
from loftshard.format.layout import MatrixSpec
from loftshard.kernels.linear.lora import TritonLoraGemms
from loftshard.kernels.linear.torch_path import LoraGemms
from tests.support.matrices import draw, error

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
        SCALE * x.double() @ a.double().T,
        SCALE * dy.double() @ joined,
        y.double() + xa.double() @ joined.T,
        dx.double() + dyb.double() @ a.double(),
        dyb.double().T @ x.double(),
        (dy.double().T @ xa.double())[joined != 0].view_as(b),
    ]
    gemms.add_to_output(y, xa, b)
    gemms.add_to_input_gradient(dx, dyb, a)
    gemms.write_gradients(x, dy, xa, dyb, da, db)
    for found, wanted in zip((xa, dyb, y, dx, da, db), expected, strict=True):
        assert error(found, wanted) < 1.5 * rounding


def masks_of(gemms, tokens, columns, seed, like):
    """[parts, tokens, columns]: where the input's gradient comes through, for each part alone."""
    parts, found = gemms._xa_width // 16, []
    for chosen in torch.eye(parts).repeat_interleave(16, 1).to(like):
        dx = like.new_zeros(tokens, columns)
        gemms.add_to_input_gradient(dx, chosen.repeat(tokens, 1), like.new_ones(parts * 16, columns), seed)
        found.append(dx != 0)
    return torch.stack(found)


@pytest.mark.parametrize("in_triton", [True, False])
def test_dropout_has_the_same_masks_in_every_gemm(device, dtype, rounding, in_triton):
    part_rows, columns, tokens, rate = [128, 40], 200, 2100 if device.type == "cuda" else 70, 0.3
    spec = spec_of(part_rows, columns, 16)
    gemms = TritonLoraGemms(spec, part_rows, device, rate) if in_triton else LoraGemms(spec, part_rows, rate)
    shapes = [(tokens, columns), (tokens, spec.rows), (32, columns), (spec.rows, 16)]
    x, dy, a, b = (draw(*shape, device=device, dtype=dtype) for shape in shapes)
    masks, leaves = masks_of(gemms, tokens, columns, 7, x), [t.double().requires_grad_() for t in (x, a, b)]
    parts = zip(masks, leaves[1].split(16), leaves[2].split(part_rows), strict=True)
    expected = torch.cat([leaves[0] * mask / (1 - rate) @ a.T @ b.T * SCALE for mask, a, b in parts], 1)

    y, dx, da, db = (torch.zeros_like(tensor) for tensor in (dy, x, a, b))
    xa, dyb = gemms.xa(x, a, 7), gemms.dyb(dy, b)
    gemms.add_to_output(y, xa, b)
    gemms.add_to_input_gradient(dx, dyb, a, 7)
    gemms.write_gradients(x, dy, xa, dyb, da, db, 7)
    wanted = expected, *torch.autograd.grad(expected, leaves, dy.double())
    for found, truth in zip((y, dx, da, db), wanted, strict=True):
        assert error(found, truth) < 2.5 * rounding


@pytest.mark.parametrize("rate", [0.05, 0.6])
def test_dropouts_masks_are_independent(device, dtype, rate):
    """Across seeds, parts, tokens and columns: every figure is within five standard errors."""
    size = 2048 if device.type == "cuda" else 128
    gemms = TritonLoraGemms(spec_of([128, 128], size, 16), [128, 128], device, rate)
    like = torch.empty(0, device=device, dtype=dtype)
    masks = torch.cat([masks_of(gemms, size, size, seed, like) for seed in (0, 1)])
    unit = (masks.double() - (1 - rate)) / (rate * (1 - rate)) ** 0.5
    square = unit * unit.roll(1, 1) * unit.roll(1, 2) * unit.roll((1, 1), (1, 2))
    pairs = [unit * unit.roll(shift, axis) for axis in range(3) for shift in (1, 3)]
    for values in (unit, square, *pairs):
        assert abs(values.mean()) < 5 / values.numel() ** 0.5
    for axis in (1, 2):  # No token or column is favoured.
        assert abs(unit.sum(axis).var() / size - 1) < 5 * (2 / (4 * size)) ** 0.5


@pytest.mark.parametrize("tokens", [100, 4099])
def test_split_k_repeats_to_the_bit(tokens):
    device, part_rows = torch.device("cuda", 0), [4096, 1024, 1024]
    gemms = TritonLoraGemms(spec_of(part_rows, 4096, 64), part_rows, device)
    dy, b = (draw(*shape, device=device, dtype=torch.bfloat16) for shape in ((tokens, 6144), (6144, 64)))
    first = gemms.dyb(dy, b)
    assert error(first, SCALE * dy.double() @ torch.block_diag(*b.double().split(part_rows))) < 3e-3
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
        assert error(found[-64:], SCALE * end.double() @ b.double()) < 3e-3
    for found in (da, db.T):
        assert error(found, xa[-64:].double().T @ end.double()) < 3e-3
    assert error(wide[-64:], end.double() + xa[-64:].double() @ a.double()) < 3e-3
