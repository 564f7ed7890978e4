"""The grouped kernels against float64, with uneven experts, an idle one, and sizes off every tile."""

import pytest
import torch

pytest.importorskip("triton")

from prep.format.matrix import view_lora
from tests.support.experts import EXPERTS, choices, compare
from tests.support.matrices import draw, stored
from train.kernels.experts import Routing, expert_linear, products_for
from train.kernels.experts_triton import LOWBIT_TILES, GroupedProducts

# One count for each tiling of the low-bit kernel, and one at which the stack is written out first.
TOKENS = [1, *(most * EXPERTS // 2 + 3 for most, *_ in LOWBIT_TILES)]


def check(matrix, tokens, rounding, **details):
    assert isinstance(products_for(matrix.spec, matrix.lora.device, matrix.lora.dtype), GroupedProducts)
    errors = compare(matrix, tokens, **details)
    # The weights or x Aᵀ are rounded, and then the result.
    assert all(value < 2.5 * rounding for value in errors.values()), (tokens, errors)


@pytest.mark.parametrize(
    ("rows", "columns", "bits", "lora_rank", "scale_format"),
    [
        (256, 192, 4, 16, "int8"),
        (150, 83, 4, 4, "float32"),
        (144, 80, 3, 72, "int8"),
        (80, 144, 2, 0, "int8"),
        (48, 80, 8, 1, "int8"),
        (150, 83, 16, 8, "int8"),
    ],
)
def test_every_kernel_matches_float64(device, dtype, rounding, rows, columns, bits, lora_rank, scale_format):
    matrix = stored(rows, columns, bits, lora_rank, device, dtype, experts=EXPERTS, scale_format=scale_format)
    for tokens in TOKENS:
        check(matrix, tokens, rounding)


def test_dropout_matches_float64(device, dtype, rounding):
    check(stored(256, 192, 4, 16, device, dtype, experts=EXPERTS), 70, rounding, dropout=0.3)


def test_fully_trained_weights_match_float64(device, dtype, rounding):
    check(stored(150, 144, 16, 0, device, dtype, experts=EXPERTS), 70, rounding, full=True)


def test_the_host_never_waits_for_the_card_and_results_repeat():
    matrix = stored(256, 192, 4, 16, "cuda", torch.bfloat16, experts=EXPERTS)
    chosen, lora = choices(300, "cuda"), matrix.lora.requires_grad_()
    x = draw(300, 192, device="cuda", dtype=torch.bfloat16).requires_grad_()

    def run():
        routing = Routing(chosen, EXPERTS)
        y = expert_linear(
            routing.spread(x), routing, matrix.packed, matrix.spec, *view_lora(lora, matrix.spec)
        )
        y = routing.collect(y)
        return y, *torch.autograd.grad(y, (x, lora), y)

    first = run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))
