"""Quantize a model for an inference engine: stage one's calibration and GPTQ, on that engine's grid."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from loftshard.base.console import Progress
from loftshard.format.layout import LayerSpec, MatrixSpec
from loftshard.format.matrix import as_in_model
from loftshard.quantize.calibration.activations import Calibration, Statistics
from loftshard.quantize.calibration.layerwise import (
    CalibrationBatch,
    Weights,
    hidden_of,
    with_hidden,
)
from loftshard.quantize.grid import Grid, GridMatrix
from loftshard.quantize.solver.matrix import chunks_of

_LOGIT_TOKENS = 256  # whose logits are held at once


@torch.no_grad()
def quantize_on_grids(
    calibration: Calibration,
    layers: Sequence[LayerSpec],
    read_layer: Callable[[int], Weights],
    grids: Mapping[str, Grid],
    probes: Tensor,
    save: Callable[[MatrixSpec, GridMatrix], None],
) -> float:
    """Quantize and `save` the matrices that `grids` names, one layer at a time.

    Returns the KL divergence per token from the unquantized model, on the windows `probes`.
    """
    model = calibration.model
    held_out = [(CalibrationBatch(ids), CalibrationBatch(ids)) for ids in probes.to(model.device).split(1)]
    with Progress("Quantizing", len(layers), "layer", leave=True) as progress:
        for index, layer in progress.track(enumerate(layers)):
            originals = read_layer(index)
            full = model.placed(originals)
            quantized = dict(full)
            for specs, statistics in calibration.observe(
                index, _on(grids, layer), originals, full, quantized
            ):
                for spec in (spec for spec in specs if spec.quantized):
                    quantized[spec.name] = torch.empty_like(full[spec.name])
                    save(spec, _quantize(spec, grids[spec.name], statistics, quantized[spec.name]))
                del statistics  # or its Hessian would stay in memory beside the next one
            for pair in held_out:
                for batch, weights in zip(pair, (full, quantized), strict=True):
                    batch.output = model.run(index, weights, model.call(index, batch))
            del originals, full, quantized, weights
    head = model.head()
    return sum(_divergence(head, *pair) for pair in held_out) / probes.numel()


def _on(grids: Mapping[str, Grid], layer: LayerSpec) -> LayerSpec:
    specs = (
        grids[spec.name].spec_of(spec) if spec.name in grids else replace(spec, bits=16, codebook=None)
        for spec in layer.matrices
    )
    return replace(layer, matrices=tuple(specs))


def _quantize(spec: MatrixSpec, grid: Grid, statistics: Statistics, values: Tensor) -> GridMatrix:
    """The result, on the CPU. `values`, shaped as transformers keeps the matrix, gets what it decodes to."""
    stack = as_in_model(values if spec.experts else values.unsqueeze(0), spec)
    codes = torch.empty(stack.shape, dtype=torch.uint8)
    scales = torch.empty(*stack.shape[:2], spec.blocks_per_row, dtype=grid.scale_dtype)
    for chunk in chunks_of(spec):
        problem, experts = statistics.problem(spec, chunk), slice(chunk.start, chunk.stop)
        assert problem.hessian is not None
        matrix = grid.quantize(problem.target, spec, problem.hessian)
        del problem
        codes[experts], scales[experts], stack[experts] = matrix.codes, matrix.scales, grid.dequantize(matrix)
    return GridMatrix(codes.view(spec.shape), scales.view(*spec.shape[:-1], -1))


def _divergence(
    head: Callable[[CalibrationBatch], Tensor], full: CalibrationBatch, quantized: CalibrationBatch
) -> float:
    """The KL, summed over the tokens of a window that has passed every layer."""

    def log_probabilities(batch: CalibrationBatch, span: slice) -> Tensor:
        output = with_hidden(batch.output, hidden_of(batch.output)[:, span])
        return head(CalibrationBatch(batch.ids[:, span], output)).float().log_softmax(-1)

    total = 0.0
    for start in range(0, full.ids.shape[1], _LOGIT_TOKENS):
        p, q = (log_probabilities(batch, slice(start, start + _LOGIT_TOKENS)) for batch in (full, quantized))
        total += torch.nn.functional.kl_div(q, p, reduction="sum", log_target=True).item()
    return total
