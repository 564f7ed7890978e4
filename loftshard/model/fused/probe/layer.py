"""Recognize how a layer's children add to the residual stream, and then each of them.

With every child a stub that returns random values, each child's input shows where it came from.
"""

import inspect
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from loftshard.hf.dry_run import replaced_forward
from loftshard.model.attention import Segments
from loftshard.model.compute import raised
from loftshard.model.fused.probe.attention import probe_attention
from loftshard.model.fused.probe.experts import probe_experts
from loftshard.model.fused.probe.mlp import activated, probe_mlp
from loftshard.model.fused.probe.norm import looks_like_a_norm, probe_norm
from loftshard.model.fused.probe.stubs import Mismatch, close, draw, draw_tokens, replaced_tensor, require
from loftshard.model.fused.recipe import (
    Block,
    Call,
    Key,
    LayerInputRecipe,
    LayerRecipe,
    PartRecipe,
    StockRecipe,
    as_call,
    invoke,
)
from loftshard.model.layer import LowBitLinear, QuantizedLayer

_POSITION_STEP = 400_000  # Far positions show a scale that grows with the position.
_SCALAR = 0.75
_STRANGER = "loftshard_probe"  # a keyword that no layer knows
_NOT_RESIDUAL = "its parts do not each read the residual stream and add to it in turn"


@dataclass(frozen=True)
class _ChildCall:
    path: str
    call: Call
    key: Key  # of its first argument
    input: Tensor
    output: Tensor


def probe_layer(layer: QuantizedLayer, call: Call) -> LayerRecipe | str:
    """`call` is the layer's in a dry run. A string says why there is no recipe."""
    try:
        with torch.no_grad(), torch.random.fork_rng([]), evaluating(layer.module):
            torch.default_generator.manual_seed(0)
            return _probe(layer, {key: _for_probing(key, value) for key, value in call.items()})
    except Exception as error:  # A family's code may raise anything on stubs.
        return why_not(error)


def why_not(error: Exception, doing: str = "probing") -> str:
    return str(error) if isinstance(error, Mismatch) else raised(error, doing)


def _for_probing(key: Key, value: Any) -> Any:
    if key == "position_ids" and isinstance(value, Tensor):
        return value * _POSITION_STEP
    if isinstance(value, Tensor) and value.is_floating_point() and value.ndim == 3:
        return draw(*value.shape)
    if isinstance(value, MutableMapping):  # with what earlier layers have left there
        tensors = (isinstance(left, tuple) and all(map(torch.is_tensor, left)) for left in value.values())
        require(all(tensors), f"its {key} is a mapping")
        return type(value)({name: tuple(draw(*t.shape) for t in left) for name, left in value.items()})  # type: ignore[call-arg]
    return value


def _probe(layer: QuantizedLayer, call: dict[Key, Any]) -> LayerRecipe:
    module, width = layer.module, call[0].shape[-1]
    require(call[0].ndim == 3, "it has several residual streams")
    own = {n: t for n, t in module.state_dict().items() if "." not in n and n not in ("packed", "lora")}
    for name, tensor in own.items():
        require(tensor.numel() == len(own) == 1, f"the fused layer has no {name}")
    scalar = next(iter(own), None)
    parts = {matrix.name.removeprefix(f"{layer.spec.name}.").split(".")[0] for matrix in layer.spec.matrices}
    x = call[0] = draw_tokens(width)
    entries = _entries(call)
    with ExitStack() as stack:
        if scalar:
            stack.enter_context(replaced_tensor(module, scalar, torch.full((1,), _SCALAR, device="cpu")))
        output, children = _trace(layer, call, sorted(parts))
    require(entries == _entries(call), "it passes tensors to another layer")
    require(isinstance(output, Tensor), f"it returns a {type(output).__name__}, not a tensor")
    output, blocks = output / _SCALAR if scalar else output, []
    require(sorted(child.path for child in children if child.path in parts) == sorted(parts), _NOT_RESIDUAL)
    while children:
        before = children.pop(0) if children[0].path not in parts else None
        require(children and children[0].path in parts, _NOT_RESIDUAL)
        part = children.pop(0)
        require(close(part.input, before.output if before else x), _NOT_RESIDUAL)
        require(before is None or close(before.input, x), _NOT_RESIDUAL)
        last_matrix = None
        if isinstance(
            module.get_submodule(part.path), LowBitLinear
        ):  # The layer itself holds this part's matrices.
            require(children and children[0].path in parts, _NOT_RESIDUAL)
            last_matrix = children.pop(0)
        given = (last_matrix or part).output
        follows = children and children[0].path not in parts and close(children[0].input, given)
        after = children.pop(0) if follows else None
        update, total = after.output if after else given, children[0].input if children else output
        require(total.shape == x.shape, _NOT_RESIDUAL)
        ratio = ((total - x).double() * update).sum() / update.double().square().sum()
        multiplier = float(f"{ratio:.6g}")
        require(abs(multiplier) > 1e-4 and close(total, x + multiplier * update), _NOT_RESIDUAL)
        first, last = (probe_norm(module, norm.path, width) if norm else None for norm in (before, after))
        found = _layer_input(part, last_matrix, call) if last_matrix else _recognize(layer, part, call)
        blocks.append(Block(first, found, last, multiplier))
        x = total
    require(sum(bool(getattr(block.part, "sharing", None)) for block in blocks) < 2, "it shares keys twice")
    return LayerRecipe(width, tuple(blocks), scalar)


