"""Compiled stock code as a part of the fused layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loftshard.model.attention import Segments
from loftshard.model.compiled.kernels import Kernel, Matrices, Mixer, running
from loftshard.model.compiled.program import Program
from loftshard.model.compiled.trace import StockCode, leaves
from loftshard.model.fused.part import Backward
from loftshard.model.fused.projections import Flat, Group
from loftshard.model.fused.recipe import Call
from loftshard.model.fused.stock import Gradients, StockPart, differentiate
from loftshard.model.layer import QuantizedLayer


class _Pass(NamedTuple):
    leaves: list[Any]  # of the call
    flat: Flat
    keep: bool  # whether backward will follow


# A kernel, from its inputs, the pass, and whether its result is needed.
_Forward = Callable[[list[Tensor], _Pass, bool], tuple[Tensor, Gradients]]


@dataclass(frozen=True)
class Compiled:
    code: StockCode = field(repr=False)  # this layer's
    program: Program = field(repr=False)  # shared by all that have this fingerprint
    fingerprint: str


class CompiledPart:
    """A call that is not like the traced one goes to `eager`."""

    def __init__(
        self, layer: QuantizedLayer, compiled: Compiled, eager: StockPart, device: torch.device
    ) -> None:
        self._layer, self._code, self._program, self._eager = layer, compiled.code, compiled.program, eager
        self._kernels = [self._bind(*kernel, device) for kernel in self._program.kernels]
        self._by_token = not any(isinstance(kernel, Mixer) for kernel, _ in self._program.kernels)
        slots = self._code.slots
        # Parameters, never their data, which ZeRO-3 replaces. None stands for a tensor of the call.
        self._own = [layer.tensor(s.source) if isinstance(s.source, str) else None for s in slots]
        self._taken = [(i, slots[i]) for i in self._program.halves.used if i and self._own[i] is None]

    def __call__(
        self, x: Tensor, call: Call, flat: Flat, *, keep: bool, update: bool
    ) -> tuple[Tensor | None, Backward]:
        program, given, shape = self._program, leaves(call), call[0].shape
        if (inputs := self._inputs(x.view(shape), given)) is None:
            return self._eager(x, call, flat, keep=keep, update=update)
        run, waiting = _Pass([given.get(place) for place in self._code.places], flat, keep), {}

        def forward_kernel(index: int, _: bool, tensors: list[Tensor]) -> Sequence[Tensor]:
            needed = update or index not in program.halves.only_for_output
            result, gradients = self._kernels[index](tensors, run, needed)
            if keep:
                waiting[index] = gradients
            return [result]

        y, *kept = _run(program.forward, [inputs[index] for index in program.halves.used], forward_kernel)
        kept[:0] = (inputs[index] for index in program.halves.read_again)

        def backward(dy: Tensor, flat: Flat) -> tuple[Tensor, None]:
            def backward_kernel(index: int, _: bool, tensors: list[Tensor]) -> Sequence[Tensor]:
                return waiting.pop(index)(tensors[0], flat)

            kept.append(dy.view(shape))
            (dx,) = _run(program.backward, kept, backward_kernel)
            return dx.view(dy.shape), None

        return y.view(x.shape), backward

    def _inputs(self, x: Tensor, given: dict[Any, Any]) -> list[Any] | None:
        """One for each slot; or None, if the program does not serve this call."""
        (rows, length, _), code, inputs = x.shape, self._code, [x, *self._own[1:]]
        if any(isinstance(each, Segments) and each.past for each in given.values()):
            return None  # The decoder's cache must see each call, in the stock order.
        # Stock code that treats every token alone is tiled in a long pass.
        if (tile := self._layer.tile_tokens) and self._by_token and rows * length > tile:
            return None
        same = all(
            given.get(place) is value or given.get(place) == value for place, value in code.constants.items()
        )
        more = (given[place] for place in given.keys() - code.places)
        if not (same and all(each is None or isinstance(each, int) for each in more) and length > 1):
            return None
        for index, slot in self._taken:
            tensor, size = given.get(slot.source), slot.size(rows, length)
            if not isinstance(tensor, Tensor) or tensor.dtype is not slot.dtype or tensor.device != x.device:
                return None
            if tensor.shape != size and tensor.shape != slot.size(1, length):
                return None
            inputs[index] = tensor.expand(size).contiguous()
        return inputs if self._program.serves(rows, length) else None

    def _bind(self, kernel: Kernel, wanted: Sequence[bool], device: torch.device) -> _Forward:
        layer = self._layer
        if isinstance(kernel, Matrices):
            return partial(_multiply, Group(layer, kernel.paths, device), kernel)
        if isinstance(kernel, Mixer):
            return partial(_mix, layer, kernel, wanted)
        experts: Any = layer.module.get_submodule(kernel.path).forward
        stacks = list(experts.matrices.values())
        return lambda inputs, run, _: differentiate(
            layer, stacks, experts, inputs, wanted, run.flat, run.keep
        )


def _mix(
    layer: QuantizedLayer, kernel: Mixer, wanted: Sequence[bool], inputs: list[Tensor], run: _Pass, _: bool
) -> tuple[Tensor, Gradients]:
    mixing, segments = kernel.mixing, run.leaves[kernel.segments]
    if mixing.direct:
        # Rows are joined here. In the graph, that would keep Inductor from fusing, and cost a copy.
        sequences = inputs[: mixing.sequences]
        shapes, flat = [each.shape for each in sequences], [each.flatten(0, 1) for each in sequences]
        y, gradients = mixing.direct(segments, shapes[0][0], *flat, *inputs[mixing.sequences :])
        y = y.view(*shapes[0][:2], *y.shape[1:])
        return y, lambda dy, _: list(map(Tensor.view, gradients(dy.flatten(0, 1).contiguous()), shapes))

    def function(*tensors: Tensor) -> Tensor:
        return mixing.function(segments, *tensors).to(mixing.dtype)

    return differentiate(layer, [], function, inputs, wanted, run.flat, run.keep)


def _multiply(
    group: Group, kernel: Matrices, inputs: list[Tensor], run: _Pass, needed: bool
) -> tuple[Tensor, Gradients]:
    shape, x = inputs[0].shape, inputs[0].flatten(0, -2).contiguous()
    (y,), xas = group.forward(x, run.flat) if needed else ([x.new_empty((x.shape[0], kernel.rows))], [None])

    def gradients(dy: Tensor, flat: Flat) -> list[Tensor]:
        dys = [dy.flatten(0, -2).contiguous()]
        dx, dybs = group.input_gradient(dys, flat)
        group.lora_gradients(x, dys, flat, xas, dybs)
        return [dx.view(shape)]

    return y.view(*shape[:-1], kernel.rows), gradients


def _run(graph: Callable[[list[Any]], Sequence[Any]], arguments: list[Any], kernel: Any) -> Sequence[Any]:
    """The graph empties `arguments`, and frees each after its last use."""
    token = running.set(kernel)
    try:
        return graph(arguments)
    finally:
        running.reset(token)
