"""Fit every decoder layer in turn. Memory depends on the size of a layer, and not on their number.

Read the next layer and write the last one while an accelerator fits this one.

On the CPU there is no idle core to do so, and it would only take memory, so errands run in turn.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from prep.console import note
from prep.distributed import World
from prep.format.layout import LayerSpec, MatrixSpec
from prep.hf.source import SourceModel
from prep.quantize.calibration.activations import Calibration, Statistics
from prep.quantize.calibration.layerwise import LayerwiseModel, Weights
from prep.quantize.resume import ResumeState
from prep.quantize.solver.matrix import (
    MatrixFit,
    Problem,
    as_batch,
    chunks_of,
    fit_chunk,
    join_chunks,
    keep_matrix,
    merged,
)
from prep.settings import LoftqSettings

Result = TypeVar("Result")


class Prefetcher:
    def __init__(self, device: torch.device) -> None:
        self._pool = None if device.type == "cpu" else ThreadPoolExecutor(2)
        self._started: Future[Any] | None = None

    def one_ahead(
        self, read: Callable[[int], Result], indices: Sequence[int]
    ) -> Iterator[Callable[[], Result]]:
        """For each index, a function that gives `read(index)`. The next is by then under way."""
        if self._pool is None:
            yield from (partial(read, index) for index in indices)
            return
        waiting = []
        for index in indices:
            waiting.append(self._pool.submit(read, index).result)
            if len(waiting) > 1:
                yield waiting.pop(0)
        yield from waiting

    def start(self, errand: Callable[..., None], *args: Any) -> None:
        """Run `errand` once the one before has ended. A failure is raised by the next call, or at the exit."""
        if self._pool is None:
            errand(*args)
            return
        self._finish()
        self._started = self._pool.submit(errand, *args)

    def _finish(self) -> None:
        if self._started is not None:
            self._started.result()

    def __enter__(self) -> "Prefetcher":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if self._pool is not None:
            self._pool.shutdown()
        if kind is None:
            self._finish()


@dataclass(frozen=True)
class Job:
    source: SourceModel
    settings: LoftqSettings
    world: World
    windows: Tensor | None  # None for plain LoftQ
    corrective: bool = False

    def read_layer(self, index: int) -> dict[str, Tensor]:
        site = self.source.structure.layers[index]
        names = (*(matrix.name for matrix in site.matrices), *site.ordinary)
        return {name: self.source.checkpoint.read(name) for name in names}

    def open_model(self, ids: Tensor) -> LayerwiseModel:
        return LayerwiseModel(self.source, ids, self.world.device, self.settings.trust_remote_code)


@torch.no_grad()
def fit_layers(job: Job, layers: Sequence[LayerSpec], journal: ResumeState, title: str) -> None:
    """Fit and save the layers that the journal lacks.

    Processes take whole layers in turn. In a corrective fit each layer waits for the one before, so
    there they share out each layer's matrices. Either way, the bytes are those of a single process.
    """
    world = job.world
    finished = world.from_main(lambda: journal.finished(len(layers)))
    if finished and world.is_main:
        note(f"Resuming: {len(finished)} of {len(layers)} layers are already done.")
    mine = [i for i in range(len(layers)) if i not in finished and (job.corrective or world.owns(i))]
    calibration = None
    if job.windows is not None and mine:
        calibration = Calibration(job.open_model(job.windows), job.windows, job.corrective)
    # Activations are not saved: running the finished layers again gives them back exactly.
    visited = range(mine[-1] + 1) if calibration else mine
    with progress_bar(title, len(mine), world) as progress, Prefetcher(world.device) as errands:
        for index, read in zip(visited, errands.one_ahead(job.read_layer, visited), strict=True):
            if index in mine:
                fits, ordinary = _fit_layer(job, index, layers[index], read(), calibration)
                if world.is_main or not job.corrective:
                    errands.start(journal.save, index, layers[index], fits, ordinary)
                del fits
                progress.update()
            elif calibration:
                _replay(job, index, layers[index], read(), calibration, journal)
                if not progress.n:
                    progress.unpause()
    world.gather(None)


def progress_bar(title: str, layers: int, world: World) -> tqdm:
    interval = 0.1 if sys.stderr.isatty() else 10  # A log should not fill with it.
    shape = "{l_bar}{bar}| {n}/{total} layers, {elapsed} gone, {remaining} left"
    return tqdm(
        desc=title,
        total=layers,
        bar_format=shape,
        mininterval=interval,
        disable=not (world.is_main and layers),
    )


def _fit_layer(
    job: Job, index: int, layer: LayerSpec, originals: Weights, calibration: Calibration | None
) -> tuple[list[MatrixFit], Weights]:
    """A fit for each matrix, and the layer's other parameters."""
    fits = {
        s: keep_matrix(originals[s.name], s, job.settings.seed) for s in layer.matrices if not s.quantized
    }
    if calibration is None:
        fits |= _fit_matrices(job, layer.matrices, originals, None)
    else:
        model = calibration.model
        full = model.placed(originals)
        fitted = dict(full)
        for specs, statistics in calibration.observe(index, layer, originals, full, fitted):
            new = _fit_matrices(job, specs, originals, statistics)
            del statistics  # or it would stay beside the next one
            fits |= new
            if job.corrective:
                fitted |= {s.name: merged(fit, s, model.device, model.dtype) for s, fit in new.items()}
    ordinary = {name: originals[name] for name in job.source.structure.layers[index].ordinary}
    return [fits[spec] for spec in layer.matrices], ordinary


def _fit_matrices(
    job: Job, specs: Sequence[MatrixSpec], originals: Weights, statistics: Statistics | None
) -> dict[MatrixSpec, MatrixFit]:
    chunks = {spec: chunks_of(spec) for spec in specs if spec.quantized}
    pieces = [(spec, chunk) for spec in chunks for chunk in chunks[spec]]
    fit = partial(_fit_piece, job, originals, statistics)
    results = iter(job.world.map(fit, pieces) if job.corrective else map(fit, pieces))
    return {spec: join_chunks([next(results) for _ in ranges], ranges) for spec, ranges in chunks.items()}


def _fit_piece(
    job: Job, originals: Weights, statistics: Statistics | None, piece: tuple[MatrixSpec, range]
) -> MatrixFit:
    spec, chunk = piece
    if statistics is None:
        weight = as_batch(originals[spec.name], spec, chunk, job.world.device)
        return fit_chunk(Problem(weight, weight), spec, chunk, job.settings)
    return fit_chunk(statistics.problem(spec, chunk), spec, chunk, job.settings)


def _replay(
    job: Job, index: int, layer: LayerSpec, originals: Weights, calibration: Calibration, journal: ResumeState
) -> None:
    model = calibration.model
    full = model.placed(originals)
    fitted = dict(full)
    if job.corrective:
        for spec, fit in zip(layer.matrices, journal.load(index, layer), strict=True):
            if spec.quantized:
                fitted[spec.name] = merged(fit, spec, model.device, model.dtype)
    calibration.skip(index, full, fitted)
