"""Carry calibration tokens through the model, one layer at a time, and record each matrix's inputs."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from torch import Tensor

from prep.format.layout import LayerSpec, MatrixSpec
from prep.quantize.calibration.layerwise import Batch, Interrupt, LayerwiseModel, Weights
from prep.quantize.calibration.statistics import RoutedInput, SharedInput

Statistics = SharedInput | RoutedInput
Listener = Callable[[Sequence[Tensor]], None]


@dataclass(frozen=True)
class _Group:
    """Matrices with one input."""

    specs: tuple[MatrixSpec, ...]
    paired: bool  # whether both models give it the same tokens, once: not so behind a router


class Calibration:
    """The full model's activations and, if `corrective`, the quantized model's beside them.

    A corrective fit reads what the quantized model will really give it and aims at the full model's
    output, so each matrix makes up for some of the error before it. It must wait for those matrices.
    """

    def __init__(self, model: LayerwiseModel, windows: Tensor, corrective: bool) -> None:
        self.model = model
        tokens_per_batch = 1024 if model.device.type == "cpu" else 4096
        batches = windows.to(model.device).split(max(1, tokens_per_batch // windows.shape[1]))
        self._full = [Batch(ids) for ids in batches]
        self._quantized = [Batch(ids) for ids in batches] if corrective else []

    def skip(self, index: int, full: Weights, fitted: Weights) -> None:
        """Pass a layer that needs no fit."""
        for batches, weights in ((self._full, full), (self._quantized, fitted)):
            for batch in batches:
                batch.output = self.model.run(index, weights, self.model.call(index, batch))

    def observe(
        self, index: int, layer: LayerSpec, originals: Weights, full: Weights, fitted: Weights
    ) -> Iterator[tuple[Sequence[MatrixSpec], Statistics]]:
        """Yield the layer's quantized matrices in the order that they run, then pass the layer.

        For a corrective fit, the caller puts each result into `fitted` before it takes the next.
        """
        groups = self._groups(index, layer, full)
        for paired, run in groupby(groups, lambda group: group.paired):
            for stage in ([group] for group in run) if paired else [list(run)]:
                pending = [(group.specs, self._statistics(group.specs, originals, full)) for group in stage]
                if paired:
                    self._record_pair(index, *pending[0], full, fitted)
                else:
                    self._record(index, pending, fitted if self._quantized else full)
                while pending:
                    yield pending.pop(0)
        if self._quantized or not groups:
            self.skip(index, full, fitted)

    def _groups(self, index: int, layer: LayerSpec, full: Weights) -> list[_Group]:
        """Run one batch to see which matrices share an input, and in what order."""
        calls: list[tuple[MatrixSpec, Tensor]] = []

        def note_call(spec: MatrixSpec, arguments: Sequence[Tensor]) -> None:
            calls.append((spec, arguments[0]))

        self._listen(index, full, self._full[0], {spec: partial(note_call, spec) for spec in layer.matrices})
        inputs: dict[MatrixSpec, list[int]] = {}
        for spec, tensor in calls:
            inputs.setdefault(spec, []).append(id(tensor))
        members: dict[Any, list[MatrixSpec]] = {}
        for spec in (*inputs, *(spec for spec in layer.matrices if spec not in inputs)):
            if spec.experts:
                members.setdefault(self.model.module(spec.name), []).append(spec)
            elif spec.quantized:
                members.setdefault(tuple(inputs.get(spec, [spec.name])), []).append(spec)
        return [
            _Group(tuple(specs), bool(self._quantized) and _sees_all(specs[0], inputs.get(specs[0], [])))
            for specs in members.values()
        ]

    def _statistics(self, specs: Sequence[MatrixSpec], originals: Weights, full: Weights) -> Statistics:
        if specs[0].experts:
            return RoutedInput(self.model.module(specs[0].name), specs, originals, full)
        return SharedInput(specs, originals, self.model.device)

    def _record(
        self, index: int, stage: Sequence[tuple[Sequence[MatrixSpec], Statistics]], weights: Weights
    ) -> None:
        listeners: dict[MatrixSpec, Listener] = {specs[0]: statistics.add for specs, statistics in stage}
        for batch in self._quantized or self._full:
            output = self._listen(index, weights, batch, listeners)
            if not self._quantized:  # Then there is one stage, and this run also passes the layer.
                batch.output = output

    def _record_pair(
        self, index: int, specs: Sequence[MatrixSpec], statistics: Statistics, full: Weights, fitted: Weights
    ) -> None:
        assert isinstance(statistics, SharedInput)
        caught: list[Sequence[Tensor]] = []

        def catch(arguments: Sequence[Tensor]) -> None:
            caught.append(arguments)
            raise Interrupt

        for quantized_batch, full_batch in zip(self._quantized, self._full, strict=True):
            self._listen(index, fitted, quantized_batch, {specs[0]: catch})
            self._listen(index, full, full_batch, {specs[0]: catch})
            statistics.add(*caught)
            caught.clear()

    def _listen(
        self, index: int, weights: Weights, batch: Batch, listeners: dict[MatrixSpec, Listener]
    ) -> Any:
        """Run the layer, and give each listener the arguments of its matrix's module."""

        def hook(listener: Listener, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            listener(inspect.signature(module.forward).bind(*args, **kwargs).args if kwargs else args)

        with ExitStack() as hooks:
            for spec, listener in listeners.items():
                module = self.model.module(spec.name)
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(hook, listener), with_kwargs=True)
                )
            return self.model.run(index, weights, self.model.call(index, batch))


def _sees_all(spec: MatrixSpec, calls: Sequence[int]) -> bool:
    return len(calls) == 1 and "experts" not in spec.name.split(".") and not spec.experts
