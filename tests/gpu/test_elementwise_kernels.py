"""The norm, rotary, SwiGLU and cross-entropy kernels against PyTorch's autograd in float64."""

import pytest
import torch
from torch.nn.functional import cross_entropy, rms_norm, silu

pytest.importorskip("triton")

from tests.support.matrices import draw, error
from train.kernels.cross_entropy import cross_entropy_in_place
from train.kernels.norm import RmsNorm
from train.kernels.rotary import Rotary
from train.kernels.swiglu import SwiGlu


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
