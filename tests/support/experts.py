"""Stacked experts' product and its gradients, beside float64 autograd with one matrix for each pair."""

import torch

from loftshard.format.matrix import view_lora
from loftshard.kernels.moe.autograd import expert_linear
from loftshard.kernels.moe.routing import Routing
from tests.support.matrices import draw, error

EXPERTS = 5
IDLE = 1  # no token is sent to this one


def choices(tokens, device="cpu", k=2):
    """Uneven on purpose: the last expert is chosen most."""
    odds = torch.tensor([2.0, 0.0, 1.0, 0.2, 8.0]).expand(tokens, -1)
    return torch.multinomial(odds, k, generator=torch.Generator().manual_seed(tokens)).to(device)


def compare(matrix, tokens, weight=None):
    """The relative errors of y and of each gradient, by name. A `weight` takes the place of the whole matrix."""
    spec, device, dtype = matrix.spec, matrix.lora.device, matrix.lora.dtype
    routing = Routing(choices(tokens, device), EXPERTS)
    dy, x = (
        draw(2 * tokens, n, device=device, dtype=dtype)
        for n in (spec if weight is None else weight).shape[1:]
    )
    ours = {"x": x}
    if weight is not None:
        ours["weight"] = weight
    elif spec.lora_rank:
        ours["a"], ours["b"] = view_lora(matrix.lora, spec)
    exact = {name: value.double().requires_grad_() for name, value in ours.items()}
    ours = {name: value.detach().clone().requires_grad_() for name, value in ours.items()}

    operands = map(ours.get, ("a", "b", "weight"))
    y = expert_linear(ours["x"], routing, matrix.packed, spec, *operands)
    y.backward(dy)

    def each_pair(inputs, stack):
        return torch.einsum("pc,erc->per", inputs, stack)[torch.arange(len(x)), routing.experts]

    expected = each_pair(exact["x"], exact.get("weight", matrix.base()))
    if "a" in exact:
        xa = each_pair(exact["x"], exact["a"])
        expected = expected + spec.lora_scale * each_pair(xa, exact["b"])
    expected.backward(dy.double())
    for name in ours.keys() - {"x"}:
        assert not ours[name].grad[IDLE].any(), f"an expert with no tokens has a gradient for {name}"
    return {"y": error(y, expected), **{name: error(ours[name].grad, exact[name].grad) for name in ours}}
