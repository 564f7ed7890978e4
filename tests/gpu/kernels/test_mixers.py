"""The convolution against PyTorch's, and the gated delta rule against its recurrence, token by token in float64."""

import pytest
import torch
from torch.nn.functional import conv1d, pad, silu, softplus

pytest.importorskip("triton")

from loftshard.kernels.mixers.convolution import convolve
from loftshard.kernels.mixers.delta_rule import gated_delta_rule
from loftshard.model.attention import Segments
from tests.support.matrices import draw, error

LENGTHS = (150, 2, 64, 1, 40)  # across a chunk's end, whole chunks, and shorter than the convolution


def results(function, inputs):
    """The output, and the gradient of each input."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    d_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return output, *torch.autograd.grad(output, leaves, d_output.to(output))


def errors(ours, reference, inputs):
    expected = results(reference, [tensor.double() for tensor in inputs])
    return torch.tensor([error(*pair) for pair in zip(results(ours, inputs), expected, strict=True)])


@pytest.mark.parametrize(("taps", "dilation", "activated"), [(4, 1, True), (3, 1, False), (2, 3, True)])
def test_the_convolution_starts_afresh_at_each_example(device, dtype, rounding, taps, dilation, activated):
    reach = Segments.of(torch.tensor([0, *LENGTHS]).cumsum(0).int(), device).reach
    shapes = [(sum(LENGTHS), 224), (200, taps), (200,)][: 2 + activated]
    inputs = [draw(*shape, device=device, dtype=dtype) for shape in shapes]

    def reference(x, weight, bias=None):
        examples = (pad(each.T, ((taps - 1) * dilation, 0)) for each in x[:, 8:208].split(LENGTHS))
        y = torch.cat(
            [conv1d(each, weight[:, None], bias, dilation=dilation, groups=200).T for each in examples]
        )
        return silu(y) if activated else y

    def ours(x, weight, bias=None):
        return convolve(x[:, 8:208], weight, bias, reach, dilation, activated)

    assert errors(ours, reference, inputs).max() < 2 * rounding


def recurrence(query, key, value, g, beta, lengths, normalize):
    if normalize:
        query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (query, key))
    outputs = []
    for example in torch.arange(len(g)).split(lengths):
        state = value.new_zeros(*value.shape[1:], key.shape[2])
        for token in example.tolist():
            state = state * g[token, :, None, None].exp()
            missed = value[token, :, :, None] - state @ key[token, :, :, None]
            state = state + beta[token, :, None, None] * missed * key[token, :, None, :]
            outputs.append((state @ query[token, :, :, None])[..., 0])
    return torch.stack(outputs) / key.shape[2] ** 0.5


@pytest.mark.parametrize(
    ("key_heads", "width", "v_width", "decay", "normalize"),
    [(1, 128, 128, 0.02, True), (2, 96, 192, 0.3, True), (2, 16, 24, 0.05, False), (1, 64, 64, 8.0, True)],
    ids=["Qwen3.5", "odd widths", "no norm", "quick decay"],
)
def test_the_delta_rule_follows_its_recurrence(device, dtype, key_heads, width, v_width, decay, normalize):
    lengths = (*LENGTHS, 700) if device.type == "cuda" else LENGTHS
    tokens, sizes = sum(lengths), [key_heads * width, key_heads * width, 2 * v_width]
    # After a SiLU the keys are far from orthogonal, which makes the triangular system harder.
    joined = silu(draw(tokens, sum(sizes), device=device) + 1) * (1 if normalize else 0.1)
    g, beta = (
        -decay * softplus(draw(tokens, 2, device=device)),
        (3 * draw(tokens, 2, device=device)).sigmoid(),
    )
    beta = (2 * beta if width == 96 else beta).to(dtype)  # above 1, the state's eigenvalues may be negative

    def heads(joined):
        return [
            part.unflatten(1, (-1, w))
            for part, w in zip(joined.split(sizes, 1), (width, width, v_width), strict=True)
        ]

    found = errors(
        lambda joined, g, beta: gated_delta_rule(heads(joined), g, beta, lengths, normalize),
        lambda joined, g, beta: recurrence(*heads(joined), g, beta, lengths, normalize),
        [joined.to(dtype), g, beta],
    )
    assert found.max() < (0.02 if dtype is torch.bfloat16 else 1e-4)
