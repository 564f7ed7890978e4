"""The output head: per-token log-probabilities, a chunk of tokens at a time, so that the full logits never exist.

The gradients are made in forward, while each chunk's logits are at hand, and backward only scales them. Each
token has its own row of `d_hidden`, so that serves any weighting of the tokens. A trained head's gradient is a
sum over the tokens: where they are weighted unevenly, backward computes the logits again.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.modeling_outputs import BaseModelOutputWithPast

from loftshard.hf.dry_run import replaced_forward
from loftshard.hf.structure import multiplies_plainly
from loftshard.hf.towers import model_body
from loftshard.kernels.dispatch import triton_runs_on
from loftshard.model.compute import ComputePath, raised
from loftshard.model.token_rows import TokenRows

# Logits held at once. A GPU needs hundreds of tokens per GEMM to stay busy.
_CHUNK_ELEMENTS = 2**26
_KERNEL_CHUNK_ELEMENTS = 2**27  # the kernel makes no float32 copies of them
_CPU_CHUNK_ELEMENTS = 2**23
_TILE_TOKENS = 128

HeadInputs = tuple[Tensor, Tensor, Tensor | None]  # hidden [tokens, width], weight and bias
# Is shown the final float32 logits [tokens, vocabulary] and the targets, a few tokens at a time and in order.
Observer = Callable[[Tensor, Tensor], object]


@dataclass(frozen=True)
class LogitTransform:
    """What a family does to its logits: cap * tanh(scale * logits / cap), or the scale alone."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale

    def at(self, temperature: float) -> "LogitTransform":
        """This, and then a division by the temperature."""
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)


@dataclass(frozen=True)
class _RowLogits:
    """What trained rows add to the logits of the tokens `ids`."""

    ids: Tensor
    added: Tensor  # [tokens, len(ids)]
    gradient: Tensor  # the same shape, to be filled with that of each token's own loss


@torch.no_grad()
def _losses_and_gradients(
    inputs: HeadInputs,
    targets: Tensor,
    transform: LogitTransform,
    wanted: Sequence[bool],
    token_weights: Tensor | None = None,
    observe: Observer | None = None,
    rows: _RowLogits | None = None,
) -> tuple[Tensor, list[Tensor | None]]:
    """Each token's float32 cross entropy, and the `wanted` gradients of their weighted sum."""
    hidden, weight, bias = inputs
    weight = weight.to(hidden.dtype)
    d_hidden = torch.empty_like(hidden) if wanted[0] else None
    d_weight = torch.zeros_like(weight) if wanted[1] else None
    d_bias = weight.new_zeros(len(weight)) if wanted[2] else None
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    size = _chunk_tokens(len(weight), hidden.device)
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        logits = torch.nn.functional.linear(hidden[chunk], weight, bias)
        if rows:
            logits.index_add_(1, rows.ids, rows.added[chunk])
        if observe:
            show_logits(observe, logits, targets[chunk], transform)
        differentiate = any(wanted) or bool(rows and rows.added.requires_grad)
        losses[chunk], d_logits = _cross_entropy(logits, targets[chunk], transform, differentiate)
        if token_weights is not None:
            d_logits.mul_(token_weights[chunk, None])
        elif rows:
            rows.gradient[chunk] = d_logits[:, rows.ids]
        if d_hidden is not None:
            torch.mm(d_logits, weight, out=d_hidden[chunk])
        if d_weight is not None:
            d_weight.addmm_(d_logits.T, hidden[chunk])
        if d_bias is not None:
            d_bias += d_logits.sum(0)
        del logits, d_logits  # before the next chunk's are made
    return losses, [d_hidden, d_weight, d_bias]


@torch.no_grad()
def show_logits(
    observe: Observer, logits: Tensor, targets: Tensor, transform: Callable[[Tensor], Tensor] = lambda x: x
) -> None:
    for start in range(0, len(targets), _TILE_TOKENS):
        tile = slice(start, start + _TILE_TOKENS)
        observe(transform(logits[tile].float()), targets[tile])


def _shared_weight(d_logprobs: Tensor) -> Tensor | None:
    """The weight of every token's cross entropy, if they are known to have the same.

    The gradient of `logprobs.sum()` is one number, broadcast. The stride shows that with no host sync.
    """
    return -d_logprobs[:1].sum() if len(d_logprobs) <= 1 or d_logprobs.stride(0) == 0 else None


