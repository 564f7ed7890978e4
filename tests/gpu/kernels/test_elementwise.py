"""The norm, rotary, SwiGLU and cross-entropy kernels against PyTorch's autograd in float64."""

import pytest
import torch
from torch.nn.functional import cross_entropy, gelu, rms_norm, silu

pytest.importorskip("triton")

from loftshard.kernels.cross_entropy import cross_entropy_in_place
from loftshard.kernels.gated_norm import GatedNorm
from loftshard.kernels.rms_norm import RmsNorm
from loftshard.kernels.rope import Rotary
from loftshard.kernels.swiglu import SwiGlu
from tests.support.matrices import draw, error


def exact(tensor):
    return tensor.double().requires_grad_()


@pytest.mark.parametrize(("width", "offset"), [(83, 0.0), (4096, 1.0), (83, None)])
def test_the_norm_adds_the_residual_both_ways(device, dtype, rounding, width, offset):
    x, update, gradient, d_residual = (
        draw(5, width, device=device, dtype=dtype, seed=seed) for seed in range(4)
    )
    weight = None if offset is None else draw(width, device=device, dtype=dtype)
    norm, total = RmsNorm(width, 0.5, weight, offset), x + update
    leaf = exact(total)
    expected = rms_norm(leaf, (width,), None if offset is None else weight.double() + offset, 0.5)
    (d_total,) = torch.autograd.grad(expected, leaf, gradient.double())

    assert error(norm.forward(total), expected) < rounding
    added, normed = norm.add_and_forward(x, update)
    assert torch.equal(added, total) and error(normed, expected) < rounding
    assert error(norm.backward(total, gradient), d_total) < rounding
    assert error(norm.backward(total, gradient, d_residual, recompute=True), d_total + d_residual) < rounding
    assert error(gradient, expected) < rounding


@pytest.mark.parametrize("width", [20, 128])
def test_the_gated_norm_has_both_gradients(device, dtype, rounding, width):
    x, gate, gradient = (2 * draw(37, width, device=device, dtype=dtype, seed=seed) for seed in range(3))
    weight, leaves = draw(width, device=device, dtype=dtype), (exact(x), exact(gate))
    expected = rms_norm(leaves[0], (width,), weight.double(), 0.5) * silu(leaves[1])
    found = GatedNorm(width, 0.5, weight, 0.0)(x.requires_grad_(), gate.requires_grad_())
    ours = found, *torch.autograd.grad(found, (x, gate), gradient)
    exactly = expected, *torch.autograd.grad(expected, leaves, gradient.double())
    assert max(map(error, ours, exactly)) < 1.5 * rounding


@pytest.mark.parametrize("is_gelu", [False, True])
def test_the_gate_works_in_place_on_the_halves_of_one_buffer(device, dtype, rounding, is_gelu):
    both, gradient = (
        3 * draw(3, 2 * 1100, device=device, dtype=dtype),
        draw(3, 1100, device=device, dtype=dtype),
    )
    gate, up = (leaf := exact(both)).chunk(2, 1)
    expected = (gelu(gate, approximate="tanh") if is_gelu else silu(gate)) * up
    (d_both,) = torch.autograd.grad(expected, leaf, gradient.double())

    swiglu = SwiGlu(1100, 2200, is_gelu)
    assert error(swiglu.forward(*both.chunk(2, 1)), expected) < rounding
    swiglu.backward(*both.chunk(2, 1), gradient)
    assert error(both, d_both) < rounding and error(gradient, expected) < rounding


@pytest.mark.parametrize("norm", [None, "1 + weight", "no weight", "across"])
@pytest.mark.parametrize(
    ("heads", "width", "gap", "rotated", "angles"),
    [(3, 20, 0, 20, 20), (9, 128, 0, 128, 64), (2, 256, 256, 64, 64), (3, 40, 0, 0, 0)],
)
def test_rotation_leaves_the_rest_of_its_buffer_alone(
    device, dtype, rounding, norm, heads, width, gap, rotated, angles
):
    buffer = draw(6, heads + 1, width + gap, device=device, dtype=dtype)
    x, before = buffer[:, :heads, :width], buffer.clone()
    turn = [draw(3, angles, device=device, dtype=dtype, seed=seed) for seed in range(2) if rotated]
    span = (heads, width) if norm == "across" else (width,)
    weight = draw(*span, device=device, dtype=dtype) if norm in ("1 + weight", "across") else None
    gradient, leaf = draw(*x.shape, device=device, dtype=dtype), exact(x)
    expected = rms_norm(leaf, span, None if weight is None else weight.double() + 1, 0.25) if norm else leaf
    if rotated:
        cos, sin = (angle.tile(2, rotated // angles)[:, None] for angle in turn)
        one, two, rest = expected.tensor_split([rotated // 2, rotated], -1)
        expected = torch.cat([torch.cat([one, two], -1) * cos + torch.cat([-two, one], -1) * sin, rest], -1)
    (dx,) = torch.autograd.grad(expected, leaf, gradient.double())

    rotary = Rotary(
        heads, width, x.stride()[:2], rotated, angles, norm and 0.25, weight, 1.0, norm == "across"
    )
    assert error(rotary.forward(x, turn), expected) < 1.1 * rounding
    rotary.backward(x, turn, gradient)
    assert error(x, dx) < 1.1 * rounding
    before[:, :heads, :width] = x
    assert torch.equal(buffer, before)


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
