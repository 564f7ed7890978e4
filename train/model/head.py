"""The output head, and a probe of what the family does between its decoder and its logits."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from prep.source.anatomy import multiplies_plainly
from train.model.loss import HeadInputs, KnownGradients, LogitTransform, loss_and_gradients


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
