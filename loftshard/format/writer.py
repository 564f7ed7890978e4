"""Write the files of a stage-one folder or a shard folder."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from loftshard.base.atomic import copy_file
from loftshard.format.layout import rank_file_name
from loftshard.format.local_paths import without_local_paths
from loftshard.format.manifest import (
    CARRIED,
    CARRIED_NAME,
    MODEL,
    SHARDS,
    WEIGHTS,
    FileSpec,
    Manifest,
    ParameterSpec,
    write_manifest,
)
from loftshard.format.reader import ModelFolder, partition_entries
from loftshard.format.safetensors_io import (
    TensorEntry,
    TensorFileWriter,
    dtype_name,
    element_bytes,
    file_sha256,
    tensor_bytes,
)

if TYPE_CHECKING:
    from torch import Tensor


def write_tensors(
    path: Path,
    tensors: Mapping[str, "Tensor"],
    role: str = WEIGHTS,
    metadata: Mapping[str, str] | None = None,
) -> FileSpec:
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    entries = [
        TensorEntry(name, dtype_name(tensors[name].dtype), tuple(tensors[name].shape)) for name in names
    ]
    with TensorFileWriter(path, entries, metadata) as writer:
        for name in names:
            writer.write(tensor_bytes(tensors[name]))
    return FileSpec(path.name, role, writer.size, writer.sha256)


def write_carried(folder: Path, entries: Iterable[TensorEntry], read: Callable[[str], "Tensor"]) -> FileSpec:
    """Write the tensors that training does not use, holding one at a time."""
    ordered = sorted(entries, key=lambda entry: -element_bytes(entry.dtype))
    with TensorFileWriter(folder / CARRIED_NAME, ordered) as writer:
        for entry in ordered:
            writer.write(tensor_bytes(read(entry.name)))
    return FileSpec(CARRIED_NAME, CARRIED, writer.size, writer.sha256)


def describe_parameter(name: str, tensor: "Tensor", aliases: tuple[str, ...] = ()) -> ParameterSpec:
    digest = hashlib.sha256(tensor_bytes(tensor)).hexdigest()
    return ParameterSpec(name, tuple(tensor.shape), dtype_name(tensor.dtype), digest, aliases)


def describe_file(folder: Path, name: str, role: str) -> FileSpec:
    return FileSpec(name, role, (folder / name).stat().st_size, file_sha256(folder / name))


def copy_model_files(origin: Path, names: Iterable[str], folder: Path) -> list[FileSpec]:
    """Copy config, tokenizer and processor files, byte for byte."""
    copied = []
    for name in names:
        _copy(origin, name, folder)
        copied.append(describe_file(folder, name, MODEL))
    return copied


def _copy(origin: Path, name: str, folder: Path) -> None:
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    copy_file(origin / name, folder / name)


def write_shards(
    origin: ModelFolder, folder: Path, world_size: int, advance: Callable[[int], object]
) -> Manifest:
    """Stream `origin` into one file per rank. Only bytes move, a few megabytes at a time."""
    files = origin.manifest.files_with(MODEL, CARRIED)
    for file in files:
        origin.check_file(file)
        _copy(origin.path, file.name, folder)
    entries = partition_entries(origin.manifest.parameters, world_size)
    names = [rank_file_name(process_rank, world_size) for process_rank in range(world_size)]
    with ExitStack() as stack:
        identity = {"model_id": origin.manifest.model_id}
        writers = []
        for name in names:
            writers.append(
                stack.enter_context(TensorFileWriter(folder / name, entries, {**identity, "file": name}))
            )
            writers[-1].release()
        for entry in entries:
            _write_partitions(origin.pieces(entry.name), writers, entry.size_bytes, advance)
    files += [FileSpec(name, WEIGHTS, w.size, w.sha256) for name, w in zip(names, writers, strict=True)]
    manifest = replace(
        without_local_paths(origin.manifest), kind=SHARDS, world_size=world_size, files=tuple(files)
    )
    write_manifest(folder, manifest)
    return manifest


def _write_partitions(
    pieces: Iterable[memoryview],
    writers: list[TensorFileWriter],
    partition_bytes: int,
    advance: Callable[[int], object],
) -> None:
    """Give each writer in turn `partition_bytes` of one parameter, and zeros once it runs out."""
    position = 0

    def write(piece: memoryview) -> None:
        nonlocal position
        while len(piece):
            count = min(len(piece), partition_bytes - position % partition_bytes)
            writer = writers[position // partition_bytes]
            writer.write(piece[:count])
            piece, position = piece[count:], position + count
            if position % partition_bytes == 0:
                writer.release()

    for piece in pieces:
        write(piece)
        advance(len(piece))
    write(memoryview(bytes(partition_bytes * len(writers) - position)))
