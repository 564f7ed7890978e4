"""A top-k router in one kernel each way. Its logits are summed in float32 and never rounded."""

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


@dataclass(frozen=True)
class RouterRule:
    """How logits become a token's k experts and their weights.

    The scores are the logits' softmax or sigmoid. Experts are ranked by their score plus a correction, if the
    model has one. With `groups`, only the best `kept_groups` count, by the sum of their `group_best` highest.
    """

    k: int
    normalized: bool  # The chosen scores are divided by their sum.
    sigmoid: bool = False
    scale: float = 1.0  # of the weights
    groups: int = 1
    kept_groups: int = 1
    group_best: int = 2  # 1 or 2

    def scores(self, logits: Tensor) -> Tensor:
        """This method and the next two are the plain PyTorch form."""
        return logits.sigmoid() if self.sigmoid else logits.softmax(1)

    def choose(self, logits: Tensor, correction: Tensor | None) -> Tensor:
        keys = self.scores(logits) + (0 if correction is None else correction)
        if self.groups > 1:
            keys = keys.unflatten(1, (self.groups, -1))
            kept = keys.topk(self.group_best).values.sum(2).topk(self.kept_groups).indices
            barred = keys.new_full(keys.shape[:2], -torch.inf).scatter(1, kept, 0.0)
            keys = (keys + barred[..., None]).flatten(1)
        return keys.topk(self.k).indices

    def weights(self, logits: Tensor, chosen: Tensor) -> Tensor:
        scores = self.scores(logits).gather(1, chosen)
        return self.scale * (scores / (scores.sum(1, keepdim=True) + 1e-20) if self.normalized else scores)


