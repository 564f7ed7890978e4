"""A softmax top-k router in one kernel each way. Its logits are summed in float32 and never rounded."""

# Triton gives annotations a meaning of its own, so kernels have only those that it needs.
# mypy: allow-untyped-defs

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from loftshard.kernels.launch import Launch, ceil_div

_TOKENS = 16
MOST_EXPERTS = 512  # A program holds every logit of its tokens.


@triton.jit(do_not_specialize=["tokens"])
def _route(
    x, weight, bias, chosen, weights, by_expert, probabilities, tokens,
    WIDTH: tl.constexpr, EXPERTS: tl.constexpr, SLOTS: tl.constexpr, K: tl.constexpr, NORMALIZED: tl.constexpr,
    BIASED: tl.constexpr, TOKENS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    live, slot = token < tokens, tl.arange(0, SLOTS)[None, :]
    logits = tl.zeros((TOKENS, SLOTS), tl.float32)
    for start in range(0, WIDTH, STEP):
        along = start + tl.arange(0, STEP)
        inputs = tl.load(
            x + token[:, None] * WIDTH + along, live[:, None] & (along < WIDTH)[None, :], other=0.0
        )
        rows = tl.load(
            weight + slot * WIDTH + along[:, None], (slot < EXPERTS) & (along < WIDTH)[:, None], other=0.0
        )
        logits = tl.dot(inputs, rows, logits)
    if BIASED:
        logits += tl.load(bias + slot, slot < EXPERTS, other=0.0).to(tl.float32)
    logits = tl.where(slot < EXPERTS, logits, float("-inf"))
    powers = tl.exp(logits - tl.max(logits, 1)[:, None])
    logits = tl.where(logits > -1e38, logits, -1e38)  # Even with NaNs, a token must get K experts that exist.
    places = tl.full((TOKENS, SLOTS), K, tl.int32)  # of each expert among the token's choices
    for choice in range(K):
        best = tl.argmax(tl.where((places == K) & (slot < EXPERTS), logits, float("-inf")), 1)
        places = tl.where(slot == best[:, None], choice, places)
    taken = places < K
    if NORMALIZED:
        powers = tl.where(taken, powers, 0.0)
    softmax = powers / tl.sum(powers, 1)[:, None]
    pair = token[:, None] * K + places
    tl.store(chosen + pair, tl.broadcast_to(slot, (TOKENS, SLOTS)), live[:, None] & taken)
    tl.store(weights + pair, softmax, live[:, None] & taken)
    at, inside = token[:, None] * EXPERTS + slot, live[:, None] & (slot < EXPERTS)
    tl.store(by_expert + at, tl.where(taken, softmax, 0.0).to(by_expert.dtype.element_ty), inside)
    tl.store(probabilities + at, softmax, inside)


@triton.jit(do_not_specialize=["tokens"])
def _route_backward(
    probabilities, chosen, d_weights, d_by_expert, d_logits, tokens,
    EXPERTS: tl.constexpr, SLOTS: tl.constexpr, K: tl.constexpr, BY_EXPERT: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    slot = tl.arange(0, SLOTS)[None, :]
    at, inside = token * EXPERTS + slot, (token < tokens) & (slot < EXPERTS)
    more = tl.load(d_by_expert + at, inside, other=0.0).to(tl.float32) if BY_EXPERT else 0.0
    d_softmax = tl.zeros((TOKENS, SLOTS), tl.float32)
    for choice in tl.static_range(K):
        expert = tl.load(chosen + token * K + choice, token < tokens, other=0)
        d_weight = tl.load(d_weights + token * K + choice, token < tokens, other=0.0)
        d_softmax = tl.where(slot == expert, d_weight + more, d_softmax)
    softmax = tl.load(probabilities + at, inside, other=0.0)
    gradient = softmax * (d_softmax - tl.sum(softmax * d_softmax, 1)[:, None])
    tl.store(d_logits + at, gradient.to(d_logits.dtype.element_ty), inside)


@dataclass(slots=True)
class Choice:
    chosen: Tensor  # int32 [tokens, k]
    weights: Tensor  # float32 [tokens, k]
    by_expert: Tensor  # [tokens, experts]: the same weights, and zero for the other experts
    probabilities: Tensor  # float32 [tokens, experts]: the softmax that they came from


class Router:
    """The softmax is over the k chosen experts if it is `normalized`, and else over all."""

    def __init__(self, width: int, experts: int, k: int, normalized: bool, biased: bool) -> None:
        self._experts, self._k, slots = experts, k, max(triton.next_power_of_2(experts), 16)
        sizes = {"EXPERTS": experts, "SLOTS": slots, "K": k, "TOKENS": _TOKENS}
        step = min(2**14 // slots, 128)
        self._forward = Launch(_route, **sizes, WIDTH=width, NORMALIZED=normalized, BIASED=biased, STEP=step)
        self._backward = [Launch(_route_backward, **sizes, BY_EXPERT=more) for more in (False, True)]

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Choice:
        tokens, wide = x.shape[0], torch.float32
        pairs, every = (tokens, self._k), (tokens, self._experts)
        found = (
            x.new_empty(pairs, dtype=torch.int32),
            x.new_empty(pairs, dtype=wide),
            x.new_empty(every),
            x.new_empty(every, dtype=wide),
        )
        self._forward(
            (ceil_div(tokens, _TOKENS), 1, 1), x, weight, x if bias is None else bias, *found, tokens
        )
        return Choice(*found)

    def backward(self, choice: Choice, d_weights: Tensor, d_by_expert: Tensor | None) -> Tensor:
        """The gradient of the logits, which takes the place of `choice.by_expert`."""
        tokens, d_logits = d_weights.shape[0], choice.by_expert
        more = d_logits if d_by_expert is None else d_by_expert
        launch, grid = self._backward[d_by_expert is not None], (ceil_div(tokens, _TOKENS), 1, 1)
        launch(grid, choice.probabilities, choice.chosen, d_weights, more, d_logits, tokens)
        return d_logits