def _scale_rows(d_hidden: Tensor, d_logprobs: Tensor) -> Tensor:
    if (shared := _shared_weight(d_logprobs)) is not None:
        return d_hidden * shared
    return torch.mul(d_hidden, -d_logprobs[:, None], out=torch.empty_like(d_hidden))


class _FrozenHeadLogprobs(torch.autograd.Function):
    """Joins cross entropies to `hidden`, given the gradient of each for its own row."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, losses: Tensor, d_hidden: Tensor | None) -> Tensor:
        ctx.save_for_backward(d_hidden)
        return -losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_logprobs: Tensor) -> tuple[Tensor | None, ...]:
        (d_hidden,) = ctx.saved_tensors
        return _scale_rows(d_hidden, d_logprobs), None, None


class _TrainedHeadLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[..., Any], wanted: Sequence[bool], *inputs: Tensor) -> Tensor:
        losses, gradients = compute(inputs, wanted=wanted)
        # The Parameters themselves: ZeRO-3 frees their data, and gathers it again before backward.
        ctx.save_for_backward(*gradients, *inputs)
        ctx.compute, ctx.wanted = compute, wanted
        return -losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_logprobs: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight, d_bias, *inputs = ctx.saved_tensors
        if (shared := _shared_weight(d_logprobs)) is not None:
            d_weight, d_bias = (None if summed is None else summed * shared for summed in (d_weight, d_bias))
        else:
            wanted = (False, *ctx.wanted[1:])
            _, (_, d_weight, d_bias) = ctx.compute(
                inputs, wanted=wanted, token_weights=-d_logprobs, observe=None
            )
        return None, None, None if d_hidden is None else _scale_rows(d_hidden, d_logprobs), d_weight, d_bias


def _chunk_tokens(vocabulary: int, device: torch.device) -> int:
    if device.type == "cpu":
        return max(_CPU_CHUNK_ELEMENTS // vocabulary, 1)
    elements = _KERNEL_CHUNK_ELEMENTS if triton_runs_on(device) else _CHUNK_ELEMENTS
    return max(elements // vocabulary // _TILE_TOKENS, 1) * _TILE_TOKENS


def _cross_entropy(
    logits: Tensor, targets: Tensor, transform: LogitTransform, differentiate: bool
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and `logits` overwritten with its gradient if that is wanted."""
    if triton_runs_on(logits.device):
        from loftshard.kernels.cross_entropy import cross_entropy_in_place

        return cross_entropy_in_place(logits, targets, transform.scale, transform.cap, differentiate), logits
    final = transform(logits.float())
    log_probabilities = final.log_softmax(-1)
    losses = -log_probabilities.gather(1, targets[:, None])[:, 0]
    if differentiate:
        gradient = log_probabilities.exp_()
        gradient.scatter_add_(1, targets[:, None], gradient.new_full((len(targets), 1), -1.0))
        if transform.cap is not None:
            gradient *= 1 - (final / transform.cap) ** 2
        logits.copy_(gradient if transform.scale == 1 else gradient.mul_(transform.scale))
    return losses, logits


