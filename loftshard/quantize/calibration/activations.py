"""Carry calibration tokens through the model, one layer at a time, and record each matrix's inputs."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from torch import Tensor

from loftshard.format.layout import LayerSpec, MatrixSpec
from loftshard.quantize.calibration.layerwise import CalibrationBatch, Interrupt, LayerwiseModel, Weights
from loftshard.quantize.calibration.statistics import RoutedInput, SharedInput

Statistics = SharedInput | RoutedInput
Listener = Callable[[Sequence[Tensor]], None]


@dataclass(frozen=True)
class _InputGroup:
    """Matrices with one input."""

    specs: tuple[MatrixSpec, ...]
    paired: bool  # whether both models give it the same tokens, once: not so behind an MoE router


class Calibration:
    """The full model's activations and, with `error_propagation`, the quantized model's beside them.

    With error propagation (as in GPTAQ and QEP) a matrix is calibrated on the inputs that the quantized model
    will really give it, and aims at the full model's outputs. So it makes up for some of the error of the
    matrices before it, and must wait until those are quantized.
    """

    def __init__(
        self,
        model: LayerwiseModel,
        windows: Tensor,
        error_propagation: bool,
        with_images: Sequence[CalibrationBatch] = (),
    ) -> None:
        self.model = model
        tokens_per_batch = 1024 if model.device.type == "cpu" else 4096
        batches = windows.to(model.device).split(max(1, tokens_per_batch // windows.shape[1]))
        self._full = [*map(CalibrationBatch, batches), *with_images]
        twins = [CalibrationBatch(each.ids, images=each.images) for each in self._full]
        self._quantized = twins if error_propagation else []

    def advance(self, index: int, full: Weights, quantized: Weights) -> None:
        """Run every batch through the layer, and record nothing."""
        for batches, weights in ((self._full, full), (self._quantized, quantized)):
            for batch in batches:
                batch.output = self.model.run(index, weights, self.model.call(index, batch))

    def observe(
        self, index: int, layer: LayerSpec, originals: Weights, full: Weights, quantized: Weights
    ) -> Iterator[tuple[Sequence[MatrixSpec], Statistics]]:
        """Yield the layer's quantized matrices in the order that they run, then pass the layer.

        With error propagation, the caller puts each result into `quantized` before it takes the next.
        """
        groups = self._groups(index, layer, full)
        for paired, run in groupby(groups, lambda group: group.paired):
            for stage in ([group] for group in run) if paired else [list(run)]:
                pending = [(group.specs, self._statistics(group.specs, originals, full)) for group in stage]
                if paired:
                    self._record_pair(index, *pending[0], full, quantized)
                else:
                    self._record(index, pending, quantized if self._quantized else full)
                while pending:
                    yield pending.pop(0)
        if self._quantized or not groups:
            self.advance(index, full, quantized)

    def _groups(self, index: int, layer: LayerSpec, full: Weights) -> list[_InputGroup]:
        """Run one batch to see which matrices share an input, and in what order."""
        calls: list[tuple[MatrixSpec, Tensor]] = []

        def note_call(spec: MatrixSpec, arguments: Sequence[Tensor]) -> None:
            calls.append((spec, arguments[0]))

        self._run_with_hooks(
            index, full, self._full[0], {spec: partial(note_call, spec) for spec in layer.matrices}
        )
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
            _InputGroup(
                tuple(specs), bool(self._quantized) and _sees_every_token(specs[0], inputs.get(specs[0], []))
            )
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
            output = self._run_with_hooks(index, weights, batch, listeners)
            if not self._quantized:  # Then there is one stage, and this run also passes the layer.
                batch.output = output

    def _record_pair(
        self,
        index: int,
        specs: Sequence[MatrixSpec],
        statistics: Statistics,
        full: Weights,
        quantized: Weights,
    ) -> None:
        assert isinstance(statistics, SharedInput)
        caught: list[Sequence[Tensor]] = []

        def catch(arguments: Sequence[Tensor]) -> None:
            caught.append(arguments)
            raise Interrupt

        for quantized_batch, full_batch in zip(self._quantized, self._full, strict=True):
            self._run_with_hooks(index, quantized, quantized_batch, {specs[0]: catch})
            self._run_with_hooks(index, full, full_batch, {specs[0]: catch})
            statistics.add(*caught)
            caught.clear()

    def _run_with_hooks(
        self, index: int, weights: Weights, batch: CalibrationBatch, listeners: dict[MatrixSpec, Listener]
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


def _sees_every_token(spec: MatrixSpec, calls: Sequence[int]) -> bool:
    return len(calls) == 1 and "experts" not in spec.name.split(".") and not spec.experts
