"""Attention over packed examples, beside one float64 softmax with the whole mask written out."""

import torch

from loftshard.model.attention import Segments
from tests.support.matrices import draw, error


def segments_of(lengths, window=None, device="cpu"):
    return Segments(torch.tensor([0, *lengths]).cumsum(0).int().to(device), lengths, window)


def masked_attention(query, key, value, sinks, segments, softcap):
    query, key, value = (
        t.repeat_interleave(query.shape[1] // t.shape[1], 1).transpose(0, 1) for t in (query, key, value)
    )
    tokens = sum(segments.lengths)
    example = torch.arange(len(segments.lengths)).repeat_interleave(torch.tensor(segments.lengths))
    distance = torch.arange(tokens)[:, None] - torch.arange(tokens)
    visible = (example[:, None] == example) & (distance >= 0) & (distance < (segments.window or tokens))
    scores = query @ key.mT * query.shape[2] ** -0.5
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible.to(scores.device), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, tokens, 1)], -1)
    return (scores.softmax(-1)[..., :tokens] @ value).transpose(0, 1)


def compare(attend, shapes, segments, softcap, has_sinks, dtype=torch.float32):
    """The relative errors of `attend(query, key, value, sinks)` and of its gradients. `shapes` are (heads, width)."""
    where = {"device": segments.cu_seqlens.device, "dtype": dtype}
    ours = [draw(sum(segments.lengths), *shape, seed=index, **where) for index, shape in enumerate(shapes)]
    ours += [2 + draw(shapes[0][0], **where)] if has_sinks else []
    ours = [tensor.requires_grad_() for tensor in ours]
    exact = [tensor.detach().double().requires_grad_() for tensor in ours]
    output, expected = attend(*[*ours, None][:4]), masked_attention(*[*exact, None][:4], segments, softcap)
    # With a part along the output, so that the terms of a sink's gradient do not cancel.
    gradient = draw(*output.shape, seed=7, **where) + output.detach()
    found = output, *torch.autograd.grad(output, ours, gradient)
    return list(map(error, found, (expected, *torch.autograd.grad(expected, exact, gradient.double()))))
