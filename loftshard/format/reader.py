"""Open a stage-one folder or a shard folder. Whatever is read is checked against the manifest."""

import glob
import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from loftshard.base.console import quoted
from loftshard.base.errors import FormatError
from loftshard.format.layout import partition_range, partition_size, rank_file_name
from loftshard.format.manifest import (
    BUFFERS_NAME,
    CARRIED_NAME,
    MANIFEST_NAME,
    SHARDS,
    STAGE_ONE,
    WEIGHTS,
    FileSpec,
    ParameterSpec,
    read_manifest,
)
from loftshard.format.publish import finish_publishing
from loftshard.format.safetensors_io import (
    TensorEntry,
    TensorFile,
    element_bytes,
    empty_tensor,
    file_sha256,
    tensor_bytes,
)

if TYPE_CHECKING:
    from torch import Tensor

_PIECE_BYTES = 16 * 2**20


class ModelFolder:
    """A folder that `prep` wrote. Opening it reads only the manifest."""

    def __init__(self, path: Path) -> None:
        finish_publishing(path)
        if not (path / MANIFEST_NAME).is_file():
            raise FormatError(_why_no_manifest(path))
        self.path = path
        self.manifest = read_manifest(path)
        command = "prep pack" if self.manifest.kind == SHARDS else "prep loftq"
        self._remedy = f"Copy it again, or make the folder again with `{command}`."
        self._open_files: dict[str, TensorFile] = {}

    @property
    def world_size(self) -> int:
        if self.manifest.world_size is None:
            raise FormatError(
                f"{self.path} is a stage-one folder, not shards. Run `prep pack --from {quoted(self.path)}` first, "
                "and give the folder that it writes."
            )
        return self.manifest.world_size

    def check_file(self, file: FileSpec) -> None:
        """Read one file whole, and name what is wrong with it."""
        path = self.path / file.name
        if file.role == WEIGHTS:
            self._weights_file(file.name)
        elif not path.is_file():
            raise FormatError(f"{path} is missing. {self._remedy}")
        if file_sha256(path) != file.sha256:
            raise self._checksum_fault(path)

    def faults(self, files: Iterable[FileSpec] | None = None) -> Iterator[FormatError]:
        """What `check_file` finds in `files`, which by default are all."""
        for file in self.manifest.files if files is None else files:
            try:
                self.check_file(file)
            except FormatError as fault:
                yield fault

    def rank_file(self, process_rank: int) -> TensorFile:
        """A rank's file, checked as far as its header allows."""
        return self._weights_file(rank_file_name(process_rank, self.world_size))

    def pieces(self, name: str) -> Iterator[memoryview]:
        """A whole parameter's bytes in small pieces, each valid until the next. Damage is raised at the end."""
        parameter = self.manifest.parameter_by_name[name]
        buffer = memoryview(bytearray(min(_PIECE_BYTES, parameter.elements * element_bytes(parameter.dtype))))
        digest = hashlib.sha256()
        spans = self._spans(parameter)
        for file, size in spans:
            for start in range(0, size, _PIECE_BYTES):
                piece = buffer[: min(_PIECE_BYTES, size - start)]
                file.read_into(parameter.name, piece, start)
                digest.update(piece)
                yield piece
        if digest.hexdigest() != parameter.sha256:
            for file, _ in spans:
                self.check_file(self.manifest.file_by_name[file.path.name])
            raise FormatError(f"{self.path}: {name} is not what the manifest describes. {self._remedy}")

    def read(self, name: str) -> "Tensor":
        """One whole parameter, from however many files hold it."""
        parameter = self.manifest.parameter_by_name[name]
        tensor = empty_tensor(parameter.dtype, parameter.shape)
        target, start = tensor_bytes(tensor), 0
        for piece in self.pieces(name):
            target[start : start + len(piece)] = piece
            start += len(piece)
        return tensor

    def buffers(self) -> dict[str, "Tensor"]:
        """The model's persistent buffers, such as a router's bias. Most models have none."""
        if BUFFERS_NAME not in self.manifest.file_by_name:
            return {}
        self.check_file(self.manifest.file_by_name[BUFFERS_NAME])
        file = TensorFile(self.path / BUFFERS_NAME, self._remedy)
        return {name: file.read(name) for name in file.entries}

    def carried(self) -> TensorFile | None:
        """The source's tensors that training does not use, under its checkpoint's keys. The file is checked first."""
        if CARRIED_NAME not in self.manifest.file_by_name:
            return None
        self.check_file(self.manifest.file_by_name[CARRIED_NAME])
        return TensorFile(self.path / CARRIED_NAME, self._remedy)

    def _spans(self, parameter: ParameterSpec) -> list[tuple[TensorFile, int]]:
        """The files that hold a parameter, in order, each with its count of bytes."""
        width = element_bytes(parameter.dtype)
        if self.manifest.kind == SHARDS:
            ranges = (partition_range(parameter.elements, r, self.world_size) for r in range(self.world_size))
            return [(self.rank_file(r), len(part) * width) for r, part in enumerate(ranges)]
        for spec in self.manifest.files_with(WEIGHTS):
            file = self._weights_file(spec.name)
            if parameter.name in file.entries:
                return [(file, parameter.elements * width)]
        raise FormatError(f"No file in {self.path} holds {parameter.name}. {self._remedy}")

    def _weights_file(self, name: str) -> TensorFile:
        if name not in self._open_files:
            file = TensorFile(self.path / name, self._remedy)
            if self.manifest.kind == SHARDS:
                self._check_rank_header(file)
            if file.path.stat().st_size != self.manifest.file_by_name[name].size:
                raise file.fault("is not the file that the manifest describes: its size differs")
            self._open_files[name] = file
        return self._open_files[name]

    def _check_rank_header(self, file: TensorFile) -> None:
        if file.metadata.get("model_id") != self.manifest.model_id:
            raise file.fault(
                "is a foreign file: it belongs to another model, or to another run of `prep loftq`"
            )
        if file.metadata.get("file") != file.path.name:
            raise file.fault(f"is a foreign file: it was written as {file.metadata.get('file')}")
        if list(file.entries.values()) != partition_entries(self.manifest.parameters, self.world_size):
            raise file.fault("is damaged: its header does not list the manifest's parameters")

    def _checksum_fault(self, path: Path) -> FormatError:
        return FormatError(
            f"{path} is damaged or was changed: its checksum is not the manifest's. {self._remedy}"
        )


