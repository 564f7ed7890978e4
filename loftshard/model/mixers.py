"""Convolutions and recurrences that start afresh at each packed example, or go on from the fork in a prefix tree.

A mixer stays transformers' module. Only the functions that mix its tokens are replaced. On a GPU the convolution
and the gated delta rule get our Triton kernels, and the other scans get those of the `fla` package. Elsewhere
transformers' PyTorch code runs one example at a time. Outside `segmented`, as in generation, they are the stock ones.
"""

import inspect
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from loftshard.data.prefix_tree import PrefixTree
from loftshard.hf.layer.mixers import Function, Kernel, find_mixers, kernels_of, route_kernels
from loftshard.kernels.dispatch import tensor_cores_take, why_not_triton
from loftshard.kernels.mixers import WIDEST_KEY
from loftshard.model.attention import Mixing, Segments, current_segments, segmented
from loftshard.model.compute import ComputePath, ModelOptions
from loftshard.model.fla_scans import FLA_SCANS, why_not_fla
from loftshard.model.layer import QuantizedLayer

_CONVOLUTION = "causal_conv1d_fn"
_DELTA_RULE = "chunk_gated_delta_rule"


def segment_mixers(causal_lm: nn.Module, options: ModelOptions) -> ComputePath | None:
    """Have each mixer keep to the current segments. Returns the path that they take, or None if there are none."""
    mixers = find_mixers(causal_lm)
    if not mixers:
        return None
    names = {kernel.name for mixer in mixers for kernel in kernels_of(type(mixer)).values()}
    reason, from_fla = _why_not_triton(options), names & FLA_SCANS.keys()
    fast: dict[str, Function] = (
        {} if reason else {_CONVOLUTION: _triton_convolution, _DELTA_RULE: _triton_delta_rule}
    )
    if not reason and any(getattr(mixer, "head_k_dim", 0) > WIDEST_KEY for mixer in mixers):
        reason = f"its keys are wider than {WIDEST_KEY}"
    if from_fla and not (reason := why_not_fla(options)):
        fast |= FLA_SCANS
    for mixer in mixers:
        route_kernels(mixer, lambda kernel: _segmented_kernel(kernel, fast.get(kernel.name), options.device))
    if _CONVOLUTION not in names or "selective_scan_fn" in names:
        return ComputePath("transformers'", "there is no kernel for them")
    return ComputePath("PyTorch", reason) if reason else ComputePath("fla" if from_fla else "Triton")


def mixers_fork(causal_lm: nn.Module) -> bool:
    """Whether every mixer can go on from a shared prefix. Mamba's scans and Kimi's cannot."""
    names = {kernel.name for mixer in find_mixers(causal_lm) for kernel in kernels_of(type(mixer)).values()}
    return not names & {*FLA_SCANS, "selective_scan_fn"}


def pass_segments(layer: QuantizedLayer) -> None:
    """Make the segments an argument of a layer with a mixer, so that its recomputation in backward has them."""
    if not find_mixers(layer.module):
        return
    stock_forward = layer.stock_forward

    @wraps(stock_forward)
    def forward(*args: Any, segments: Segments | None = None, **kwargs: Any) -> Any:
        with segmented(segments):
            return stock_forward(*args, **kwargs)

    layer.stock_forward = forward
    layer.module.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, "segments": current_segments()}), with_kwargs=True
    )


def _why_not_triton(options: ModelOptions) -> str | None:
    narrow = tensor_cores_take(options.dtype, options.device)
    return why_not_triton(options.device) or (None if narrow else "the kernels need bf16")


def _segmented_kernel(kernel: Kernel, fast: Function | None, device: torch.device) -> Function:
    if kernel.name not in (_CONVOLUTION, _DELTA_RULE, *FLA_SCANS):
        return kernel
    signature = inspect.signature(kernel.pytorch)

    def mix(names: list[str], constants: dict[str, Any], segments: Segments, *tensors: Tensor) -> Tensor:
        arguments = constants | dict(zip(names, tensors, strict=True))
        if segments.past and (cached := segments.past.mix(segments, kernel.name, arguments)) is not None:
            return cached
        on_device = tensors[0].device.type == device.type  # A dry run is on the CPU.
        several = segments.lengths != (1,)  # A single token has other strides, and would compile afresh.
        if fast and on_device and several and not segments.plain and _covers(kernel, arguments):
            if kernel.name in FLA_SCANS:
                return fast(segments, **arguments)
            flat = {
                name: value.flatten(0, 1)
                for name, value in zip(names, tensors, strict=True)
                if value.ndim > 2
            }
            return fast(segments, False, **arguments | flat).unflatten(0, tensors[0].shape[:2])
        if kernel.name == _CONVOLUTION:
            return _convolve_apart(kernel, segments, arguments.pop("hidden_states").mT, **arguments).mT
        return _scan_apart(kernel, segments, arguments)

    def directly(
        names: list[str], constants: dict[str, Any], segments: Segments, _: int, *tensors: Tensor
    ) -> Any:
        return fast and fast(segments, True, **constants, **dict(zip(names, tensors, strict=True)))

    def run(*args: Any, **kwargs: Any) -> Any:
        if (segments := current_segments()) is None:
            return kernel(*args, **kwargs)
        known = {name: value for name, value in kwargs.items() if name in signature.parameters}
        arguments = signature.bind(*args, **known).arguments
        if kernel.name == _CONVOLUTION:
            arguments["hidden_states"] = arguments["hidden_states"].mT
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        constants = {name: value for name, value in arguments.items() if name not in tensors}
        like, names = tensors["value" if "value" in tensors else "hidden_states"], list(tensors)
        ours = fast and kernel.name not in FLA_SCANS and _covers(kernel, arguments)
        mixing = Mixing(
            f"{kernel.name}({names}, {constants}, {bool(fast)})", like.shape, like.dtype,
            sum(tensor.ndim > 2 for tensor in tensors.values()),
            partial(mix, names, constants), partial(directly, names, constants) if ours else None,
        )  # fmt: skip
        output = segments.run(mixing, *tensors.values())
        # With no cache there is no state to return.
        return output.mT if kernel.name == _CONVOLUTION else (output, None) if "value" in tensors else output

    return run


