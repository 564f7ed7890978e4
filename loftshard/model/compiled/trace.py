"""Run a part's stock code, or a whole layer's, as a function of plain tensors, with our kernels left opaque."""

from collections import UserDict
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from loftshard.hf.dry_run import TOKENS, replaced_forward
from loftshard.kernels.linear.projection import joinable
from loftshard.model.attention import Mixing, Segments, segmented
from loftshard.model.compiled.kernels import Kernel, Layout, Matrices, Mixer, StackedExperts, TracedKernel
from loftshard.model.fused.probe.stubs import Mismatch, first, replaced_tensor, require
from loftshard.model.fused.recipe import Call, Key, StockRecipe, invoke
from loftshard.model.layer import LowBitLinear, QuantizedLayer
from loftshard.model.moe import QuantizedExperts

_JOINED_ROWS = 16  # A matrix of another height would leave the rows of a joined output unaligned.

Place = tuple[Key, int | None]  # a call's argument and, if that is a tuple, a position in it


def leaves(call: Call) -> dict[Place, Any]:
    found: dict[Place, Any] = {}
    for key, value in call.items():
        found |= (
            {(key, i): each for i, each in enumerate(value)} if type(value) is tuple else {(key, None): value}
        )
    return found


@dataclass(frozen=True)
class Slot:
    """A tensor that the code takes: one of the call's leaves, or a parameter or buffer by its path in the layer."""

    source: Place | str
    shape: tuple[int, ...]
    dtype: torch.dtype
    rows_at: int | None = None  # This dimension counts the rows, and the next one their length.

    def size(self, rows: Any, length: Any) -> tuple[Any, ...]:
        at = self.rows_at
        return self.shape if at is None else (*self.shape[:at], rows, length, *self.shape[at + 2 :])


@dataclass(frozen=True)
class _TracedSegments(Segments):
    call: Callable[..., Tensor] = field(kw_only=True)

    def run(self, mixing: Mixing, *tensors: Tensor) -> Tensor:
        return self.call(mixing, tensors)


class _ClosedMapping(UserDict[Any, Any]):
    def __getattr__(self, _: str) -> NoReturn:
        raise Mismatch("it passes tensors to another layer")

    def __init__(self) -> None:
        pass  # With no `data`, any use ends in `__getattr__`.


