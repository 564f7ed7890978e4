"""Convolutions and recurrences that start afresh at each packed example.

A mixer stays transformers' module. Only the functions that mix its tokens are replaced: by the `fla` package's
kernels over `cu_seqlens` on a GPU, and elsewhere by transformers' PyTorch code, one example at a time.
Outside `segmented`, as in generation, they are the stock ones.
"""

import importlib
import inspect
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from prep.errors import first_line
from prep.hf.layer.mixers import Function, Kernel, find_mixers, kernels_of, route_kernels
from train.model.attention import Segments, current_segments, segmented
from train.model.layer import QuantizedLayer
from train.model.options import ModelOptions
from train.model.paths import ComputePath

_CONVOLUTION = "causal_conv1d_fn"
_STATE_SPACE = "mamba_chunk_scan_combined"
_SCANS = ("chunk_gated_delta_rule", "chunk_kda", _STATE_SPACE)  # their tensors are [rows, length, ...]
_FLA_CHUNK = 64
_INSTALL = "pip install 'loftshard[fla]'"


def segment_mixers(causal_lm: nn.Module, options: ModelOptions) -> ComputePath | None:
    """Have each mixer keep to the current segments. Returns the path that they take, or None if there are none."""
    mixers = find_mixers(causal_lm)
    if not mixers:
        return None
    reason = _why_not_fla(options)
    for mixer in mixers:
        route_kernels(mixer, partial(_segmented_kernel, use_fla=reason is None))
    names = {kernel.name for mixer in mixers for kernel in kernels_of(type(mixer)).values()}
    if _CONVOLUTION not in names or "selective_scan_fn" in names:
        return ComputePath("transformers'", "fla has no kernel for them")
    return ComputePath("PyTorch", reason) if reason else ComputePath("fla")


def pass_segments(layer: QuantizedLayer) -> None:
    """Make the segments an argument of a layer with a mixer, so that its recomputation in backward has them."""
    if not find_mixers(layer.module):
        return
    stock_forward = layer.stock_forward

    def forward(*args: Any, segments: Segments | None = None, **kwargs: Any) -> Any:
        with segmented(segments):
            return stock_forward(*args, **kwargs)

    layer.stock_forward = forward
    layer.module.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, "segments": current_segments()}), with_kwargs=True
    )


def _why_not_fla(options: ModelOptions) -> str | None:
    if options.device.type != "cuda":
        return f"fla's kernels need a GPU and an extra: {_INSTALL}"
    if options.dtype is not torch.bfloat16:
        return "fla's kernels are used in bf16 only"
    try:
        importlib.import_module("fla.ops.gated_delta_rule")
    except ImportError as error:
        return f"far slower than fla's kernels, which need an extra: {_INSTALL}; {first_line(error)}"
    return None


def _segmented_kernel(kernel: Kernel, use_fla: bool) -> Function:
    if kernel.name not in (_CONVOLUTION, *_SCANS):
        return kernel
    signature = inspect.signature(kernel.pytorch)

    def run(*args: Any, **kwargs: Any) -> Any:
        if (segments := current_segments()) is None:
            return kernel(*args, **kwargs)
        known = {name: value for name, value in kwargs.items() if name in signature.parameters}
        arguments = signature.bind(*args, **known).arguments
        on_gpu = use_fla and args[0].is_cuda  # a dry run is on the CPU
        if kernel.name == _CONVOLUTION:
            plain = arguments.get("dilation", 1) == 1 and arguments.get("activation") in (
                None,
                "silu",
                "swish",
            )
            if on_gpu and plain:
                return _fla_convolution(segments, **arguments)
            return _convolve_apart(kernel, segments, **arguments)
        if on_gpu:
            return (_fla_state_space if kernel.name == _STATE_SPACE else _fla_delta_rule)(
                segments, **arguments
            )
        return _scan_apart(kernel, segments, arguments)

    return run


