"""Attention that keeps packed examples apart, plugged into transformers' attention and mask interfaces.

`cu_seqlens` travels where the mask would, so it reaches every layer, and its recomputation,
in any family. Outside `segmented`, as in generation, the masks and the attention are the stock ones.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from loftshard.data.prefix_tree import PrefixTree
from loftshard.hf.layer.attention import sdpa_attention_forward, sdpa_mask
from loftshard.kernels.attention import AttentionKernel, Gradients
from loftshard.kernels.attention.autograd import attention, forward_with_sinks
from loftshard.kernels.attention.blockwise import BlockwiseAttention
from loftshard.kernels.attention.both_ways import BothWays, later_pairs
from loftshard.kernels.attention.head_groups import ByHeadGroups
from loftshard.kernels.attention.operators import (
    USUAL_WIDTHS,
    CudnnOperator,
    FlashOperator,
    cudnn_applies,
    flash_takes,
)
from loftshard.kernels.dispatch import cached_choice, why_not_triton
from loftshard.kernels.target import target_of
from loftshard.model.compute import ComputePath
from loftshard.model.memory_estimate import head_groups

SEGMENTED = "loftshard"
_FLASH, _TRITON, _SDPA, _BLOCKWISE = "FlashAttention", "Triton", "PyTorch SDPA", "PyTorch in blocks"
_WIDEST_HEAD = 512


class Past(Protocol):
    """The decoder's cache of earlier tokens. It sees each call first, and returns None to leave that to the model."""

    def attend(
        self,
        segments: "Segments",
        qkv: Sequence[Tensor],
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor | None:
        """[tokens, heads, width] each, and so is the contiguous result."""

    def mix(self, segments: "Segments", name: str, arguments: Mapping[str, Any]) -> Tensor | None:
        """A mixer's kernel, by its name in transformers. Tensors have their tokens first, [rows, length, ...]."""


@dataclass(frozen=True)
class Segments:
    """The examples of a [rows, length] batch, in the order of its flattened tokens; or the nodes of its `tree`."""

    cu_seqlens: Tensor  # int32 [examples + 1], on the device
    lengths: tuple[int, ...]
    window: int | None = None  # a token sees this many tokens, itself included
    by_head_groups: bool = False  # whether attention is to save memory by taking a few heads at a time
    plain: bool = False  # whether attention and the mixers are to keep to plain PyTorch, as a reference
    past: Past | None = None  # only in decoding, which has no backward
    tree: PrefixTree | None = None  # With one, a token sees its ancestors too.
    two_way: "TwoWayRuns | None" = None  # only in a batch with images, of some models

    @classmethod
    def of(cls, cu_seqlens: Tensor, device: torch.device, tree: PrefixTree | None = None) -> Self:
        """From `cu_seqlens` on the host."""
        return cls(cu_seqlens.to(device, non_blocking=True), tuple(cu_seqlens.diff().tolist()), tree=tree)

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """A family may cut its masks down to the last queries, and in training it keeps them all."""
        if not all(
            isinstance(cut, slice) and not cut.start and cut.stop is cut.step is None for cut in index
        ):
            raise TypeError("the model cuts its attention mask")
        return self

    def run(self, mixing: "Mixing", *tensors: Tensor) -> Tensor:
        """Stock code mixes tokens only through here, where tracing can step in."""
        return mixing.function(self, *tensors)

    @property
    def binding_window(self) -> int | None:
        """The window, unless every example fits in it."""
        longest = self.tree.longest if self.tree else max(self.lengths)
        return self.window if self.window and self.window < longest else None

    @cached_property
    def reach(self) -> tuple[Tensor, Tensor]:
        """int32 [tokens] each: within a segment, the first token that a token sees, and the last that sees it."""
        token = torch.arange(sum(self.lengths), dtype=torch.int32, device=self.cu_seqlens.device)
        following = torch.searchsorted(self.cu_seqlens, token, right=True)
        firsts, lasts = self.cu_seqlens[following - 1], self.cu_seqlens[following] - 1
        if window := self.binding_window:
            return firsts.maximum(token - (window - 1)), lasts.minimum(token + (window - 1))
        return firsts, lasts


@dataclass(frozen=True)
class TwoWayRuns:
    """Runs of tokens that also see the later ones of their run, in the layers that have one of `windows`."""

    windows: frozenset[int | None]
    queries: Tensor
    keys: Tensor
    segments: Segments  # of those

    @classmethod
    def of(
        cls, runs: Sequence[tuple[int, int]], windows: frozenset[int | None], device: torch.device
    ) -> Self | None:
        queries, bounds = later_pairs(runs)
        queries = queries.to(device, non_blocking=True)
        return cls(windows, queries, queries + 1, Segments.of(bounds, device)) if len(queries) else None


@dataclass(frozen=True)
class Mixing:
    """A call of a kernel that mixes tokens. Its first `sequences` tensors, and its result, are [rows, length, ...]."""

    name: str  # with its constants, so that equal names are equal kernels
    size: Sequence[int] = field(repr=False)  # of its result
    dtype: torch.dtype
    sequences: int
    function: Callable[..., Tensor] = field(repr=False)  # of the segments and the tensors, under autograd
    # The same without autograd, which is quicker on the host. It takes the segments, the number of rows and the
    # tensors, all with their rows joined. It gives the result, and a function to the sequences' gradients.
    direct: Callable[..., tuple[Tensor, Gradients]] | None = field(repr=False)


@dataclass(frozen=True)
class AttentionKind:
    """What decides a call's kernel, besides the lengths of its examples."""

    width: int
    value_width: int
    capped: bool
    plain: bool  # it has no soft cap, no sinks and no window

    def path(self, device: torch.device, dtype: torch.dtype) -> ComputePath:
        order = target_of(device).attention
        prefers_triton = order[:1] != ("flash",) and self.width in USUAL_WIDTHS and not why_not_triton(device)
        if not (self.capped or prefers_triton) and flash_takes(device, dtype, self.width, self.value_width):
            return ComputePath(_FLASH)
        if device.type == "cpu":
            reason = "no GPU"
        elif dtype is not torch.bfloat16:
            reason = "the attention kernels need bf16"
        elif max(self.width, self.value_width) > _WIDEST_HEAD:
            reason = f"its heads are wider than {_WIDEST_HEAD}"
        elif not (reason := why_not_triton(device) or ""):
            return ComputePath(_TRITON)
        return ComputePath(_SDPA if self.plain and "sdpa" in order else _BLOCKWISE, reason)


_path_of = cached_choice(AttentionKind.path)


@dataclass(frozen=True)
class RecordingSegments(Segments):
    """For a dry run, in which attention notes the kind of each call."""

    calls: list[AttentionKind] = field(default_factory=list)

    def path(self, device: torch.device, dtype: torch.dtype) -> ComputePath:
        """The paths that the calls would take on this device."""
        paths = dict.fromkeys(call.path(device, dtype) for call in self.calls)
        reason = next((path.reason for path in paths if path.reason), None)
        return ComputePath(" and ".join(sorted({path.name for path in paths})) or "none", reason)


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
    qkv: Sequence[Tensor], rows: int, segments: Segments, scale: float, softcap: float | None, has_sinks: bool
) -> AttentionKernel | None:
    """The one dispatch, for the stock layer and the fused one. None stands for PyTorch's SDPA."""
    kernel = _kernel_for_heads(qkv, rows, segments, scale, softcap, has_sinks)
    if (runs := segments.two_way) and segments.window in runs.windows:
        # SDPA gives no logsumexp. With no rows, the runs are never taken for whole ones.
        inner = replace(runs.segments, plain=True) if segments.plain else runs.segments
        later = _kernel_for_heads(qkv, 0, inner, scale, softcap, False)
        kernel = BothWays(
            kernel or BlockwiseAttention(segments.lengths, None, scale, softcap),
            later or BlockwiseAttention(inner.lengths, None, scale, softcap),
            runs.queries,
            runs.keys,
        )
    if kernel and segments.by_head_groups and (groups := head_groups(qkv[1].shape[1])) > 1:
        return ByHeadGroups(kernel, groups)
    return kernel


