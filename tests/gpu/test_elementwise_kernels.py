"""The norm, rotary, SwiGLU and cross-entropy kernels against PyTorch's autograd in float64."""

import pytest
import torch
from torch.nn.functional import cross_entropy, rms_norm, silu

pytest.importorskip("triton")

from prep.format.codebook import NF4
from prep.format.layout import MatrixSpec
from tests.support.matrices import draw, error
from train.kernels.cross_entropy import cross_entropy_in_place
from train.kernels.rms_norm import RmsNorm
from train.kernels.rope import Rotary
from train.kernels.swiglu import SwiGlu
from train.kernels.swiglu_lora import SwiGluLoraBackward


def exact(tensor):
    return tensor.double().requires_grad_()


@pytest.mark.parametrize("width", [83, 4096])
def test_the_norm_adds_the_residual_both_ways(device, dtype, rounding, width):
    x, update, gradient, d_residual = (
        draw(5, width, device=device, dtype=dtype, seed=seed) for seed in range(4)
    )
    weight, norm = draw(width, device=device, dtype=dtype), RmsNorm(width, 0.5)
    total = x + update
    leaf = exact(total)
    expected = rms_norm(leaf, (width,), weight.double(), 0.5)
    (d_total,) = torch.autograd.grad(expected, leaf, gradient.double())

    assert error(norm.forward(total, weight), expected) < rounding
    assert error(norm.add_and_forward(x, update, weight), expected) < rounding
    assert torch.equal(update, total)
    assert error(norm.backward(total, weight, gradient, d_residual), d_total + d_residual) < rounding
    assert error(gradient, expected) < rounding


def test_swiglu_works_in_place_on_the_halves_of_one_buffer(device, dtype, rounding):
    both, gradient = (
        3 * draw(3, 2 * 1100, device=device, dtype=dtype),
        draw(3, 1100, device=device, dtype=dtype),
    )
    leaf = exact(both)
    expected = silu(leaf[:, :1100]) * leaf[:, 1100:]
    (d_both,) = torch.autograd.grad(expected, leaf, gradient.double())

    swiglu = SwiGlu(1100, 2200)
    assert error(swiglu.forward(*both.chunk(2, 1)), expected) < rounding
    swiglu.backward(*both.chunk(2, 1), gradient)
    assert error(both, d_both) < rounding and error(gradient, expected) < rounding


def swiglu_lora(both, gradient, xa, dyb):
    """dA at a scale of 3, and dB at 0.5."""
    width, lora_rank = gradient.shape[1], dyb.shape[1]
    gate_up = MatrixSpec("", 2 * width, 64, 4, NF4, lora_rank, 0.5)
    da, db = (xa.new_full(shape, torch.nan) for shape in ((lora_rank, width), (2 * width, lora_rank)))
    kernel = SwiGluLoraBackward(gate_up, MatrixSpec("", 64, width, 4, NF4, lora_rank, 3.0))
    kernel(both, gradient, xa, dyb, da, db)
    return da, db


@pytest.mark.parametrize(("tokens", "width", "lora_rank"), [(1, 640, 64), (131, 200, 24), (40, 256, 5)])
def test_swiglu_gives_the_lora_gradients_of_its_activations(
    device, dtype, rounding, tokens, width, lora_rank
):
    sizes = (2 * width, width, 2 * lora_rank, lora_rank)
    both, gradient, xa, dyb = (3 * draw(tokens, n, device=device, dtype=dtype, seed=n) for n in sizes)
    leaf = exact(both)
    product = silu(leaf[:, :width]) * leaf[:, width:]
    (d_both,) = torch.autograd.grad(product, leaf, gradient.double())

    da, db = swiglu_lora(both, gradient, xa, dyb)
    assert error(both, d_both) < 1.5 * rounding
    assert error(da, 3 * dyb.double().T @ product) < 2 * rounding  # The product is rounded too.
    halves = zip(both.double().chunk(2, 1), xa.double().chunk(2, 1), strict=True)
    assert error(db, 0.5 * torch.cat([d_half.T @ xa_half for d_half, xa_half in halves])) < 1.5 * rounding


def test_swiglu_with_lora_reaches_past_two_to_the_31_and_repeats():
    device, tokens, width = torch.device("cuda", 0), 2**17 + 512, 2**14
    if torch.cuda.mem_get_info()[0] < 14 * 2**30:
        pytest.skip("needs 14 GiB")
    ends = [draw(512, n, device=device, dtype=torch.bfloat16) for n in (2 * width, width, 128, 64)]

    def results(tokens):
        inputs = [torch.nn.functional.pad(end, (0, 0, tokens - 512, 0)) for end in ends]
        return *swiglu_lora(*inputs), inputs[0][-512:]

    first = results(512)
    for count in (*[512] * 50, tokens):
        assert all(map(torch.equal, results(count), first))


@pytest.mark.parametrize("epsilon", [None, 0.25])
@pytest.mark.parametrize(("heads", "width"), [(3, 20), (9, 128)])
def test_rotation_leaves_the_rest_of_its_buffer_alone(device, dtype, rounding, epsilon, heads, width):
    buffer = draw(6, heads * width + 16, device=device, dtype=dtype)
    x, rest = buffer[:, :-16], buffer[:, -16:].clone()
    cos, sin = (draw(3, width, device=device, dtype=dtype, seed=seed) for seed in range(2))
    weight = epsilon and draw(width, device=device, dtype=dtype)
    gradient = draw(*x.shape, device=device, dtype=dtype)
    leaf = exact(x)
    split = leaf.view(2, 3, heads, width)
    split = rms_norm(split, (width,), weight.double(), epsilon) if epsilon else split
    first, second = split.chunk(2, -1)
    expected = (split * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]).view(x.shape)
    (dx,) = torch.autograd.grad(expected, leaf, gradient.double())

    rotary = Rotary(heads, width, buffer.shape[1], epsilon)
    assert error(rotary.forward(x, cos, sin, weight), expected) < 1.1 * rounding
    rotary.backward(x, cos, sin, weight, gradient)
    assert error(x, dx) < 1.1 * rounding and torch.equal(buffer[:, -16:], rest)


@pytest.mark.parametrize(
    ("vocabulary", "scale", "cap"), [(259, 1.0, None), (40_000, 0.5, None), (259, 2.0, 5.0)]
)
def test_cross_entropy_leaves_its_gradient_in_the_logits(device, dtype, rounding, vocabulary, scale, cap):
    logits = 4 * draw(4, vocabulary, device=device, dtype=dtype)
    targets = torch.tensor([0, vocabulary - 1, 17, 200], device=device)
    leaf = exact(logits)
    expected = cross_entropy(
        cap * torch.tanh(leaf * scale / cap) if cap else leaf * scale, targets, reduction="none"
    )
    (gradient,) = torch.autograd.grad(expected.sum(), leaf)

    assert error(cross_entropy_in_place(logits, targets, scale, cap, differentiate=False), expected) < 1e-6
    assert torch.equal(logits.double(), leaf)
    assert error(cross_entropy_in_place(logits, targets, scale, cap, differentiate=True), expected) < 1e-6
    assert error(logits, gradient) < 2 * rounding  # A few large entries make the norm, so it averages less.