class StockCode:
    """One layer's. `call` is the layer's in a dry run, and position 0 there is the input of the code."""

    def __init__(self, layer: QuantizedLayer, recipe: StockRecipe, call: Call) -> None:
        self._layer, self._recipe, self.call = layer, recipe, call
        self._module, self.places = layer.module.get_submodule(recipe.path), list(leaves(call))
        self.slots = [
            _slot(place, value) for place, value in leaves(call).items() if isinstance(value, Tensor)
        ]
        self.constants = {
            p: v for p, v in leaves(call).items() if v is None or isinstance(v, int | float | str)
        }
        self._modules = dict(self._module.named_modules(prefix=recipe.path))
        own = chain(self._module.named_parameters(recipe.path), self._module.named_buffers(recipe.path))
        for path, tensor in own:
            if path not in ("packed", "lora", "lora_start"):
                dtype = layer.options.dtype if isinstance(tensor, nn.Parameter) else tensor.dtype
                self.slots.append(Slot(path, tuple(tensor.shape), dtype))
        # Of the last run: its kernels, and which inputs of each need a gradient.
        self.kernels: list[tuple[Kernel, tuple[bool, ...]]] = []
        self.extra_outputs: int | None = None  # the Nones after the output, if the code returns a tuple
        self._joined: dict[str, tuple[str, ...]] = {}
        self._readers: list[tuple[Tensor, int, str]] = []
        self._sketching = False

    def fingerprint(self) -> str:
        """Equal for code that can share a compilation: every operation of a small run on the CPU.

        That run also shows which matrices read the same input. Call this first.
        """
        operations = self.sketch(2, 3)
        self._joined = self._find_joined()
        return repr((self.slots, self.places, self.constants, self.kernels, self._joined, operations))

    def sketch(self, rows: int, length: int) -> list[tuple[Any, ...]]:
        """Each operator of a run on zeros, by its name, with its arguments."""
        tensors = [
            torch.zeros(slot.size(rows, length), dtype=slot.dtype, device="cpu") for slot in self.slots
        ]
        self._sketching = True
        with torch.enable_grad(), _Operations(tensors) as operations:
            self(tensors[0].requires_grad_(), *tensors[1:])
        self._sketching = False
        return operations.log

    def __call__(self, *tensors: Tensor) -> Tensor:
        """One tensor for each slot."""
        self.kernels, self._readers, given = [], [], leaves(self.call)
        ready: dict[str, Tensor] = {}  # the outputs of joined matrices
        with ExitStack() as stack:
            for slot, tensor in zip(self.slots, tensors, strict=True):
                if isinstance(slot.source, str):
                    stack.enter_context(replaced_tensor(self._layer.module, slot.source, tensor))
                else:  # A copy of the input, which the code may change in place.
                    given[slot.source] = tensor.clone() if slot.source == (0, None) else tensor
            for index, (place, value) in enumerate(list(given.items())):
                if isinstance(value, Segments):
                    given[place] = _TracedSegments(value.cu_seqlens, (), call=partial(self._mix, index))
                elif isinstance(value, MutableMapping):
                    given[place] = _ClosedMapping()
                else:
                    require(
                        isinstance(value, Tensor) or place in self.constants,
                        f"it takes a {type(value).__name__}",
                    )
            for path, module in self._modules.items():
                if isinstance(module, LowBitLinear):
                    stack.enter_context(replaced_forward(module, partial(self._linear, path, ready)))
                elif isinstance(module.forward, QuantizedExperts):
                    stack.enter_context(replaced_forward(module, partial(self._experts, path)))
            call: dict[Key, Any] = {
                key: tuple(given[key, i] for i in range(len(value)))
                if type(value) is tuple
                else given[key, None]
                for key, value in self.call.items()
            }
            stack.enter_context(segmented(call.get("segments")))
            output = invoke(
                self._module if self._recipe.path else self._layer.stock_forward,
                self._recipe.bind(call[0], call),
            )
        if not self._recipe.path and not isinstance(output, Tensor):
            require(all(more is None for more in output[1:]), "it returns more than its hidden states")
            self.extra_outputs, output = len(output) - 1, output[0]
        require(first(output).dtype is tensors[0].dtype, "its output has another dtype than its input")
        return first(output).reshape(tensors[0].shape).contiguous()

    def _kernel(self, kernel: Kernel, result: Layout, inputs: Sequence[Tensor]) -> Tensor:
        wanted = tuple(each.requires_grad and torch.is_grad_enabled() for each in inputs)
        # Autograd would leave out its backward, and with that LoRA's gradients.
        require(
            any(wanted) or not torch.is_grad_enabled(), "one of its matrices does not depend on its input"
        )
        self.kernels.append((kernel, wanted))
        if self._sketching:
            return _Sketch.apply(result, *inputs)
        return TracedKernel.apply(len(self.kernels) - 1, result, *inputs)

    def _mix(self, index: int, mixing: Mixing, tensors: Sequence[Tensor]) -> Tensor:
        if mixing.direct:
            wanted = [index < mixing.sequences for index in range(len(tensors))]
            require([each.requires_grad for each in tensors] == wanted, "it computes the weights of a mixer")
        return self._kernel(Mixer(replace(mixing, size=()), index), (mixing.size, mixing.dtype), tensors)

    def _experts(
        self, path: str, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        result = hidden_states.shape, hidden_states.dtype
        return self._kernel(StackedExperts(path), result, (hidden_states, top_k_index, top_k_weights))

    def _linear(self, path: str, ready: dict[str, Tensor], x: Tensor) -> Tensor:
        require(path not in (read for *_, read in self._readers), f"it uses {path} twice")
        require(x.dtype is self._layer.options.dtype, f"it gives {path} another dtype")
        self._readers.append((x, x._version, path))
        if path not in ready:
            paths = self._joined.get(path, (path,))
            rows = [self._modules[each].out_features for each in paths]
            result = (*x.shape[:-1], sum(rows)), x.dtype
            y = self._kernel(Matrices(paths, sum(rows)), result, [x.contiguous()])
            ready.update(zip(paths, y.split(rows, -1) if paths[1:] else [y], strict=True))
        return ready[path]

    def _find_joined(self) -> dict[str, tuple[str, ...]]:
        runs: list[list[str]] = []
        last = None
        for x, version, path in sorted(
            self._readers, key=lambda each: self._modules[each[2]].spec.codes_offset
        ):
            linears = [
                self._modules[each] for each in (*(runs[-1] if last == (id(x), version) else ()), path)
            ]
            alike = len({linear.bias is None for linear in linears}) == 1
            aligned = all(linear.out_features % _JOINED_ROWS == 0 for linear in linears)
            if linears[1:] and alike and aligned and joinable([linear.spec for linear in linears]):
                runs[-1].append(path)
            else:
                runs.append([path])
            last = id(x), version
        return {path: tuple(run) for run in runs for path in run}


def _slot(place: Place, tensor: Tensor) -> Slot:
    shape = tuple(tensor.shape)
    at = next((at for at in range(len(shape)) if shape[at : at + 2] == (1, TOKENS)), None)
    return Slot(place, shape, tensor.dtype, at)


class _Sketch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Layout, *inputs: Tensor) -> Tensor:
        for tensor in inputs:
            tensor.detach()  # so that the log shows what the kernel reads
        return torch.zeros(result[0], dtype=result[1], device="cpu")


class _Operations(TorchDispatchMode):
    """Logs each operator with its arguments. A tensor is logged as its number, in the order of appearance."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.log: list[Any] = []
        self._numbers = {tensor: number for number, tensor in enumerate(inputs)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        require(torch.Tag.nondeterministic_seeded not in func.tags, "it draws random numbers")
        result = func(*args, **kwargs or {})
        constant = result.tolist() if func is torch.ops.aten.lift_fresh.default else None
        self.log.append((func.__name__, self._named(args), kwargs, self._named(result), constant))
        return result

    def _named(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return f"#{self._numbers.setdefault(value, len(self._numbers))}"
        return [self._named(each) for each in value] if isinstance(value, list | tuple) else value
