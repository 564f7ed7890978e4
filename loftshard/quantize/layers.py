"""Quantize the decoder layers in turn. Memory depends on the size of a layer, and not on their number."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from loftshard.base.console import Progress, note
from loftshard.base.distributed import World
from loftshard.format.layout import LayerSpec, MatrixSpec
from loftshard.hf.source import SourceModel
from loftshard.quantize.calibration.activations import Calibration, Statistics
from loftshard.quantize.calibration.layerwise import LayerwiseModel, Weights
from loftshard.quantize.calibration.samples import Samples
from loftshard.quantize.prefetch import Prefetcher
from loftshard.quantize.resume import ResumeState
from loftshard.quantize.settings import LoftqSettings
from loftshard.quantize.solver.matrix import (
    Problem,
    QuantizedMatrix,
    SolverOptions,
    as_batch,
    chunks_of,
    effective_weight,
    join_chunks,
    keep_in_16_bits,
    quantize_chunk,
)


@dataclass(frozen=True)
class QuantizeJob:
    source: SourceModel
    settings: LoftqSettings
    world: World
    samples: Samples | None  # to calibrate on; None for plain LoftQ
    error_propagation: bool = False  # whether each matrix makes up for the error before it: see `Calibration`

    @property
    def solver_options(self) -> SolverOptions:
        # From 4 bits up, the error that principal-subspace init saves is worth less than a BA that training
        # may rewrite freely.
        return SolverOptions(self.settings.seed, self.settings.iters, principal_init=self.settings.bits < 4)

    def read_layer(self, index: int) -> dict[str, Tensor]:
        layer = self.source.structure.layers[index]
        names = (*(matrix.name for matrix in layer.matrices), *layer.ordinary)
        return {name: self.source.checkpoint.read(name) for name in names}

    def open_model(self, ids: Tensor) -> LayerwiseModel:
        return LayerwiseModel(self.source, ids, self.world.device, self.settings.trust_remote_code)


@torch.no_grad()
def quantize_layers(job: QuantizeJob, layers: Sequence[LayerSpec], state: ResumeState, title: str) -> None:
    """Quantize and save the layers that `state` lacks.

    Processes take whole layers in turn. With error propagation each layer waits for the one before, so
    there they share out each layer's matrices. Either way, the bytes are those of a single process.
    """
    world = job.world
    finished = set(world.from_main(lambda: list(state.finished(len(layers)))))
    if finished and world.is_main:
        note(f"Resuming: {len(finished)} of {len(layers)} layers are already done.")
    mine = [i for i in range(len(layers)) if i not in finished and (job.error_propagation or world.owns(i))]
    calibration = None
    if job.samples and mine:
        calibration = job.samples.open(job.source, job.settings, world.device, job.error_propagation)
    # Activations are not saved: running the finished layers again gives them back exactly.
    visited = range(mine[-1] + 1) if calibration else mine
    with Prefetcher(world.device) as prefetcher:
        reads = zip(visited, prefetcher.read_ahead(job.read_layer, visited), strict=True)
        if calibration and mine[0]:
            with Progress(
                "Recomputing calibration inputs", mine[0], "layer", shown=world.is_main
            ) as progress:
                for index, read in progress.track(islice(reads, mine[0])):
                    _pass_through(job, index, layers[index], read(), calibration, state)
        with Progress(title, len(mine), "layer", leave=True, shown=world.is_main and bool(mine)) as progress:
            for index, read in reads:
                if index in mine:
                    matrices, ordinary = _quantize_layer(job, index, layers[index], read(), calibration)
                    if world.is_main or not job.error_propagation:
                        prefetcher.write_behind(state.save, index, layers[index], matrices, ordinary)
                    del matrices
                    progress.update()
                elif calibration:
                    _pass_through(job, index, layers[index], read(), calibration, state)
    world.wait_for_all()


def _quantize_layer(
    job: QuantizeJob, index: int, layer: LayerSpec, originals: Weights, calibration: Calibration | None
) -> tuple[list[QuantizedMatrix], Weights]:
    """The layer's matrices, and its other parameters."""
    seed = job.settings.seed
    matrices = {s: keep_in_16_bits(originals[s.name], s, seed) for s in layer.matrices if not s.quantized}
    if calibration is None:
        matrices |= _quantize_matrices(job, layer.matrices, originals, None)
    else:
        model = calibration.model
        full = model.placed(originals)
        quantized = dict(full)
        for specs, statistics in calibration.observe(index, layer, originals, full, quantized):
            new = _quantize_matrices(job, specs, originals, statistics)
            del statistics  # or its Hessian would stay in memory beside the next one
            matrices |= new
            if job.error_propagation:
                quantized |= {
                    s.name: effective_weight(m, s, model.device, model.dtype) for s, m in new.items()
                }
    ordinary = {name: originals[name] for name in job.source.structure.layers[index].ordinary}
    return [matrices[spec] for spec in layer.matrices], ordinary


def _quantize_matrices(
    job: QuantizeJob, specs: Sequence[MatrixSpec], originals: Weights, statistics: Statistics | None
) -> dict[MatrixSpec, QuantizedMatrix]:
    chunks = {spec: chunks_of(spec) for spec in specs if spec.quantized}
    pieces = [(spec, chunk) for spec in chunks for chunk in chunks[spec]]
    quantize = partial(_quantize_piece, job, originals, statistics)
    results = map(quantize, pieces)
    if job.error_propagation:
        results = map(
            QuantizedMatrix.from_plain, job.world.map(lambda piece: quantize(piece).plain(), pieces)
        )
    return {spec: join_chunks([next(results) for _ in ranges], ranges) for spec, ranges in chunks.items()}


def _quantize_piece(
    job: QuantizeJob, originals: Weights, statistics: Statistics | None, piece: tuple[MatrixSpec, range]
) -> QuantizedMatrix:
    spec, chunk = piece
    if job.world.device.type == "cpu":
        return_freed_memory()
    if statistics is None:
        weight = as_batch(originals[spec.name], spec, chunk, job.world.device)
        return quantize_chunk(Problem(weight, weight), spec, chunk, job.solver_options)
    return quantize_chunk(statistics.problem(spec, chunk), spec, chunk, job.solver_options)


def return_freed_memory() -> None:
    """glibc keeps freed blocks between live ones, so on the CPU memory would grow with the number of layers."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _pass_through(
    job: QuantizeJob,
    index: int,
    layer: LayerSpec,
    originals: Weights,
    calibration: Calibration,
    state: ResumeState,
) -> None:
    """Run the calibration tokens through a layer that is finished, or that another process quantizes."""
    model = calibration.model
    full = model.placed(originals)
    quantized = dict(full)
    if job.error_propagation:
        for spec, matrix in zip(layer.matrices, state.load(index, layer), strict=True):
            if spec.quantized:
                quantized[spec.name] = effective_weight(matrix, spec, model.device, model.dtype)
    calibration.advance(index, full, quantized)
