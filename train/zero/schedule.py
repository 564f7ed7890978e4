"""When each parameter is gathered. This takes the place of ZeRO-3's coordinator, since a decoder's order is fixed.

A parameter is either whole for as long as an engine runs, or streamed:

- Layers' flat parameters stream through two buffers, in turn. A layer has the same address in every pass, so a view
  of it that forward has saved is good again in its backward.
- Frozen embeddings and heads, which are larger and have no backward, stream through new memory.
- All the others are whole: what is kept gathered, the small ones, and a table of any other module, even a tied one.

When a streamed module starts, so does the gather of the next. Between its uses, a streamed parameter is empty.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from loftshard.model.causal_lm import QuantizedCausalLM
from loftshard.model.head import Head
from train.zero.link import Link, Transfer

_FLAT = ("packed", "lora", "lora_start")
_Place = tuple[Any, Transfer, Tensor]  # a parameter, its transfer, and the view of that which has its shape


@dataclass(eq=False)
class _Streamed:
    module: nn.Module
    parameters: dict[str, Any]
    is_layer: bool
    places: list[_Place] = field(default_factory=list)  # A table has one only while it is held.
    event: Any = None  # of its last gather
    turn: int | None = None  # which of the two buffers a layer has


class GatherSchedule:
    """Every rank makes one, and calls the model's modules in the same order, within `passes`."""

    def __init__(self, model: QuantizedCausalLM, link: Link, kept: Collection[nn.Parameter]) -> None:
        self._model, self._link, self._hooks = model, link, list[Any]()
        self._parameters: list[Any] = list(model.parameters())
        self._empty = {p.dtype: p.new_empty(0) for p in self._parameters}
        moved = {p for p in self._parameters if link.needs_transfer(p.ds_tensor, p.partitioned_over)}
        self._streamed = _streamed_modules(model, moved.difference(kept))
        self._held: list[_Streamed] = []  # in use, or on their way
        self._awaiting_backward: _Streamed | None = None  # the last layer whose output needs a gradient
        self._running = self._paused = False
        _share_buffers([each for each in self._streamed if each.is_layer], link.device)
        for each, following in zip_longest(self._streamed, self._streamed[1:]):
            self._hook(each, following)

        streamed = set(self._streamed_parameters())
        whole = {p: self._new_place(p) for p in self._parameters if p in moved and p not in streamed}
        for parameter in self._parameters:
            if parameter not in streamed:
                parameter.data = whole[parameter][2] if parameter in whole else _shaped(parameter)
        link.start(transfer for _, transfer, _ in whole.values())
        link.wait_for_all()
        self._trained = _by_first_user(model, {p: place[1] for p, place in whole.items() if p.requires_grad})
        self._arrivals: dict[nn.Module, Any] = {}
        self._hooks += [module.register_forward_pre_hook(self._await_update) for module in self._trained]

    @contextmanager
    def passes(self) -> Iterator[None]:
        """Around a forward and its backward, or around any number of forwards with no gradients."""
        self._running = True
        self._await_update(self._model)
        try:
            yield
        finally:
            self._running, self._awaiting_backward = False, None
            self._link.wait_for_all()
            for each in list(self._held):
                self._release(each)

    @property
    def streamed_bytes(self) -> int:
        """What `all_gathered` takes."""
        return sum(p.ds_numel * p.element_size() for p in self._streamed_parameters())

    @contextmanager
    def all_gathered(self) -> Iterator[None]:
        """Between passes: make every parameter whole. Each rank may then run forward on its own, with no gradients."""
        places = list(map(self._new_place, self._streamed_parameters()))
        self._link.start(transfer for _, transfer, _ in places)
        self._link.wait_for_all()
        self._paused, self._arrivals = True, {}
        for parameter, _, view in places:
            parameter.data = view
        try:
            yield
        finally:
            self._paused = False
            for parameter, _, _ in places:
                parameter.data = self._empty[parameter.dtype]

    def refresh(self) -> None:
        """After an update, gather the trained parameters that are whole. The next forward overlaps that."""
        if self._trained:
            self._arrivals = dict(zip(self._trained, self._link.start(*self._trained.values()), strict=True))

    def close(self) -> None:
        """Leave every parameter empty, as ZeRO-3 expects to find it."""
        self._link.wait_for_all()
        for hook in self._hooks:
            hook.remove()
        for each in self._streamed:
            each.module._parameters = dict(each.module._parameters.items())
        for parameter in self._parameters:
            parameter.data = self._empty[parameter.dtype]
        self._streamed, self._trained = [], {}

    def _streamed_parameters(self) -> list[Any]:
        """A tied table is there once."""
        return list(dict.fromkeys(p for each in self._streamed for p in each.parameters.values()))

    def _hook(self, each: _Streamed, following: _Streamed | None) -> None:
        def before(*_: Any) -> None:
            if not self._paused:
                self._enter(each, following or self._awaiting_backward)

        def after(_: nn.Module, __: Any, output: Any) -> Any:
            if self._paused:
                return None
            return self._gather_for_backward(each, output) if each.is_layer else self._release(each)

        module = each.module
        self._hooks += [module.register_forward_pre_hook(before), module.register_forward_hook(after)]
        if not each.is_layer:
            module._parameters = _Watched(module._parameters, partial(self._on_read, each))

    def _enter(self, each: _Streamed, following: _Streamed | None) -> None:
        """Whatever else had either buffer is released first."""
        if following and each.is_layer and following.turn == each.turn:
            following = None  # They are no neighbours, as where a model skips a layer or runs twice.
        for other in [other for other in self._held if other is not each and other is not following]:
            self._release(other)
        self._start(each)
        if following:
            self._start(following)
        self._bind(each)

    def _start(self, each: _Streamed) -> None:
        if each not in self._held:
            each.places = each.places or list(map(self._new_place, each.parameters.values()))
            (each.event,) = self._link.start(transfer for _, transfer, _ in each.places)
            self._held.append(each)

    def _bind(self, each: _Streamed) -> None:
        self._link.wait(each.event)
        for parameter, _, view in each.places:
            parameter.data = view

    def _release(self, each: _Streamed) -> None:
        for parameter in each.parameters.values():
            parameter.data = self._empty[parameter.dtype]
        if not each.is_layer:
            self._link.wait(each.event)  # It may have been gathered for a call that never came.
            each.places = []
        self._held.remove(each)

    def _gather_for_backward(self, layer: _Streamed, output: Any) -> Any:
        """Autograd runs the newest node first. So when a layer's backward starts, that of those above it is over."""
        outputs = list(output) if isinstance(output, tuple) else [output]
        wanted = [i for i, each in enumerate(outputs) if isinstance(each, Tensor) and each.requires_grad]
        if not (wanted and torch.is_grad_enabled()):
            return None
        enter, self._awaiting_backward = partial(self._enter, layer, self._awaiting_backward), layer
        for i, each in zip(wanted, _BeforeBackward.apply(enter, *(outputs[i] for i in wanted)), strict=True):
            outputs[i] = each
        return tuple(outputs) if isinstance(output, tuple) else outputs[0]

    def _on_read(self, table: _Streamed) -> None:
        """Some families read a table's weight without calling it."""
        if self._running and not table.parameters["weight"].numel():
            self._start(table)
            self._bind(table)

    def _await_update(self, module: nn.Module, *_: Any) -> None:
        if module in self._arrivals:
            self._link.wait(self._arrivals.pop(module))

    def _new_place(self, parameter: Any) -> _Place:
        transfer = self._link.transfer(parameter.ds_tensor, parameter.partitioned_over)
        return parameter, transfer, _shaped(parameter, transfer.whole)


