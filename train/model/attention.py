"""Attention that keeps packed examples apart, plugged into transformers' attention and mask interfaces.

`cu_seqlens` travels where the mask would, so it reaches every layer, and its recomputation,
in any family. Outside `segmented`, as in generation, the masks and the attention are the stock ones.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from prep.hf.attention import sdpa_attention_forward, sdpa_mask
from train.kernels.attention import Gradients, cudnn_applies, cudnn_attention, flash_attention, why_not_flash
from train.model.paths import ComputePath

SEGMENTED = "loftshard"


@dataclass(frozen=True)
class Segments:
    """The examples of a [rows, length] batch, in the order of its flattened tokens."""

    cu_seqlens: Tensor  # int32 [examples + 1], on the device
    lengths: tuple[int, ...]
    window: int | None = None  # a token sees this many tokens, itself included

    @classmethod
    def of(cls, cu_seqlens: Tensor, device: torch.device) -> Self:
        """From `cu_seqlens` on the host."""
        return cls(cu_seqlens.to(device, non_blocking=True), tuple(cu_seqlens.diff().tolist()))

    @property
    def binding_window(self) -> int | None:
        """The window, unless every example fits in it."""
        return self.window if self.window and self.window < max(self.lengths) else None


@dataclass(frozen=True)
class RecordingSegments(Segments):
    """For a dry run. Attention notes each call's head size, its values' head size, and whether it has a soft cap."""

    calls: list[tuple[int, int, bool]] = field(default_factory=list)

    def path(self, device: torch.device, dtype: torch.dtype) -> ComputePath:
        """The slowest path that any of the calls would take on this device."""
        if any(capped for *_, capped in self.calls):
            return ComputePath("eager", "attention scores are soft-capped")
        for width, value_width, _ in self.calls:
            if reason := why_not_flash(device, dtype, width, value_width):
                return ComputePath("PyTorch SDPA", reason)
        return ComputePath("FlashAttention")


_current: ContextVar[Segments | None] = ContextVar("segments", default=None)


def current_segments() -> Segments | None:
    return _current.get()


@contextmanager
def segmented(segments: Segments | None) -> Iterator[None]:
    token = _current.set(segments)
    try:
        yield
    finally:
        _current.reset(token)


def _choose_kernel(
    query: Tensor, value: Tensor, rows: int, segments: Segments, softcap: float | None
) -> Literal["cudnn", "flash", "sdpa", "sdpa per example"]:
    """The one dispatch, for the stock layer and the fused one."""
    whole_rows = len(segments.lengths) == rows and segments.binding_window is None
    if softcap is not None or why_not_flash(query.device, query.dtype, query.shape[-1], value.shape[-1]):
        return "sdpa" if whole_rows else "sdpa per example"
    return "cudnn" if whole_rows and cudnn_applies(query, segments.lengths[0]) else "flash"


def attend(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, softcap: float | None = None
) -> Tensor:
    """Under autograd: [rows, heads, length, width] each -> [rows, length, heads, width]."""
    rows, _, length, _ = query.shape
    kernel = _choose_kernel(query, value, rows, segments, softcap)
    if kernel in ("sdpa", "cudnn"):  # PyTorch's SDPA picks cuDNN itself.
        return _attend_causally(query, key, value, scale, None, softcap).transpose(1, 2)
    flat = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)]
    if kernel == "flash":
        output, _ = _flash(flat, segments, scale)
    else:
        window = segments.binding_window
        examples = zip(*(t.transpose(0, 1)[None].split(segments.lengths, dim=2) for t in flat), strict=True)
        outputs = [
            _attend_causally(q, k, v, scale, window, softcap)[0].transpose(0, 1) for q, k, v in examples
        ]
        output = torch.cat(outputs)
    return output.unflatten(0, (rows, length))


def attend_with_backward(
    qkv: Sequence[Tensor], rows: int, head_width: int, segments: Segments, scale: float
) -> tuple[Tensor, Gradients]:
    """For a hand-written backward: the output, and a function from its gradient to those of `qkv`.

    Inputs, output and all gradients are [tokens, heads * head_width]; all but the inputs are contiguous.
    """
    tokens = qkv[0].shape[0]
    query, key, value = heads = [part.view(tokens, -1, head_width) for part in qkv]
    kernel = _choose_kernel(query, value, rows, segments, None)
    if kernel == "cudnn":
        output, gradients = cudnn_attention(query, key, value, rows, scale)
    elif kernel == "flash":
        output, gradients = _flash(heads, segments, scale)
    else:
        output, gradients = _through_autograd(heads, rows, segments, scale)
    shape = output.shape

    def flat_gradients(d_output: Tensor) -> list[Tensor]:
        return [gradient.reshape(tokens, -1).contiguous() for gradient in gradients(d_output.view(shape))]

    return output.reshape(tokens, -1).contiguous(), flat_gradients


def _flash(qkv: Sequence[Tensor], segments: Segments, scale: float) -> tuple[Tensor, Gradients]:
    query, key, value = qkv
    longest, window = max(segments.lengths), segments.binding_window
    return flash_attention(query, key, value, segments.cu_seqlens, longest, scale, window)


def _through_autograd(
    qkv: Sequence[Tensor], rows: int, segments: Segments, scale: float
) -> tuple[Tensor, Gradients]:
    leaves = [part.detach().requires_grad_() for part in qkv]
    with torch.enable_grad():
        query, key, value = (leaf.unflatten(0, (rows, -1)).transpose(1, 2) for leaf in leaves)
        output = attend(query, key, value, segments, scale)
    return output.detach(), lambda d_output: torch.autograd.grad(output, leaves, d_output)


def _attend_causally(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    length, grouped = query.shape[2], query.shape[1] != key.shape[1]
    if softcap is None and (window is None or window >= length):
        return scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=grouped
        )
    visible = (
        torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - (window or length))
    )
    if softcap is None:
        return scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=grouped)
    return _attend_capped(query, key, value, visible, scale, softcap)


def _attend_capped(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scale: float, cap: float
) -> Tensor:
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    scores = torch.tanh(query @ key.mT * (scale / cap)) * cap
    scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def _mask(**details: Any) -> Segments | Tensor | None:
    if segments := _current.get():
        return replace(segments, window=details.get("local_size"))
    if getattr(details.get("config"), "attn_logit_softcapping", None) is not None:
        details["allow_is_causal_skip"] = False
    return sdpa_mask(**details)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    **details: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if isinstance(attention_mask, RecordingSegments):
        attention_mask.calls.append((query.shape[-1], value.shape[-1], softcap is not None))
    if isinstance(attention_mask, Segments):
        return attend(query, key, value, attention_mask, scale, softcap).contiguous(), None
    if softcap is not None:
        return _attend_capped(query, key, value, attention_mask, scale, softcap).transpose(
            1, 2
        ).contiguous(), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, scaling=scale, **details)


AttentionInterface.register(SEGMENTED, _attention)
AttentionMaskInterface.register(SEGMENTED, _mask)
