"""Hopper's fused GEMM against float64. With no GPU, its own source runs on emulated instructions."""

from dataclasses import replace
from itertools import pairwise, product

import pytest
import torch

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

from loftshard.format.matrix import view_lora, view_matrix
from loftshard.kernels.dispatch import is_hopper
from loftshard.kernels.hopper.config import FEW_TOKENS, INTEGERS, MANY_PAIRS, MANY_TOKENS
from loftshard.kernels.hopper.gemm import FusedGemm, IntegerGemm
from loftshard.kernels.hopper.plan import plans
from loftshard.kernels.hopper.round import RoundWeights
from loftshard.kernels.launch import multiprocessors
from loftshard.kernels.linear.projection import Projection
from loftshard.kernels.moe.hopper_path import HopperGroupedGemms
from loftshard.kernels.moe.routing import Routing
from tests.support.hopper import emulating_hopper
from tests.support.matrices import draw, error, rotated, stored

BF16 = torch.bfloat16
# The table, the scale, their product and the result are each rounded, by at most 2⁻⁹ in the norm, and independently.
BOUND = 4**0.5 * 2.0**-9
FORMATS = [(2, "float32"), (3, "int8"), (4, "int8")]


@pytest.fixture
def hopper(device):
    if device.type == "cpu":
        with emulating_hopper():
            yield device
    else:
        yield needs_hopper()


def needs_hopper():
    if not is_hopper(device := torch.device("cuda", 0)):
        pytest.skip("needs a Hopper GPU")
    return device


def check_dense(device, tiles, bits, scale_format, backward, part_rows, columns, lora_rank, counts):
    """Under every plan: each size of tile, with the depth shared evenly, unevenly and not at all."""
    matrices = stored(part_rows, columns, bits, lora_rank, device, BF16, scale_format=scale_format)
    kernel = FusedGemm(replace(matrices.spec, rows=sum(part_rows)), part_rows, device, tiles, backward)
    a, b = zip(*(view_lora(matrices.lora, spec) for spec in matrices.specs), strict=True)
    weight = matrices.base() if backward else matrices.base().T
    expanded = (torch.cat(a) if backward else torch.block_diag(*b).T).double()
    for tokens in counts:
        x, shrunk = (draw(tokens, len(each), device=device, dtype=BF16) for each in (weight, expanded))
        expected = x.double() @ weight + shrunk.double() @ expanded
        expansion = (shrunk, torch.cat(a if backward else b)) if lora_rank else None
        every = list(plans(tiles, tokens, *weight.T.shape, multiprocessors(device)))
        for plan in every if device.type == "cuda" else every[-2:]:
            y = kernel(x, matrices.packed, expansion, plan=plan)
            assert error(y, expected) < BOUND, (tokens, plan)
            y.fill_(torch.nan)  # The next one gets this memory.


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("bits", "scale_format"), FORMATS)
def test_few_tokens_match_float64(hopper, bits, scale_format, backward):
    counts = (1, 17, 64) if hopper.type == "cuda" else (19,)
    lora_rank = {2: 0, 3: 8, 4: 72}[bits]
    check_dense(hopper, FEW_TOKENS, bits, scale_format, backward, [128, 40], 376, lora_rank, counts)


@pytest.mark.parametrize("backward", [False, True])
def test_tiles_of_joined_matrices_that_overhang_every_edge_match_float64(hopper, backward):
    check_dense(hopper, MANY_TOKENS, 4, "int8", backward, [128, 256, 136], 520, 24, [300])


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("bits", "scale_format"), FORMATS)
def test_many_tiles_match_float64(bits, scale_format, backward):
    counts = (65, 255, 257, 700, 4099)
    check_dense(needs_hopper(), MANY_TOKENS, bits, scale_format, backward, [2048, 384, 40], 2936, 64, counts)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("tiles", [FEW_TOKENS, MANY_PAIRS], ids=["few", "many"])
