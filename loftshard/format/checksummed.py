"""A safetensors file that carries its own checksum, and is written atomically.

Its last tensor, `sha256`, is the digest of every byte before it. Adapters and checkpoints are such files.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from loftshard.base.atomic import atomic_file
from loftshard.format.safetensors_io import TensorEntry, TensorFile, TensorFileWriter, tensor_bytes

if TYPE_CHECKING:
    from torch import Tensor

CHECKSUM = TensorEntry("sha256", "U8", (32,))


@contextmanager
def writing_checksummed(
    path: Path, entries: Sequence[TensorEntry], metadata: Mapping[str, str]
) -> Iterator[Callable[["Tensor"], None]]:
    """Yield a function that takes the entries' tensors in order."""
    with (
        atomic_file(path) as temporary,
        TensorFileWriter(temporary, [*entries, CHECKSUM], metadata) as writer,
    ):
        yield lambda tensor: writer.write(tensor_bytes(tensor))
        writer.write(bytes.fromhex(writer.sha256))


def stored_checksum(path: Path) -> str:
    """It identifies the file's content, and is read without verifying it."""
    with path.open("rb") as stream:
        stream.seek(-CHECKSUM.size_bytes, os.SEEK_END)
        return stream.read().hex()


def open_checksummed(path: Path, remedy: str) -> TensorFile:
    """Read the file once to verify its checksum, which is left out of the entries."""
    file = TensorFile(path, remedy)
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        left = path.stat().st_size - CHECKSUM.size_bytes
        while left > 0 and (piece := stream.read(min(left, 2**24))):
            digest.update(piece)
            left -= len(piece)
        if file.entries.pop(CHECKSUM.name, None) != CHECKSUM or stream.read() != digest.digest():
            raise file.fault("is damaged: its checksum does not match")
    return file
