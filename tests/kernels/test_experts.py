"""The experts' autograd function in plain PyTorch. tests/gpu has the same cases for the Triton kernels."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from loftshard.format.matrix import view_lora
from loftshard.kernels.moe.autograd import expert_linear
from loftshard.kernels.moe.routing import Routing
from tests.support.experts import EXPERTS, IDLE, choices, compare
from tests.support.matrices import draw, stored


@pytest.mark.parametrize("bits", [2, 3, 4, 8, 16])
@pytest.mark.parametrize("lora_rank", [0, 3])
def test_the_product_and_its_gradients_match_float64(bits, lora_rank):
    errors = compare(stored(37, 83, bits, lora_rank, experts=EXPERTS), tokens=19)
    assert errors.keys() == ({"y", "x", "a", "b"} if lora_rank else {"y", "x"})
    assert all(value < 1e-6 for value in errors.values()), errors


def test_fully_trained_weights_match_float64():
    matrix = stored(37, 83, 16, experts=EXPERTS)
    errors = compare(matrix, tokens=19, weight=matrix.base(torch.float32))
    assert all(value < 1e-6 for value in errors.values()), errors


@pytest.mark.parametrize(("tokens", "k"), [(1, 1), (1, 3), (40, 2)])
def test_routing_sorts_the_pairs_and_brings_them_back(tokens, k):
    chosen = choices(tokens, k=k)
    routing = Routing(chosen, EXPERTS)
    assert routing.bounds.diff().tolist() == torch.bincount(chosen.flatten(), minlength=EXPERTS).tolist()
    assert IDLE not in dict(routing.runs)
    for expert, rows in routing.runs:
        assert routing.tokens[rows].tolist() == (chosen == expert).any(1).nonzero().flatten().tolist()
    x = draw(tokens, 3, dtype=torch.float64).requires_grad_()
    gains = 1.0 + routing.experts[:, None]
    torch.testing.assert_close(routing.collect(routing.spread(x) * gains), x * (1 + chosen).sum(1, True))
    assert torch.autograd.gradcheck(lambda x: routing.collect(routing.spread(x) ** 2 * gains), x)


def test_the_gathered_bytes_are_not_kept_for_backward():
    matrix = stored(37, 83, experts=EXPERTS)
    routing, x = Routing(choices(9), EXPERTS), draw(18, 83).requires_grad_()
    packed = torch.nn.Parameter(matrix.packed.clone(), requires_grad=False)
    gathered = StorageWeakRef(packed.untyped_storage())
    factors = view_lora(matrix.lora, matrix.spec)
    y = expert_linear(x, routing, packed, matrix.spec, *factors)
    packed.data = packed.new_empty(0)  # as ZeRO-3 releases it
    assert gathered.expired()
    packed.data = matrix.packed.clone()
    expected = matrix.merged().sum(1)[routing.experts].float()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], expected)