def _kernel_for_heads(
    qkv: Sequence[Tensor], rows: int, segments: Segments, scale: float, softcap: float | None, has_sinks: bool
) -> AttentionKernel | None:
    query, window, capped = qkv[0], segments.binding_window, softcap is not None
    kind = AttentionKind(query.shape[2], qkv[2].shape[2], capped, not (capped or has_sinks or window))
    name = _BLOCKWISE if segments.plain else _path_of(kind, query.device, query.dtype).name
    if segments.tree:
        if name not in (_TRITON, _FLASH) or why_not_triton(query.device):
            return BlockwiseAttention(segments.lengths, window, scale, softcap, segments.tree)
        from loftshard.kernels.attention.triton_path import TritonAttention

        return TritonAttention.over_tree(segments.tree, window, scale, softcap, query.device)
    if name == _TRITON:
        from loftshard.kernels.attention.triton_path import TritonAttention, prepare

        whole_rows = (
            len(segments.lengths) == rows and not (window or capped) and kind.width == kind.value_width
        )
        if whole_rows and cudnn_applies(query, segments.lengths[0]):
            if not segments.by_head_groups:  # Beside a long pass, a pause to compile is nothing.
                prepare(qkv, scale, softcap)  # so that a later, packed batch does not stop to compile
            return CudnnOperator(rows, scale)
        return TritonAttention(*segments.reach, scale, softcap)
    if name == _FLASH:
        return FlashOperator(segments.cu_seqlens, max(segments.lengths), window, scale)
    return None if name == _SDPA else BlockwiseAttention(segments.lengths, window, scale, softcap)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Under autograd: [rows, heads, length, width] each -> [rows, length, heads, width]."""
    rows, heads, length, _ = query.shape
    qkv = (part.transpose(1, 2).flatten(0, 1).unflatten(0, (rows, length)) for part in (query, key, value))
    mixing = Mixing(
        f"attention({scale}, {softcap})", (rows, length, heads, value.shape[3]), query.dtype, 3,
        partial(_attend, scale, softcap), partial(_attend_directly, scale, softcap),
    )  # fmt: skip
    return segments.run(mixing, *qkv, *([] if sinks is None else [sinks]))


def _attend_directly(
    scale: float, softcap: float | None, segments: Segments, rows: int, *tensors: Tensor
) -> tuple[Tensor, Gradients]:
    output, gradients = attend_with_backward(tensors[:3], rows, segments, scale, softcap, *tensors[3:])
    return output.view(*tensors[0].shape[:2], -1), gradients


def _attend(
    scale: float, softcap: float | None, segments: Segments, query: Tensor, key: Tensor, value: Tensor,
    sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """[rows, length, heads, width] each."""
    rows = query.shape[0]
    query, key, value = qkv = [part.flatten(0, 1) for part in (query, key, value)]
    if segments.past and (cached := segments.past.attend(segments, qkv, scale, softcap, sinks)) is not None:
        return cached.unflatten(0, (rows, -1))
    kernel = _choose_kernel(qkv, rows, segments, scale, softcap, sinks is not None)
    output = attention(kernel, query, key, value, sinks) if kernel else _sdpa(qkv, rows, segments, scale)
    return output.unflatten(0, (rows, -1))


def attend_with_backward(
    qkv: Sequence[Tensor],
    rows: int,
    segments: Segments,
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Gradients]:
    """For a hand-written backward: the output, and a function from its gradient to those of `qkv`.

    The inputs are [tokens, heads, width]. The output and all gradients are contiguous [tokens, heads * width].
    """
    tokens = qkv[0].shape[0]
    query, key, value = heads = qkv
    if segments.past and (cached := segments.past.attend(segments, qkv, scale, softcap, sinks)) is not None:
        return cached.flatten(1), lambda _: []
    if kernel := _choose_kernel(heads, rows, segments, scale, softcap, sinks is not None):
        output, logsumexp = forward_with_sinks(kernel, query, key, value, sinks)
    else:
        with torch.enable_grad():
            heads = [part.detach().requires_grad_() for part in heads]
            output = _sdpa(heads, rows, segments, scale)

    def gradients(d_output: Tensor) -> list[Tensor]:
        d_output = d_output.view(output.shape)
        if kernel:
            found = kernel.backward(d_output, query, key, value, output, logsumexp)
        else:
            found = torch.autograd.grad(output, heads, d_output)
        return [gradient.reshape(tokens, -1).contiguous() for gradient in found]

    return output.detach().reshape(tokens, -1).contiguous(), gradients


def _sdpa(qkv: Sequence[Tensor], rows: int, segments: Segments, scale: float) -> Tensor:
    """[tokens, heads, width] each. Whole rows go in one call, and packed examples in one each."""

    def attend_to(examples: Sequence[Tensor], count: int) -> Tensor:
        query, key, value = (part.unflatten(0, (count, -1)).transpose(1, 2) for part in examples)
        grouped = query.shape[1] != key.shape[1]
        output = scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=grouped
        )
        return output.transpose(1, 2).flatten(0, 1)

    if len(segments.lengths) == rows:
        return attend_to(qkv, rows)
    return torch.cat([attend_to(e, 1) for e in zip(*(t.split(segments.lengths) for t in qkv), strict=True)])


def _attend_masked(
    qkv: Sequence[Tensor], visible: Tensor | None, scale: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """What SDPA cannot do, given its mask: as in generation, or with padding on the left."""
    query, key, value = (part.repeat_interleave(qkv[0].shape[1] // part.shape[1], dim=1) for part in qkv)
    scores = query @ key.mT * scale
    scores = scores if cap is None else torch.tanh(scores / cap) * cap
    if visible is None and query.shape[2] > 1:
        visible = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril()
    if visible is not None:
        scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
    weights = scores.softmax(-1, dtype=torch.float32)
    if sinks is not None:
        weights = weights * (scores.float().logsumexp(-1, keepdim=True) - sinks.view(-1, 1, 1)).sigmoid()
    return (weights.to(value.dtype) @ value).transpose(1, 2)


def _mask(**details: Any) -> Segments | Tensor | None:
    if segments := _current.get():
        return replace(segments, window=details.get("local_size"))
    return sdpa_mask(**details)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **details: Any,
) -> tuple[Tensor, None]:
    """`s_aux` is transformers' name for the sinks."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    plain = softcap is None and s_aux is None
    if isinstance(attention_mask, RecordingSegments):
        for name, given in details.items():
            if isinstance(given, Tensor) and given.is_floating_point():
                raise NotImplementedError(f"its attention takes `{name}`")
        widths = query.shape[-1], value.shape[-1]
        attention_mask.calls.append(
            AttentionKind(*widths, softcap is not None, plain and not attention_mask.window)
        )
    if isinstance(attention_mask, Segments):
        return attend(query, key, value, attention_mask, scale, softcap, s_aux).contiguous(), None
    if not plain:
        return _attend_masked((query, key, value), attention_mask, scale, softcap, s_aux).contiguous(), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, scaling=scale, **details)


AttentionInterface.register(SEGMENTED, _attention)
AttentionMaskInterface.register(SEGMENTED, _mask)
