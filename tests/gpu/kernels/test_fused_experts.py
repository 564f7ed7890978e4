"""The experts as one autograd function, against transformers' own experts in float64."""

import pytest
import torch

pytest.importorskip("triton")

from transformers import AutoConfig

from loftshard.format.matrix import as_in_model, dequantize, view_lora, view_matrix
from loftshard.format.reader import ModelFolder
from loftshard.hf.meta_model import build_meta_model
from loftshard.kernels.moe import permute
from loftshard.kernels.moe.gate import Gate, WeightedGate
from loftshard.kernels.moe.router import Router, RouterRule
from loftshard.kernels.moe.routing import Routing
from loftshard.model.build import assemble_whole
from loftshard.model.compute import ModelOptions
from tests.support.experts import EXPERTS, choices
from tests.support.matrices import draw, error
from tests.support.random_shards import SHAPES, write_random_shards

GELU = Gate(1.5957691216057308, 1.5957691216057308 * 0.044715)
CLAMPED = Gate(1.702, shift=1.0, limit=7.0, interleaved=True)


@pytest.mark.parametrize(("tokens", "k"), [(1, 1), (2500, 3)])
def test_the_sort_is_stable(device, tokens, k):
    chosen = torch.randint(EXPERTS + 1, (tokens, k), generator=torch.Generator().manual_seed(0)).to(device)
    experts, expected = chosen.flatten().clamp(max=EXPERTS - 1).sort(stable=True)
    order, sources, places, bounds = (found.long() for found in permute.sort_pairs(chosen, EXPERTS))
    assert torch.equal(order, expected) and torch.equal(sources, expected // k)
    assert torch.equal(places.flatten(), expected.argsort())
    assert bounds.tolist() == [0, *experts.bincount(minlength=EXPERTS).cumsum(0).tolist()]


@pytest.mark.parametrize(
    ("experts", "rule", "corrected"),
    [
        (5, RouterRule(2, False), False),
        (128, RouterRule(8, True), False),
        (300, RouterRule(3, True), True),
        (64, RouterRule(4, True, sigmoid=True, scale=1.8), True),
        (256, RouterRule(8, True, sigmoid=True, scale=2.5, groups=8, kept_groups=4), True),
        (160, RouterRule(6, False, scale=16.0, groups=8, kept_groups=3, group_best=1), False),
        (6, RouterRule(2, False, sigmoid=True), False),
    ],
)
def test_the_router_matches_float64(device, dtype, rounding, experts, rule, corrected):
    """The probe holds the rule's PyTorch form to each family's own code."""
    where, k = {"device": device, "dtype": dtype}, rule.k
    x, weight, bias = draw(21, 150, **where), draw(experts, 150, **where) / 8, draw(experts, **where)
    d_weights, d_by_expert = draw(21, k, device=device), draw(21, experts, **where)
    correction = draw(experts, device=device, seed=1) / 10 if corrected else None
    logits = (x.double() @ weight.double().T + bias).requires_grad_()
    chosen = rule.choose(logits, correction)
    weights = rule.weights(logits, chosen)
    by_expert = torch.zeros_like(logits).scatter(1, chosen, weights)
    (d_logits,) = torch.autograd.grad((weights * d_weights).sum() + (by_expert * d_by_expert).sum(), logits)

    router = Router(150, experts, rule, bias, correction)
    choice = router.forward(x, weight)
    assert torch.equal(choice.chosen.long(), chosen)
    assert error(choice.weights, weights) < 1e-5 and error(choice.by_expert, by_expert) < 1.5 * rounding
    assert error(router.backward(choice, d_weights, d_by_expert), d_logits) < 1.5 * rounding
    # A run that diverges must end in its own message, not in a stray read.
    assert router.forward(x * torch.nan, weight).chosen.sort().values.tolist() == [list(range(k))] * 21


@pytest.mark.parametrize(
    ("gate", "width"), [(Gate(), 48), (GELU, 1100), (CLAMPED, 1100), (Gate(limit=2.0), 83)]
)
def test_the_gate_matches_float64(device, dtype, rounding, gate, width):
    routing, where = Routing(choices(3, device), EXPERTS), {"device": device, "dtype": dtype}
    gate_up, bias, d_inner = (
        5 * draw(6, 2 * width, **where),
        draw(EXPERTS, 2 * width, **where),
        draw(6, width, **where),
    )
    weights = draw(3, 2, device=device)
    exact = [tensor.double().requires_grad_() for tensor in (gate_up, weights)]
    expected = gate(exact[0] + bias[routing.experts]) * exact[1].flatten()[routing.order, None]
    gradients = torch.autograd.grad(expected, exact, d_inner.double())

    kernel, inputs = WeightedGate(gate, EXPERTS, width, biased=True), (gate_up, bias, routing, weights)
    found = kernel.forward(*inputs), *kernel.backward(*inputs, d_inner), d_inner
    for actual, truth in zip(found, (expected, *gradients, expected), strict=True):
        assert error(actual, truth) < 1.5 * rounding


@pytest.mark.parametrize(
    ("family", "changes", "gate"),
    [
        ("qwen3_moe", {"num_experts": EXPERTS, "moe_intermediate_size": 144}, Gate()),
        ("gpt_oss", {"num_local_experts": EXPERTS}, CLAMPED),
        ("mixtral", {"num_local_experts": EXPERTS, "hidden_act": "gelu_pytorch_tanh"}, GELU),
        ("mixtral", {"num_local_experts": EXPERTS, "hidden_act": "relu"}, None),
    ],
)
def test_a_familys_experts_match_its_own_code(tmp_path, device, dtype, rounding, family, changes, gate):
    sizes = {"hidden_size": 192, "intermediate_size": 80, "num_hidden_layers": 1, "num_experts_per_tok": 2}
    shape = SHAPES["tiny"] | sizes | changes | {"model_type": family}
    folder = ModelFolder(write_random_shards(tmp_path / "shards", shape, lora_rank=8))
    spec = folder.manifest.layers[0]
    layer = assemble_whole(
        folder, ModelOptions(device, dtype, frozenset([spec.lora_name])), folder.read
    ).layers[0]
    experts = layer.module.mlp.experts
    assert experts.forward.gate == gate
    stock = (
        build_meta_model(AutoConfig.for_model(**shape), experts_implementation="eager")
        .model.layers[0]
        .mlp.experts
    )

    for tokens in (3, 700, 1400) if device.type == "cuda" else (9,):
        chosen, dy = choices(tokens, device), draw(tokens, 192, device=device, dtype=dtype, seed=1)
        # Large enough to reach the clamps, but only where no rounding can move a value across one.
        x = draw(tokens, 192, device=device, dtype=dtype) * (10 if dtype is torch.float32 else 1)
        ours = [
            x.requires_grad_(),
            draw(tokens, 2, device=device, dtype=dtype).requires_grad_(),
            layer.module.lora,
        ]
        layer.stock_forward = lambda x, chosen=chosen, weights=ours[1]: experts(x, chosen, weights)
        y = layer(x[None][0])

        exact = [tensor.detach().double().requires_grad_() for tensor in ours]
        parameters = {name: bias.double() for name, bias in experts.named_parameters()}
        for matrix in filter(lambda matrix: matrix.experts, spec.matrices):
            a, b = view_lora(exact[2], matrix)
            merged = dequantize(view_matrix(layer.module.packed, matrix), matrix, torch.float64) + b @ a
            parameters[matrix.name.rpartition(".")[2]] = as_in_model(merged, matrix)
        expected = torch.func.functional_call(stock, parameters, (exact[0], chosen, exact[1]))
        found = y, *torch.autograd.grad(y, ours, dy)
        errors = list(map(error, found, (expected, *torch.autograd.grad(expected, exact, dy.double()))))
        # Up to eight roundings lie between the inputs and a gradient. ReLU's derivative jumps with them.
        assert all(value < (4 if gate else 40) * rounding for value in errors), (tokens, errors)