def _entries(call: Call) -> list[dict[Any, int]]:
    return [{n: id(left) for n, left in v.items()} for v in call.values() if isinstance(v, MutableMapping)]


def _trace(layer: QuantizedLayer, call: Call, parts: Sequence[str]) -> tuple[Any, list[_ChildCall]]:
    """The layer's output and its calls of its children, with each part returning a tensor or a pair."""
    kinds = [parameter.kind for parameter in inspect.signature(layer.stock_forward).parameters.values()]
    call = {**call, _STRANGER: True} if inspect.Parameter.VAR_KEYWORD in kinds else call
    linear = [isinstance(layer.module.get_submodule(part), LowBitLinear) for part in parts]
    *attempts, last = product(*([False] if each else [False, True] for each in linear))
    for pairs in attempts:
        with suppress(Exception):
            return _run_on_stubs(layer, call, dict(zip(parts, pairs, strict=True)))
    try:
        return _run_on_stubs(layer, call, dict(zip(parts, last, strict=True)))
    except (TypeError, ValueError, AttributeError) as error:
        raise Mismatch(_NOT_RESIDUAL) from error


def _run_on_stubs(layer: QuantizedLayer, call: Call, pairs: dict[str, bool]) -> tuple[Any, list[_ChildCall]]:
    children: list[_ChildCall] = []

    def record(path: str, child: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given, key = as_call(args, kwargs), 0 if args else "hidden_states"
        width = child.out_features if isinstance(child, LowBitLinear) else call[0].shape[-1]
        children.append(_ChildCall(path, given, key, given[key].clone(), draw_tokens(width)))

    def stub(path: str, *_: Any, **__: Any) -> Any:
        output = children[-1].output.clone()
        return (output, None) if pairs.get(path) else output

    with ExitStack() as stack:
        for path, child in layer.module.named_children():
            if path in pairs or looks_like_a_norm(child):
                hook = child.register_forward_pre_hook(partial(record, path), prepend=True, with_kwargs=True)
                stack.enter_context(hook)
                stack.enter_context(replaced_forward(child, partial(stub, path)))
        return invoke(layer.stock_forward, {**call, 0: call[0].clone()}), children


def _stock_recipe(child: _ChildCall, call: Call) -> StockRecipe:
    passed: dict[Key, Key] = {child.key: 0}
    constants = {}
    for key, value in child.call.items():
        if key in (child.key, _STRANGER):
            continue
        if key != 0 and key in call and call[key] is value:
            passed[key] = key
        elif value is None or isinstance(value, int | float | str):
            constants[key] = value
        else:
            sources = [source for source in call if source != 0 and call[source] is value]
            require(sources, f"it computes the argument {key} of {child.path}")
            passed[key] = sources[0]
    return StockRecipe(child.path, passed, constants, frozenset(call) if _STRANGER in child.call else None)


def _layer_input(gate: _ChildCall, output: _ChildCall, call: Call) -> LayerInputRecipe:
    for (key, given), is_gelu in product(call.items(), (False, True)):
        fits = key != 0 and isinstance(given, Tensor) and given.shape == gate.output.shape
        if fits and close(output.input, activated(gate.output, is_gelu) * given):
            return LayerInputRecipe(gate.path, output.path, key, is_gelu)
    raise Mismatch(_NOT_RESIDUAL)


def _recognize(layer: QuantizedLayer, child: _ChildCall, call: Call) -> PartRecipe:
    stock = _stock_recipe(child, call)
    module, width = layer.module.get_submodule(stock.path), call[0].shape[-1]
    prefix = f"{layer.spec.name}.{stock.path}."

    def run(x: Tensor) -> Any:
        return invoke(module, stock.bind(x, call))

    try:
        if any(isinstance(call[source], Segments) for source in stock.passed.values()):
            return probe_attention(layer.module, stock, call, width)
        require(len(stock.passed) == 1, "it is neither attention over cu_seqlens nor an MLP")
        if any(matrix.experts and matrix.name.startswith(prefix) for matrix in layer.spec.matrices):
            return probe_experts(layer, stock.path, run, width)
        return probe_mlp(layer.module, stock.path, run, width)
    except Exception as error:
        # A stock part has a graph of its own, so no tensor may pass into it or out of it by a mapping.
        if any(isinstance(call[source], MutableMapping) for source in stock.passed.values()):
            raise
        return replace(stock, reason=why_not(error))


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    training = module.training
    module.eval()
    try:
        yield
    finally:
        module.train(training)