class _BeforeBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Callable[[], None], *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.call()
        return None, *gradients


class _Watched(dict[str, Any]):
    """A module's parameters, which call `on_read` when one is looked up."""

    def __init__(self, parameters: dict[str, Any], on_read: Callable[[], None]) -> None:
        super().__init__(parameters)
        self._on_read = on_read

    def __getitem__(self, name: str) -> Any:
        self._on_read()
        return super().__getitem__(name)


def _streamed_modules(model: QuantizedCausalLM, candidates: Collection[nn.Parameter]) -> list[_Streamed]:
    """In the order of a forward pass."""
    layers = [layer.module for layer in model.layers]
    inside = {module for layer in layers for module in layer.modules()}
    outside = [module for module in model.modules() if module not in inside]
    embeddings = [module for module in outside if isinstance(module, nn.Embedding)]
    heads = [module for module in outside if isinstance(module, Head)]
    # A table may be tied to a head with no hook here, or to one that reads it again for the gradient of its bias.
    frozen = {each for each in (*embeddings, *heads) if not any(p.requires_grad for p in each.parameters())}
    whole = {p for module in outside if module not in frozen for p in module.parameters(recurse=False)}
    found = []
    for module in (*embeddings, *layers, *heads):
        own = {name: p for name, p in module.named_parameters(recurse=False) if p in candidates}
        if is_layer := module in inside:
            own = {name: p for name, p in own.items() if name in _FLAT}
        else:
            own = {name: p for name, p in own.items() if name == "weight" and p not in whole}
        found += [_Streamed(module, own, is_layer)] * bool(own)
    return found


def _share_buffers(layers: Sequence[_Streamed], device: torch.device) -> None:
    """Give the layers their places: for each kind of parameter, one buffer for the even and one for the odd."""
    users: dict[Any, list[tuple[_Streamed, Any]]] = {}
    for index, layer in enumerate(layers):
        layer.turn = index % 2
        for name, parameter in layer.parameters.items():
            users.setdefault((name, parameter.dtype, layer.turn), []).append((layer, parameter))
    for (_, dtype, _), sharing in users.items():
        sizes = [len(parameter.ds_tensor) * parameter.partitioned_over.size for _, parameter in sharing]
        buffer = torch.empty(max(sizes), dtype=dtype, device=device)
        for (layer, parameter), size in zip(sharing, sizes, strict=True):
            transfer = Transfer(parameter.ds_tensor, parameter.partitioned_over, buffer[:size])
            layer.places.append((parameter, transfer, _shaped(parameter, buffer)))


def _by_first_user(
    model: QuantizedCausalLM, transfers: dict[Any, Transfer]
) -> dict[nn.Module, list[Transfer]]:
    """Each layer waits for its own parameters, and the model for those outside the layers."""
    layers = {layer.module: [p for p in layer.parameters if p in transfers] for layer in model.layers}
    inside = {parameter for own in layers.values() for parameter in own}
    users = {model: [p for p in transfers if p not in inside], **layers}
    return {module: [transfers[p] for p in own] for module, own in users.items() if own}


def _shaped(parameter: Any, flat: Tensor | None = None) -> Tensor:
    return (parameter.ds_tensor.data if flat is None else flat)[: parameter.ds_numel].view(parameter.ds_shape)