def _convolve_apart(
    kernel: Kernel, segments: Segments, hidden_states: Tensor, weight: Tensor, **details: Any
) -> Tensor:
    """[rows, channels, length]. The examples are laid out with as many zeros between them as the filter reaches."""
    rows, channels, length = hidden_states.shape
    if len(segments.lengths) == rows:
        return kernel.reference(hidden_states, weight, **details)
    reach = (weight.shape[-1] - 1) * details.get("dilation", 1)
    tokens = torch.arange(rows * length, device=hidden_states.device)
    places = tokens + reach * torch.searchsorted(segments.cu_seqlens[1:], tokens, right=True)
    spaced = hidden_states.new_zeros(rows * length + reach * len(segments.lengths), channels)
    spaced = spaced.index_copy(0, places, hidden_states.mT.flatten(0, 1))
    output = kernel.reference(spaced.T[None], weight, **details)
    return output[0].T.index_select(0, places).view(rows, length, channels).mT


def _scan_apart(kernel: Kernel, segments: Segments, arguments: dict[str, Any]) -> Any:
    """Run the scan on each example. With no cache there is no state to return."""
    rows, length = next(iter(arguments.values())).shape[:2]
    if len(segments.lengths) == rows:
        return kernel.reference(**arguments)
    pieces = {
        name: value.flatten(0, 1)[None].split(segments.lengths, dim=1)
        for name, value in arguments.items()
        if isinstance(value, Tensor) and value.ndim > 2
    }
    results = [
        kernel.reference(**arguments | dict(zip(pieces, example, strict=True)))
        for example in zip(*pieces.values(), strict=True)
    ]
    paired = isinstance(results[0], tuple)
    output = torch.cat([result[0] if paired else result for result in results], dim=1)
    output = output[0].unflatten(0, (rows, length))
    return (output, None) if paired else output


def _over_examples(
    function: Function, segments: Segments, tensors: Sequence[Tensor], multiple: int = 1, **details: Any
) -> Tensor:
    """Call one of fla's kernels on [rows, length, ...] tensors, as a single row of packed examples.

    fla would compile and tune afresh for each number of rows, and for a row shorter than its chunk. So a row
    is padded to that length, and to a `multiple`. The padding belongs to no example, and no kernel reads it.
    """
    rows, length = tensors[0].shape[:2]
    tokens, flat = rows * length, [tensor.flatten(0, 1) for tensor in tensors]
    if spare := max(_FLA_CHUNK - tokens, -tokens % multiple):
        flat = [torch.cat([tensor, tensor.new_zeros(spare, *tensor.shape[1:])]) for tensor in flat]
    output, _ = function(*(tensor[None] for tensor in flat), **_bounds(segments), **details)
    return (output[:, :tokens] if spare else output).reshape(rows, length, *output.shape[2:])


@lru_cache(maxsize=1)
def _bounds(segments: Segments) -> dict[str, Tensor]:
    """The same tensors for every layer, since fla caches its tables of chunks by their identity."""
    on_host = torch.tensor([0, *segments.lengths], device="cpu").cumsum(0)
    return {"cu_seqlens": segments.cu_seqlens.long(), "cu_seqlens_cpu": on_host}


def _fla_convolution(
    segments: Segments,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    from fla.modules.causal_conv1d import causal_conv1d

    details = {"weight": weight, "bias": bias, "activation": activation}
    # Triton compiles this kernel once for token counts that are multiples of 16, and again for the others.
    return _over_examples(causal_conv1d, segments, [hidden_states.mT.contiguous()], 16, **details).mT


def _fla_delta_rule(
    segments: Segments,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """`g` is the log of the decay: one for each head, or one for each of its channels."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda

    if g.ndim == 3 and _miscompiles_head_decay(g.device):
        g = g[..., None].expand(*g.shape, key.shape[-1])
    kernel = chunk_gated_delta_rule if g.ndim == 3 else chunk_kda
    tensors = query, key, value, g, beta
    return _over_examples(kernel, segments, tensors, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel), None


def _fla_state_space(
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

    return torch.cuda.get_device_capability(device)[0] == 9 and TorchVersion(triton.__version__) < "3.7.1"
