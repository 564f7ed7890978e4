"""Attention that keeps packed examples apart, plugged into transformers' attention and mask interfaces.

The examples' boundaries travel where the mask would, so they reach every layer, and its recomputation,
in any family. Outside `segmented`, as in generation, the masks and the attention are the stock ones.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from train.kernels.attention import cudnn_applies, varlen_applies, varlen_by_hand

SEGMENTED = "loftshard"


@dataclass(frozen=True)
class Segments:
    """The examples of a [rows, length] batch, in the order of its flattened tokens."""

    cu_seqlens: Tensor  # int32 [examples + 1], on the device
    lengths: tuple[int, ...]
    window: int | None = None  # a token sees this many tokens, itself included

    @classmethod
    def of(cls, cu_seqlens: Tensor, device: torch.device) -> "Segments":
        """From `cu_seqlens` on the host."""
        return cls(cu_seqlens.to(device, non_blocking=True), tuple(cu_seqlens.diff().tolist()))

    @property
    def binding_window(self) -> int | None:
        """The window, unless every example fits in it."""
        return self.window if self.window and self.window < max(self.lengths) else None


_current: ContextVar[Segments | None] = ContextVar("segments", default=None)


@contextmanager
def segmented(segments: Segments | None) -> Iterator[None]:
    token = _current.set(segments)
    try:
        yield
    finally:
        _current.reset(token)


def attention_for(config: Any) -> str | None:
    """Our attention if the family's masks are only causal or sliding; else None, for transformers' choice."""
    family = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    capped = getattr(config, "attn_logit_softcapping", None) is not None
    fits = (
        family is not None
        and family._supports_attention_backend
        and family._supports_flash_attn  # so it never reads the mask itself
        and (family._supports_sdpa or capped)  # so it has no attention sinks
        and not getattr(config, "attention_chunk_size", None)
        and not getattr(config, "use_bidirectional_attention", False)
        and not getattr(config, "reorder_and_upcast_attn", False)
    )
    return SEGMENTED if fits else None


def attend(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, softcap: float | None = None
) -> Tensor:
    """[rows, heads, length, width] each -> [rows, length, heads, width]."""
    rows, _, length, _ = query.shape
    longest = max(segments.lengths)
    window = segments.binding_window
    flash = softcap is None and varlen_applies(query, value)
    if len(segments.lengths) == rows and window is None and (not flash or cudnn_applies(query, length)):
        return _attend_causally(query, key, value, scale, None, softcap).transpose(1, 2)
    flat = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)]
    if flash:
        output, _ = varlen_by_hand(flat[0], flat[1], flat[2], segments.cu_seqlens, longest, scale, window)
    else:
        examples = zip(*(t.transpose(0, 1)[None].split(segments.lengths, dim=2) for t in flat), strict=True)
        outputs = [
            _attend_causally(q, k, v, scale, window, softcap)[0].transpose(0, 1) for q, k, v in examples
        ]
        output = torch.cat(outputs)
    return output.unflatten(0, (rows, length))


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
    if isinstance(attention_mask, Segments):
        return attend(query, key, value, attention_mask, scale, softcap).contiguous(), None
    if softcap is not None:
        return _attend_capped(query, key, value, attention_mask, scale, softcap).transpose(
            1, 2
        ).contiguous(), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, scaling=scale, **details)


AttentionInterface.register(SEGMENTED, _attention)
AttentionMaskInterface.register(SEGMENTED, _mask)