def test_ragged_and_empty_groups_match_float64(hopper, tiles, backward):
    counts, sizes = [0, tiles.sizes[-1] + 3, 1, *[0] * 33, 33, 0], (136, 168)
    if hopper.type == "cuda":
        counts, sizes = [*counts, 2700, *range(0, 300, 7)], (1160, 2880)
    stack = stored(*sizes, 4, 16, hopper, BF16, experts=len(counts))
    a, b = view_lora(stack.lora, stack.spec)
    weights, expanded = (stack.base(), a.double()) if backward else (stack.base().mT, b.double().mT)
    bounds = torch.tensor([0, *counts]).cumsum(0)
    x, shrunk = (draw(sum(counts), each.shape[1], device=hopper, dtype=BF16) for each in (weights, expanded))
    kernel = FusedGemm(stack.spec, sizes[:1], hopper, tiles, backward)
    for _ in range(2):  # The second launch finds the counters as the first left them.
        y = kernel(x, stack.packed, (shrunk, a if backward else b), bounds.int().to(hopper))
        for expert, (first, end) in enumerate(pairwise(bounds.tolist())):
            expected = x[first:end].double() @ weights[expert] + shrunk[first:end].double() @ expanded[expert]
            assert first == end or error(y[first:end], expected) < BOUND, expert
        y.fill_(torch.nan)


