"""The output head, and a probe of what the family does between its decoder and its logits.

The head's cross entropy, a few tokens at a time, so that the full logits never exist.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from prep.hf.structure import multiplies_plainly
from train.kernels.dispatch import triton_runs_on

# Logits held at once. An accelerator needs hundreds of tokens per product to stay busy.
_CHUNK_ELEMENTS = 2**26
_KERNEL_CHUNK_ELEMENTS = 2**27  # the kernel makes no float32 copies of them
_CPU_CHUNK_ELEMENTS = 2**23
_TILE_TOKENS = 128

HeadInputs = tuple[Tensor, Tensor, Tensor | None]  # hidden [tokens, width], weight and bias


@dataclass(frozen=True)
class LogitTransform:
    """What a family does to its logits: cap * tanh(scale * logits / cap), or the scale alone."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale


@torch.no_grad()
def loss_and_gradients(
    inputs: HeadInputs, targets: Tensor, transform: LogitTransform, wanted: Sequence[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """The summed cross entropy in float32, and its `wanted` gradients, made while each chunk's logits are at hand."""
    hidden, weight, bias = inputs
    weight = weight.to(hidden.dtype)
    d_hidden = torch.empty_like(hidden) if wanted[0] else None
    d_weight = torch.zeros_like(weight) if wanted[1] else None
    d_bias = weight.new_zeros(len(weight)) if wanted[2] else None
    total = hidden.new_zeros((), dtype=torch.float32)
    size = _chunk_tokens(len(weight), hidden.device)
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        logits = torch.nn.functional.linear(hidden[chunk], weight, bias)
        loss, d_logits = _cross_entropy(logits, targets[chunk], transform, any(wanted))
        total += loss
        if d_hidden is not None:
            torch.mm(d_logits, weight, out=d_hidden[chunk])
        if d_weight is not None:
            d_weight.addmm_(d_logits.T, hidden[chunk])
        if d_bias is not None:
            d_bias += d_logits.sum(0)
        del logits, d_logits  # before the next chunk's are made
    return total, [d_hidden, d_weight, d_bias]


class KnownGradients(torch.autograd.Function):
    """Joins a loss to its inputs, given its gradient for each. Backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any, total: Tensor, gradients: Sequence[Tensor | None], *inputs: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(*gradients)
        return total.detach()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if saved is None else saved * d_loss for saved in ctx.saved_tensors)


def _chunk_tokens(vocabulary: int, device: torch.device) -> int:
    if device.type == "cpu":
        return max(_CPU_CHUNK_ELEMENTS // vocabulary, 1)
    elements = _KERNEL_CHUNK_ELEMENTS if triton_runs_on(device) else _CHUNK_ELEMENTS
    return max(elements // vocabulary // _TILE_TOKENS, 1) * _TILE_TOKENS


def _cross_entropy(
    logits: Tensor, targets: Tensor, transform: LogitTransform, differentiate: bool
) -> tuple[Tensor, Tensor]:
    """The summed loss, and `logits` overwritten with its gradient if that is wanted."""
    if triton_runs_on(logits.device):
        from train.kernels.cross_entropy import cross_entropy_in_place

        return cross_entropy_in_place(
            logits, targets, transform.scale, transform.cap, differentiate
        ).sum(), logits
    final = transform(logits.float())
    log_probabilities = final.log_softmax(-1)
    loss = -log_probabilities.gather(1, targets[:, None]).sum()
    if differentiate:
        gradient = log_probabilities.exp_()
        gradient.scatter_add_(1, targets[:, None], gradient.new_full((len(targets), 1), -1.0))
        if transform.cap is not None:
            gradient *= 1 - (final / transform.cap) ** 2
        logits.copy_(gradient if transform.scale == 1 else gradient.mul_(transform.scale))
    return loss, logits


class Head(nn.Module):
    """Gives logits, or their summed loss. Both go through `forward`, so that ZeRO-3 gathers the weight."""

    def __init__(self, stock: nn.Linear, transform: LogitTransform | None) -> None:
        super().__init__()
        self.weight, self.bias = stock.weight, stock.bias
        self.in_features, self.out_features = stock.in_features, stock.out_features
        self.transform = transform  # None where the probe could not tell

    def forward(self, hidden: Tensor, use: Callable[[HeadInputs], Any] | None = None) -> Any:
        """The logits; or what `use` makes of the states and the gathered parameters."""
        if use is None:
            return nn.functional.linear(hidden, self.weight.to(hidden.dtype), self.bias)
        return use((hidden, self.weight, self.bias))

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The sum of the cross entropies of `hidden` [tokens, width] against `targets` [tokens], in float32."""
        assert self.transform is not None
        # `self.weight` would gather the weight here, and keep it for the whole pass.
        trained = {
            name for name, parameter in self.named_parameters(recurse=False) if parameter.requires_grad
        }
        wanted = [
            torch.is_grad_enabled() and wish
            for wish in (hidden.requires_grad, "weight" in trained, "bias" in trained)
        ]
        compute = partial(loss_and_gradients, targets=targets, transform=self.transform, wanted=wanted)
        if trained:
            return self(hidden, lambda inputs: KnownGradients.apply(*compute(inputs), *inputs))
        # A frozen head stays out of the graph, or ZeRO-3 would gather it again for a backward that never reads it.
        total, gradients = self(hidden.detach(), compute)
        return KnownGradients.apply(total, gradients, hidden, None, None)


def swap_head(causal_lm: Any) -> None:
    """A head that does more than multiply stays as it is. Like a `Head`, it says that no transform is known."""
    stock = causal_lm.get_output_embeddings()
    if multiplies_plainly(stock) and {name for name, _ in stock.named_parameters()} <= {"weight", "bias"}:
        name = next(name for name, module in causal_lm.named_modules() if module is stock)
        causal_lm.set_submodule(name, Head(stock, probe_logit_transform(causal_lm)))
    else:
        stock.transform = None


class _DecoderOutput(BaseModelOutputWithPast):
    """Has every family's optional outputs, such as router logits, and leaves them empty."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


def probe_logit_transform(causal_lm: Any) -> LogitTransform | None:
    """Run the stock forward around a stand-in decoder and head, and fit a scale and a cap to what comes out.

    No weights are needed. None means that the family does something else, and its own forward must be used.
    """
    decoder, head = causal_lm.get_decoder(), causal_lm.get_output_embeddings()
    if decoder is causal_lm or decoder is head:  # some families call their head `decoder`
        return None
    hidden = torch.linspace(1, 2, head.in_features).view(1, 1, -1)
    logits = torch.linspace(-40, 40, head.out_features).view(1, 1, -1)
    logits[..., :2] = torch.tensor([2.0**-10, 2.0**20])  # one too small to feel a cap, one that reaches it
    seen: list[Tensor] = []

    def stand_in_head(given: Tensor) -> Tensor:
        seen.append(given)
        return logits.clone()

    decoder.forward = lambda *_, **__: _DecoderOutput(last_hidden_state=hidden.clone())
    head.forward = stand_in_head
    try:
        final = causal_lm(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=False).logits.float()
    except Exception:  # Whatever the stand-ins could not serve, the family's own forward can.
        return None
    finally:
        del decoder.forward, head.forward
    if len(seen) != 1 or not torch.equal(seen[0].float(), hidden) or final.shape != logits.shape:
        return None
    scale = float(f"{final[0, 0, 0] / logits[0, 0, 0]:.6g}")
    top = float(final[0, 0, 1])
    transform = LogitTransform(scale, None if math.isclose(top, scale * 2.0**20, rel_tol=1e-3) else top)
    return transform if torch.allclose(transform(logits), final, rtol=1e-5, atol=1e-5) else None
