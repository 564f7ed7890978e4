"""The head's cross entropy, a few tokens at a time, so that the full logits never exist."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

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
