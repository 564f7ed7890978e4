"""Attention over packed examples, against one float64 softmax with the whole mask written out."""

import pytest
import torch

from tests.support.matrices import draw, error
from train.model.attention import Segments, attend

ROWS, LENGTH, SCALE = 2, 12, 0.4


def masked_attention(query, key, value, lengths, window, softcap):
    query, key, value = (
        t.transpose(0, 1).flatten(1, 2) for t in (query, key, value)
    )  # [heads, tokens, width]
    key, value = (t.repeat_interleave(len(query) // len(key), 0) for t in (key, value))
    example = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    distance = torch.arange(ROWS * LENGTH)[:, None] - torch.arange(ROWS * LENGTH)
    visible = (example[:, None] == example) & (distance >= 0) & (distance < (window or LENGTH))
    scores = SCALE * query @ key.mT
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    mixed = scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value
    return mixed.transpose(0, 1).unflatten(0, (ROWS, LENGTH))


@pytest.mark.parametrize("lengths", [(12, 12), (5, 1, 6, 9, 3)])
@pytest.mark.parametrize("window", [None, 1, 4, 9, 50])
@pytest.mark.parametrize("softcap", [None, 1.5])
def test_examples_windows_and_caps_match_float64(lengths, window, softcap):
    # Grouped heads, and values of another width than the keys.
    shapes = [(ROWS, 4, LENGTH, 8), (ROWS, 2, LENGTH, 8), (ROWS, 2, LENGTH, 6)]
    ours = [draw(*shape).requires_grad_() for shape in shapes]
    exact = [tensor.detach().double().requires_grad_() for tensor in ours]
    segments = Segments(torch.tensor([0, *lengths]).cumsum(0).int(), lengths, window)
    output, expected = (
        attend(*ours, segments, SCALE, softcap),
        masked_attention(*exact, lengths, window, softcap),
    )
    assert error(output, expected) < 1e-6
    gradient = draw(*output.shape)
    output.backward(gradient)
    expected.backward(gradient.double())
    for tensor, reference in zip(ours, exact, strict=True):
        torch.testing.assert_close(tensor.grad.double(), reference.grad, atol=1e-5, rtol=0)