@triton.jit
def _in_best_groups(
    keys, slot, GROUPS: tl.constexpr, SIZE: tl.constexpr, KEPT: tl.constexpr, BEST: tl.constexpr
):
    """Whether each expert's group is among the kept ones."""
    group = slot // SIZE
    merits = tl.full(keys.shape, float("-inf"), tl.float32)  # of each expert's group, until that is kept
    for each in range(GROUPS):
        own = tl.where(group == each, keys, float("-inf"))
        merit = tl.max(own, 1)
        if BEST == 2:
            merit += tl.max(tl.where(slot == tl.argmax(own, 1)[:, None], float("-inf"), own), 1)
        merits = tl.where(group == each, merit[:, None], merits)
    for _ in range(KEPT):
        merits = tl.where(group == tl.argmax(merits, 1)[:, None] // SIZE, float("-inf"), merits)
    return merits == float("-inf")


@triton.jit(do_not_specialize=["tokens"])
def _route(
    x, weight, bias, correction, chosen, weights, by_expert, all_scores, tokens,
    WIDTH: tl.constexpr, EXPERTS: tl.constexpr, SLOTS: tl.constexpr, K: tl.constexpr, NORMALIZED: tl.constexpr,
    SIGMOID: tl.constexpr, SCALE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr, BEST: tl.constexpr,
    BIASED: tl.constexpr, CORRECTED: tl.constexpr, TOKENS: tl.constexpr, STEP: tl.constexpr,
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
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    keys = scores if CORRECTED or GROUPS > 1 else logits
    if CORRECTED:
        keys += tl.load(correction + slot, slot < EXPERTS, other=0.0).to(tl.float32)
    keys = tl.where(keys > -1e38, keys, -1e38)  # Even with NaNs, a token must get K experts that exist.
    if GROUPS > 1:
        keys = tl.where(_in_best_groups(keys, slot, GROUPS, EXPERTS // GROUPS, KEPT, BEST), keys, -2e38)
    places = tl.full((TOKENS, SLOTS), K, tl.int32)  # of each expert among the token's choices
    for choice in range(K):
        best = tl.argmax(tl.where((places == K) & (slot < EXPERTS), keys, float("-inf")), 1)
        places = tl.where(slot == best[:, None], choice, places)
    taken = places < K
    shares = tl.where(taken, scores, 0.0)
    if NORMALIZED:
        shares /= tl.sum(shares, 1)[:, None] + 1e-20
    shares *= SCALE
    pair = token[:, None] * K + places
    tl.store(chosen + pair, tl.broadcast_to(slot, (TOKENS, SLOTS)), live[:, None] & taken)
    tl.store(weights + pair, shares, live[:, None] & taken)
    at, inside = token[:, None] * EXPERTS + slot, live[:, None] & (slot < EXPERTS)
    tl.store(by_expert + at, shares.to(by_expert.dtype.element_ty), inside)
    tl.store(all_scores + at, scores, inside)


@triton.jit(do_not_specialize=["tokens"])
def _route_backward(
    all_scores, chosen, d_weights, d_by_expert, d_logits, tokens,
    EXPERTS: tl.constexpr, SLOTS: tl.constexpr, K: tl.constexpr, NORMALIZED: tl.constexpr, SIGMOID: tl.constexpr,
    SCALE: tl.constexpr, BY_EXPERT: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    slot = tl.arange(0, SLOTS)[None, :]
    at, inside = token * EXPERTS + slot, (token < tokens) & (slot < EXPERTS)
    more = tl.load(d_by_expert + at, inside, other=0.0).to(tl.float32) if BY_EXPERT else 0.0
    scores = tl.load(all_scores + at, inside, other=0.0)
    d_shares, taken = tl.zeros((TOKENS, SLOTS), tl.float32), tl.zeros((TOKENS, SLOTS), tl.float32)
    for choice in tl.static_range(K):
        expert = tl.load(chosen + token * K + choice, token < tokens, other=0)
        d_weight = tl.load(d_weights + token * K + choice, token < tokens, other=0.0)
        d_shares = tl.where(slot == expert, SCALE * (d_weight + more), d_shares)
        taken = tl.where(slot == expert, scores, taken)
    # First the gradient of each score's logarithm. Normalized scores do not depend on a softmax's denominator.
    if NORMALIZED:
        taken /= tl.sum(taken, 1)[:, None] + 1e-20
        gradient = taken * (d_shares - tl.sum(taken * d_shares, 1)[:, None])
    else:
        gradient = taken * d_shares
    if SIGMOID:
        gradient *= 1 - scores
    elif not NORMALIZED:
        gradient -= scores * tl.sum(gradient, 1)[:, None]
    tl.store(d_logits + at, gradient.to(d_logits.dtype.element_ty), inside)


@dataclass(slots=True)
class Choice:
    chosen: Tensor  # int32 [tokens, k]
    weights: Tensor  # float32 [tokens, k]
    by_expert: Tensor  # [tokens, experts]: the same weights, and zero for the other experts
    scores: Tensor  # float32 [tokens, experts]


class Router:
    """`bias` is added to the logits, and `correction` to the scores by which experts are ranked.

    Both are frozen Parameters or buffers of one value for each expert, whose data may move between calls.
    """

    def __init__(
        self, width: int, experts: int, rule: RouterRule, bias: Tensor | None, correction: Tensor | None
    ) -> None:
        self._experts, self._k, self._vectors = experts, rule.k, (bias, correction)
        slots = max(triton.next_power_of_2(experts), 16)
        both: dict[str, float] = {"EXPERTS": experts, "SLOTS": slots, "K": rule.k, "TOKENS": _TOKENS}
        both |= {"NORMALIZED": rule.normalized, "SIGMOID": rule.sigmoid, "SCALE": rule.scale}
        self._forward = Launch(
            _route, **both, WIDTH=width, GROUPS=rule.groups, KEPT=rule.kept_groups, BEST=rule.group_best,
            BIASED=bias is not None, CORRECTED=correction is not None, STEP=min(2**14 // slots, 128),
        )  # fmt: skip
        self._backward = [Launch(_route_backward, **both, BY_EXPERT=more) for more in (False, True)]

    def forward(self, x: Tensor, weight: Tensor) -> Choice:
        tokens, wide = x.shape[0], torch.float32
        pairs, every = (tokens, self._k), (tokens, self._experts)
        found = (
            x.new_empty(pairs, dtype=torch.int32),
            x.new_empty(pairs, dtype=wide),
            x.new_empty(every),
            x.new_empty(every, dtype=wide),
        )
        vectors = (x if vector is None else vector for vector in self._vectors)
        self._forward((ceil_div(tokens, _TOKENS), 1, 1), x, weight, *vectors, *found, tokens)
        return Choice(*found)

    def backward(self, choice: Choice, d_weights: Tensor, d_by_expert: Tensor | None) -> Tensor:
        """The gradient of the logits, which takes the place of `choice.by_expert`."""
        tokens, d_logits = d_weights.shape[0], choice.by_expert
        more = d_logits if d_by_expert is None else d_by_expert
        launch, grid = self._backward[d_by_expert is not None], (ceil_div(tokens, _TOKENS), 1, 1)
        launch(grid, choice.scores, choice.chosen, d_weights, more, d_logits, tokens)
        return d_logits