def find_replaced(out: Path, model_id: str) -> Path | None:
    """Shards with this id that release 0.1 set aside in `out` before it replaced them."""
    for folder in sorted(out.glob(f"replaced-{glob.escape(model_id[:8])}*"), reverse=True):
        with suppress(FormatError):
            if ModelFolder(folder).manifest.model_id == model_id:
                return folder
    return None


def partition_entries(parameters: tuple[ParameterSpec, ...], world_size: int) -> list[TensorEntry]:
    """What every rank's file holds. Wider dtypes come first, which aligns each tensor with no gaps."""
    ordered = sorted(parameters, key=lambda parameter: -element_bytes(parameter.dtype))
    return [TensorEntry(p.name, p.dtype, (partition_size(p.elements, world_size),)) for p in ordered]


def _why_no_manifest(path: Path) -> str:
    if not path.exists():
        return f"{path} does not exist. Check the path, or make it with `prep loftq` and `prep pack`."
    if not path.is_dir():
        return f"{path} is a file. Give the folder that holds {MANIFEST_NAME}."
    if (path / "loftq" / MANIFEST_NAME).is_file():
        return (
            f"{path} has no {MANIFEST_NAME}, only a {STAGE_ONE} folder. "
            f"Run `prep pack --from {quoted(path / 'loftq')} --out {quoted(path)}`."
        )
    return f"{path / MANIFEST_NAME} is missing. Give a folder that `prep loftq` or `prep pack` has finished."