@pytest.mark.parametrize("backward", [False, True])
def test_integers_are_multiplied_exactly_and_scaled_before_lora_is_added(hopper, backward):
    part_rows, columns, tokens = (
        ([4096, 1024, 64], 2880, 3001) if hopper.type == "cuda" else ([256, 64], 576, 140)
    )
    matrices = stored(part_rows, columns, 4, 24, hopper, BF16)
    a, b = zip(*(view_lora(matrices.lora, spec) for spec in matrices.specs), strict=True)
    expanded = (torch.cat(a) if backward else torch.block_diag(*b).T).double()
    depth, width = (sum(part_rows), columns) if backward else (columns, sum(part_rows))
    x, w = ((40 * draw(n, depth, device=hopper)).clamp(-127, 127).char() for n in (tokens, width))
    x_scales, w_scales = (draw(n, device=hopper).exp() / 500 for n in (tokens, width))
    shrunk = draw(tokens, len(expanded), device=hopper, dtype=BF16)
    expected = x.double() @ w.double().T * x_scales[:, None] * w_scales + shrunk.double() @ expanded
    kernel = IntegerGemm(replace(matrices.spec, rows=sum(part_rows)), part_rows, hopper, backward)
    every = list(plans(INTEGERS, tokens, width, depth // 2, multiprocessors(hopper)))
    for plan in every if hopper.type == "cuda" else every[-2:]:
        y = kernel(x, x_scales, w, w_scales, (shrunk, torch.cat(a if backward else b)), plan)
        assert error(y, expected) < 2.0**-9, plan
        y.fill_(torch.nan)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("bits", "scale_format"), FORMATS)
def test_weights_are_rotated_and_rounded_to_integers_that_saturate(hopper, bits, scale_format, backward):
    rows, columns = (4160, 2944) if hopper.type == "cuda" else (704, 896) if bits == 4 else (192, 128)
    columns += 64 * (bits != 3)  # TMA needs rows of whole 16 bytes.
    matrix = stored(rows, columns, bits, 0, hopper, BF16, scale_format=scale_format)
    sizes = (2 * draw(rows)).round().exp2().to(hopper, BF16)
    weight = (matrix.base() / sizes[:, None]).T if backward else matrix.base()
    exact = rotated(weight)
    scales = exact.abs().amax(1) / 127 * torch.tensor([1, 0.5], device=hopper).repeat(len(exact) // 2)
    codes = RoundWeights(matrix.spec, hopper, backward)(matrix.packed, scales.float(), sizes)
    exact = exact / scales[:, None]
    missed = (codes - exact.clamp(-127, 127)).unflatten(1, (-1, 64))
    # Half a step, and the decoder's three roundings to bf16 if they all went the same way in each of 64 terms.
    terms = (weight.abs() / 8 / scales[:, None]).unflatten(1, (-1, 64)).sum(2, keepdim=True)
    assert (missed.abs() < 0.501 + 3 * 2.0**-8 * terms).all()
    assert missed.square().mean() < 1 / 12 + BOUND**2 * exact.square().mean()
    assert codes.min() == -127 and codes.max() == 127


def test_the_shrink_gemm_copies_each_pairs_row(hopper, dtype, rounding):
    stack = stored(40, 200, 4, 16, hopper, dtype, experts=3)
    x, a = draw(50, 200, device=hopper, dtype=dtype), view_lora(stack.lora, stack.spec)[0]
    routing = Routing(draw(50, 3, device=hopper).topk(2).indices, 3)
    spread, shrunk, by_token = HopperGroupedGemms(stack.spec, hopper, dtype)._shrink(x, a, routing, True)
    assert torch.equal(spread, x[routing.tokens]) and not by_token
    assert (
        error(shrunk, torch.einsum("pc,prc->pr", spread.double(), a.double()[routing.experts]))
        < 1.5 * rounding
    )


@pytest.mark.parametrize("lora_rank", [16, 64])
def test_the_shrink_gemm_repeats_to_the_bit_on_a_full_gpu(lora_rank):
    device = needs_hopper()
    stack = stored(128, 2048, 4, lora_rank, device, BF16, experts=128)
    gemms, a = HopperGroupedGemms(stack.spec, device, BF16), view_lora(stack.lora, stack.spec)[0]
    for tokens in (3, 4096):
        x = draw(tokens, 2048, device=device, dtype=BF16)
        routing = Routing(draw(tokens, 128, device=device).topk(8).indices, 128)
        first = gemms._shrink(x, a, routing, True)[1]
        assert error(first, gemms.multiply(x, a, routing, by_token=True)) < 2.0**-9
        assert all(torch.equal(gemms._shrink(x, a, routing, True)[1], first) for _ in range(200))


def test_training_takes_it_and_its_results_repeat_beside_other_work():
    """Another stream holds multiprocessors, as NCCL does, so that the workers start late and in any order."""
    device, other = needs_hopper(), torch.cuda.Stream()
    matrix = stored(4096, 4096, 4, 64, device, BF16)
    projection = Projection(matrix.specs, device, BF16, eight_bit=None)
    assert type(projection._gemms).__name__ == "HopperGemms"
    factors, noise = projection.view_factors(matrix.lora), torch.zeros(2**24, device=device)
    for tokens, multiply in product((7, 256, 3000), (projection.forward, projection.input_gradient)):
        x = draw(tokens, 4096, device=device, dtype=BF16)
        first = multiply(x, matrix.packed, factors)[0]
        for _ in range(50):
            with torch.cuda.stream(other):
                noise.view(32, -1).cumsum_(1)
            multiply(2 * x, matrix.packed, factors)  # leaves other partial sums behind
            assert torch.equal(multiply(x, matrix.packed, factors)[0], first)


def test_weights_and_activations_past_two_to_the_31_are_reached():
    device, rows, columns = needs_hopper(), 2**18 + 128, 2**14
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    last, stack = stored(128, columns, 4, 0, device), stored(128, columns, 4, 0, device, experts=rows // 128)
    for whole, end in zip(
        *(vars(view_matrix(m.packed, m.spec)).values() for m in (stack, last)), strict=True
    ):
        whole[-128:] = end
    tokens = 2**17 + 70
    bounds = torch.zeros(rows // 128 + 1, dtype=torch.int32, device=device)
    bounds[-1] = tokens
    dy = draw(70, 128, device=device, dtype=BF16).repeat(tokens // 70 + 1, 1)[:tokens]
    dx = FusedGemm(stack.spec, [128], device, MANY_PAIRS, backward=True)(dy, stack.packed, bounds=bounds)
    assert error(dx[-70:], dy[-70:].double() @ last.base()) < BOUND
    y = FusedGemm(stack.spec, [128], device, MANY_PAIRS, backward=False)(dx, stack.packed, bounds=bounds)
    assert error(y[-70:], dx[-70:].double() @ last.base().T) < BOUND
