"""W + ΔW quantized for serving. The codes wait on the disk until a format writes them in its own order."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from loftshard.base.console import note
from loftshard.base.distributed import joined_world
from loftshard.base.errors import UserError
from loftshard.base.options import options_of
from loftshard.data.record import Record
from loftshard.data.settings import RecordSettings
from loftshard.export.settings import ExportSettings
from loftshard.export.weights import TrainedModel
from loftshard.format.codes import pack_codes, unpack_codes
from loftshard.format.layout import MatrixSpec
from loftshard.format.manifest import MODEL
from loftshard.format.safetensors_io import TensorFile
from loftshard.format.writer import write_tensors
from loftshard.hf.hub import Location
from loftshard.hf.source import SourceModel
from loftshard.quantize.calibration.samples import Samples, calibration_windows
from loftshard.quantize.grid import Grid, GridMatrix
from loftshard.quantize.serving import quantize_on_grids
from loftshard.quantize.settings import SYNTHETIC, LoftqSettings
from loftshard.run.folder import Run


class LowBitModel:
    """The matrices that `grids` names. The constructor reads the calibration data, and `quantized` does the work."""

    def __init__(self, model: TrainedModel, settings: ExportSettings, grids: Mapping[str, Grid]) -> None:
        self._model, self._settings, self._grids = model, settings, grids
        self._source = _TrainedSource(model, settings.trust_remote_code)
        self._reading, self._samples = _calibration(self._source, settings, model.run)
        self.size_bytes = sum(grid.size_bytes(model.matrices[name]) for name, grid in grids.items())
        self.kl: float | None = None  # from the unquantized model, per token

    @contextmanager
    def quantized(self, parent: Path) -> Iterator[None]:
        """Quantize into a temporary folder in `parent`. `read` works inside the block."""
        with TemporaryDirectory(prefix=".", dir=parent) as folder:
            self._folder = Path(folder)
            with joined_world() as world:
                note(f"Quantizing on {world.device.type}, calibrated on {self._reading.calibration}.")
                try:
                    self.kl = self._quantize(world.device)
                except torch.OutOfMemoryError as error:
                    raise UserError(
                        f"The GPU {world.device} ran out of memory. Free it, lower --calibration-tokens, or set "
                        "CUDA_VISIBLE_DEVICES= to run on the CPU."
                    ) from error
            note(self._result())
            yield

    def read(self, name: str) -> GridMatrix:
        file = TensorFile(self._folder / name, "Export again.")
        return GridMatrix(unpack_codes(file.read("codes"), self._grids[name].bits), file.read("scales"))

    def report(self) -> str:
        """For the model card."""
        data = "the data that was given" if self._settings.calibration else "the training data"
        return (
            f"The matrices were quantized from full precision by GPTQ, calibrated on {self._samples.tokens:,} "
            f"tokens of {'synthetic text' if self._reading.calibration == SYNTHETIC else data}. {self._result()}"
        )

    def _result(self) -> str:
        return (
            f"KL divergence from the unquantized model: {self.kl:.3g} per token, on {self._samples.probes.numel():,} "
            "tokens held out from calibration, with the embeddings and head unquantized."
        )

    def _quantize(self, device: torch.device) -> float:
        calibration = self._samples.open(self._source, self._reading, device, error_propagation=True)
        layers = self._model.manifest.layers
        return quantize_on_grids(
            calibration, layers, self._source.read_layer, self._grids, self._samples.probes, self._save
        )

    def _save(self, spec: MatrixSpec, matrix: GridMatrix) -> None:
        tensors = {"codes": pack_codes(matrix.codes, spec.bits), "scales": matrix.scales}
        write_tensors(self._folder / spec.name, tensors)


class _TrainedSource(SourceModel):
    """The trained model in the place of stage one's source. It is its own checkpoint, read in float32."""

    def __init__(self, model: TrainedModel, trust_remote_code: bool) -> None:
        files = tuple(file.name for file in model.manifest.files_with(MODEL))
        super().__init__(
            Location(str(model.shards.path), model.shards.path, None, files, files), trust_remote_code
        )
        self._model = model

    @cached_property
    def weight_files(self) -> list[Path]:
        """Only the towers are read from files."""
        return [carried.path] if (carried := self._model.shards.carried()) else []

    @cached_property
    def checkpoint(self) -> Any:
        return self

    def __contains__(self, name: str) -> bool:
        return True

    def read(self, name: str) -> Tensor:
        return self._model.read(name, merged=True, dtype=torch.float32)

    def read_layer(self, index: int) -> dict[str, Tensor]:
        layer = self.structure.layers[index]
        return {name: self.read(name) for name in (*(m.name for m in layer.matrices), *layer.ordinary)}


def _calibration(
    source: SourceModel, settings: ExportSettings, run: Run | None
) -> tuple[LoftqSettings, Samples]:
    """The data's name and how it is read; and its samples, encoded as the run encoded its own."""
    streams = [] if settings.calibration else _training_records(run)
    data = settings.calibration or ", ".join(name for name, _ in streams) or SYNTHETIC
    plain = LoftqSettings(
        calibration=data,
        calibration_tokens=settings.calibration_tokens,
        trust_remote_code=settings.trust_remote_code,
    )
    plain = mapped = run.as_trained(plain) if run else plain
    if run and run.record:
        names = {spec.name for spec in options_of(RecordSettings)} - {"chat_template", "chat_template_kwargs"}
        mapped = replace(plain, **{name: getattr(run.record.dataset, name) for name in names})
    if settings.calibration and mapped != plain:
        with suppress(UserError):  # Another file need not have the run's columns.
            return mapped, calibration_windows(source, mapped)
    reading = plain if settings.calibration else mapped
    return reading, calibration_windows(source, reading, [each for _, each in streams])


def _training_records(run: Run | None) -> list[tuple[str, Iterator[Record]]]:
    """Each source's name and records, without those that --eval-split held out."""
    if not (run and run.record):  # There is no run, or a program saved it through the Python API.
        note(
            "No training data is on record, so calibration uses synthetic text. --calibration FILE does better."
        )
        return []
    sources = run.record.sources()[0]
    try:
        return list(zip(sources.names, sources.records(run.record.dataset), strict=True))
    except UserError as error:
        raise UserError(
            f"{run} was trained on data that is needed for calibration. {error} If it has moved, give "
            "it as --calibration FILE; or use --calibration synthetic."
        ) from error