class Head(nn.Module):
    """Gives logits or log-probabilities. Both go through `forward`, so that ZeRO-3 gathers the weight."""

    def __init__(self, stock: nn.Linear, transform: LogitTransform | None) -> None:
        super().__init__()
        self.weight, self.bias = stock.weight, stock.bias
        self.in_features, self.out_features = stock.in_features, stock.out_features
        self.transform = transform  # None where the probe could not tell
        self.rows: tuple[TokenRows, ...] = ()  # at most one; in a tuple, since the model registers it

    def forward(self, hidden: Tensor, use: Callable[[HeadInputs], Any] | None = None) -> Any:
        """The logits; or what `use` makes of the states and the gathered parameters."""
        if use is not None:
            return use((hidden, self.weight, self.bias))
        logits = nn.functional.linear(hidden, self.weight.to(hidden.dtype), self.bias)
        for rows in self.rows:
            logits.index_add_(-1, rows.ids, rows.logits(hidden))
        return logits

    def logprobs(
        self, hidden: Tensor, targets: Tensor, observe: Observer | None = None, temperature: float = 1.0
    ) -> Tensor:
        """The float32 log-probability of each of `targets` [tokens], from `hidden` [tokens, width]."""
        if not self.rows:
            return self._logprobs(hidden, targets, observe, None, temperature)
        added = self.rows[0].logits(hidden)
        rows = _RowLogits(self.rows[0].ids, added, torch.empty_like(added))
        logprobs = self._logprobs(hidden, targets, observe, rows, temperature)
        return logprobs + _FrozenHeadLogprobs.apply(added, torch.zeros_like(logprobs), rows.gradient)

    def _logprobs(
        self,
        hidden: Tensor,
        targets: Tensor,
        observe: Observer | None,
        rows: _RowLogits | None,
        temperature: float,
    ) -> Tensor:
        assert self.transform is not None
        # `self.weight` would gather the weight here, and keep it for the whole pass.
        trained = {
            name for name, parameter in self.named_parameters(recurse=False) if parameter.requires_grad
        }
        wanted = [
            torch.is_grad_enabled() and wish
            for wish in (hidden.requires_grad, "weight" in trained, "bias" in trained)
        ]
        transform = self.transform.at(temperature)
        compute = partial(
            _losses_and_gradients, targets=targets, transform=transform, observe=observe, rows=rows
        )
        if trained:
            return self(hidden, lambda inputs: _TrainedHeadLogprobs.apply(compute, wanted, *inputs))
        # A frozen head stays out of the graph, or ZeRO-3 would gather it again for a backward that never reads it.
        losses, (d_hidden, _, _) = self(hidden.detach(), partial(compute, wanted=wanted))
        return _FrozenHeadLogprobs.apply(hidden, losses, d_hidden)


def swap_head(causal_lm: Any) -> ComputePath:
    """A head that does more than multiply stays as it is. Like a `Head`, it says that no transform is known."""
    stock = causal_lm.get_output_embeddings()
    if not multiplies_plainly(stock) or {name for name, _ in stock.named_parameters()} - {"weight", "bias"}:
        stock.transform = None
        return ComputePath("full logits", "the head is not a plain linear layer")
    name = next(name for name, module in causal_lm.named_modules() if module is stock)
    found = probe_logit_transform(causal_lm)
    causal_lm.set_submodule(name, Head(stock, None if isinstance(found, str) else found))
    return ComputePath("full logits", found) if isinstance(found, str) else ComputePath("chunked")


class _DecoderOutput(BaseModelOutputWithPast):
    """Has every family's optional outputs, such as router logits, and leaves them empty."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


def probe_logit_transform(causal_lm: Any) -> LogitTransform | str:
    """Run the stock forward around a stub decoder and head, and fit a scale and a cap to what comes out.

    No weights are needed. A string is the reason why the family's own forward must be used instead.
    """
    decoder, head = model_body(causal_lm), causal_lm.get_output_embeddings()
    if decoder is causal_lm or decoder is head:  # some families call their head `decoder`
        return "the model has no decoder that runs without its head"
    hidden = torch.linspace(1, 2, head.in_features).view(1, 1, -1)
    logits = torch.linspace(-40, 40, head.out_features).view(1, 1, -1)
    logits[..., :2] = torch.tensor([2.0**-10, 2.0**20])  # one too small to feel a cap, one that reaches it
    seen: list[Tensor] = []

    def stub_head(given: Tensor) -> Tensor:
        seen.append(given)
        return logits.clone()

    def stub_decoder(*_: Any, **__: Any) -> _DecoderOutput:
        return _DecoderOutput(last_hidden_state=hidden.clone())

    with replaced_forward(decoder, stub_decoder), replaced_forward(head, stub_head):
        try:
            final = causal_lm(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=False).logits.float()
        except Exception as error:  # A family's code may raise anything on stubs.
            return raised(error)
    if len(seen) != 1 or not torch.equal(seen[0].float(), hidden):
        return "the model changes the hidden states between its decoder and its head"
    if final.shape != logits.shape:
        return "the model changes the number of logits"
    scale = float(f"{final[0, 0, 0] / logits[0, 0, 0]:.6g}")
    top = float(final[0, 0, 1])
    transform = LogitTransform(scale, None if math.isclose(top, scale * 2.0**20, rel_tol=1e-3) else top)
    if not torch.allclose(transform(logits), final, rtol=1e-5, atol=1e-5):
        return "the model does more to its logits than scale and soft-cap them"
    return transform
