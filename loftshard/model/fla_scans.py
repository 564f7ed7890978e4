"""The scans that come from the `fla` package, over packed examples: Kimi's delta attention, and Mamba-2's."""

import importlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from loftshard.base.errors import first_line
from loftshard.hf.layer.mixers import Function
from loftshard.kernels.dispatch import is_hopper
from loftshard.model.attention import Segments
from loftshard.model.compute import ModelOptions

_FLA_CHUNK = 64
_INSTALL = "pip install 'loftshard[fla]'"


def why_not_fla(options: ModelOptions) -> str | None:
    if options.device.type != "cuda":
        return f"fla's kernels need a GPU and an extra: {_INSTALL}"
    if options.dtype is not torch.bfloat16:
        return "fla's kernels are used in bf16 only"
    try:
        importlib.import_module("fla.ops.kda")
    except ImportError as error:
        return f"far slower than fla's kernels, which need an extra: {_INSTALL}; {first_line(error)}"
    return None


def _over_examples(
    function: Function, segments: Segments, tensors: Sequence[Tensor], **details: Any
) -> Tensor:
    """Call one of fla's kernels on [rows, length, ...] tensors, as a single row of packed examples.

    fla would compile and tune afresh for each number of rows, and for a row shorter than its chunk. So a row
    is padded to that length. The padding belongs to no example, and no kernel reads it.
    """
    rows, length = tensors[0].shape[:2]
    tokens, flat = rows * length, [tensor.flatten(0, 1) for tensor in tensors]
    if spare := max(_FLA_CHUNK - tokens, 0):
        flat = [torch.cat([tensor, tensor.new_zeros(spare, *tensor.shape[1:])]) for tensor in flat]
    output, _ = function(*(tensor[None] for tensor in flat), **_bounds(segments), **details)
    return (output[:, :tokens] if spare else output).reshape(rows, length, *output.shape[2:])


@lru_cache(maxsize=1)
def _bounds(segments: Segments) -> dict[str, Tensor]:
    """The same tensors for every layer, since fla caches its tables of chunks by their identity."""
    on_host = torch.tensor([0, *segments.lengths], device="cpu").cumsum(0)
    return {"cu_seqlens": segments.cu_seqlens.long(), "cu_seqlens_cpu": on_host}


def _delta_attention(
    segments: Segments,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> Tensor:
    """The gated delta rule with a decay for each channel. `g` is its log."""
    from fla.ops.kda import chunk_kda

    tensors = query, key, value, g, beta
    return _over_examples(chunk_kda, segments, tensors, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)


def _state_space(
    segments: Segments,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    **_: Any,
) -> Tensor:
    """Mamba-2's scan is gated linear attention, with C as the queries, B as the keys and a decay of exp(A dt)."""
    from fla.ops.gla import chunk_gla
    from fla.ops.simple_gla import chunk_simple_gla

    dt = dt.float() if dt_bias is None else dt.float() + dt_bias
    dt = (nn.functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    query, key = (part.repeat_interleave(hidden_states.shape[2] // B.shape[2], dim=2) for part in (C, B))
    value, g = (hidden_states * dt[..., None]).to(hidden_states.dtype), A * dt
    if _miscompiles_head_decay(g.device):
        g = g[..., None].expand(key.shape)
    kernel = chunk_simple_gla if g.ndim == 3 else chunk_gla
    output = _over_examples(kernel, segments, (query, key, value, g), scale=1.0)
    return output if D is None else output + D[:, None] * hidden_states


def _miscompiles_head_decay(device: torch.device) -> bool:
    """On Hopper, Triton before 3.7.1 gets the backward of fla's kernels with a decay for each head wrong, and fla
    refuses to run it. Its kernels with a decay for each channel compute the same, more slowly."""
    import triton

    return is_hopper(device) and TorchVersion(triton.__version__) < "3.7.1"


FLA_SCANS: dict[str, Function] = {"chunk_kda": _delta_attention, "mamba_chunk_scan_combined": _state_space}