def _covers(kernel: Kernel, arguments: dict[str, Any]) -> bool:
    if kernel.name == _CONVOLUTION:
        return arguments.get("activation") in (None, "silu", "swish")
    return kernel.name != _DELTA_RULE or arguments["key"].shape[-1] <= WIDEST_KEY


def _triton_convolution(
    segments: Segments,
    with_backward: bool,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Any:
    """[tokens, channels]"""
    from loftshard.kernels.mixers.convolution import convolve, convolve_with_backward

    function = convolve_with_backward if with_backward else convolve
    return function(hidden_states, weight, bias, segments.reach, dilation, bool(activation), segments.tree)


def _triton_delta_rule(
    segments: Segments,
    with_backward: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> Any:
    """[tokens, heads, ...]"""
    from loftshard.kernels.mixers.delta_rule import gated_delta_rule, gated_delta_rule_with_backward

    function = gated_delta_rule_with_backward if with_backward else gated_delta_rule
    return function((query, key, value), g, beta, segments.lengths, use_qk_l2norm_in_kernel, segments.tree)


def _convolve_apart(
    kernel: Kernel, segments: Segments, hidden_states: Tensor, weight: Tensor, **details: Any
) -> Tensor:
    """[rows, channels, length]. The examples are laid out with as many zeros between them as the filter reaches.

    Before a node of a tree, its last ancestors take the place of the zeros.
    """
    rows, channels, length = hidden_states.shape
    if len(segments.lengths) == rows:
        return kernel.reference(hidden_states, weight, **details)
    reach = (weight.shape[-1] - 1) * details.get("dilation", 1)
    tokens = torch.arange(rows * length, device=hidden_states.device)
    places = tokens + reach * torch.searchsorted(segments.cu_seqlens[1:], tokens, right=True)
    spaced = hidden_states.new_zeros(rows * length + reach * len(segments.lengths), channels)
    spaced = spaced.index_copy(0, places, hidden_states.mT.flatten(0, 1))
    if segments.tree:
        gaps, ancestors = segments.tree.table(_gaps, reach, hidden_states.device)
        spaced = spaced.index_copy(0, gaps, hidden_states[0].T.index_select(0, ancestors))
    output = kernel.reference(spaced.T[None], weight, **details)
    return output[0].T.index_select(0, places).view(rows, length, channels).mT


def _gaps(tree: PrefixTree, reach: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The places before the nodes that hold an ancestor, and those ancestors."""
    starts, distances = tree.bounds[:-1], range(reach + 1)
    ancestors = tree.ancestors(distances)[1:, starts]
    places = starts + reach * np.arange(len(starts)) - np.array(distances)[1:, None]
    held = ancestors >= 0
    return torch.tensor(places[held], device=device), torch.tensor(ancestors[held], device=device)


def _scan_apart(kernel: Kernel, segments: Segments, arguments: dict[str, Any]) -> Tensor:
    """[rows, length, ...]. Run the scan on each example."""

    def scan(**given: Any) -> Tensor:
        result = kernel.reference(**arguments | given)
        return result[0] if isinstance(result, tuple) else result

    sequences = {
        name: value for name, value in arguments.items() if isinstance(value, Tensor) and value.ndim > 2
    }
    rows, length = next(iter(sequences.values())).shape[:2]
    if len(segments.lengths) == rows:
        return scan()
    pieces = (value.flatten(0, 1)[None].split(segments.lengths, dim=1) for value in sequences.values())
    examples = [dict(zip(sequences, example, strict=True)) for example in zip(*pieces, strict=True)]
    if segments.tree:
        outputs, states = [], {-1: None}
        for node, (parent, own) in enumerate(zip(segments.tree.parents.tolist(), examples, strict=True)):
            forked = {"initial_state": states[parent], "output_final_state": True}
            output, states[node] = kernel.reference(**arguments | own | forked)
            outputs.append(output)
    else:
        outputs = [scan(**example) for example in examples]
    return torch.cat(outputs, dim=1)[0].unflatten(0, (rows, length))
