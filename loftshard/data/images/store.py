"""The images of tokenized examples, beside their tokens. Data with no image has none of these files.

images.jsonl     a line for each example that has images: for each sequence, their tokens, digests and sources
image_index.bin  two uint64 for each such example: its number, and where its line starts
image_keys.bin   each image's example, sequence, first token and digest. The data's fingerprint covers this one
embedded.bin     the bytes of images that their records held. An image that is a file is read from there again
"""

import json
import os
import struct
import tempfile
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from loftshard.base.cache import cache_folder
from loftshard.data.held_file import HeldFile
from loftshard.data.images.image import Image, PlacedImage
from loftshard.data.record import Tokens, images_in

KEYS_NAME, LINES_NAME, INDEX_NAME = "image_keys.bin", "images.jsonl", "image_index.bin"
_EMBEDDED_NAME = "embedded.bin"


class ImageWriter:
    def __init__(self, create: Callable[[str], IO[bytes]]) -> None:
        self._keys, self._lines, self._index, self._embedded = map(
            create, (KEYS_NAME, LINES_NAME, INDEX_NAME, _EMBEDDED_NAME)
        )

    def write(self, example: int, sequences: Sequence[Tokens]) -> int:
        """Returns how many different images the example has."""
        sources: dict[str, Any] = {}
        for number, sequence in enumerate(sequences):
            for start, _, image in images_in(sequence):
                self._keys.write(struct.pack("<3Q", example, number, start) + bytes.fromhex(image.digest))
                if image.digest not in sources:
                    sources[image.digest] = self._source(image)
        line = [
            [(start, end, image.digest, sources[image.digest]) for start, end, image in images_in(sequence)]
            for sequence in sequences
        ]
        self._index.write(struct.pack("<2Q", example, self._lines.tell()))
        self._lines.write(json.dumps(line).encode() + b"\n")
        return len(sources)

    def _source(self, image: Image) -> str | tuple[int, int]:
        if isinstance(image.source, Path):
            return str(image.source)
        return self._embedded.tell(), self._embedded.write(image.read())


class Spool:
    """Keeps the bytes of images in a file with no name, for records that are held in memory."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def kept(self, image: Image) -> Image:
        if not isinstance(image.source, bytes):
            return image
        if self._file is None:
            cache_folder().mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115 - It lives as long as its images.
            weakref.finalize(self, self._file.close)
        offset, size = self._file.tell(), self._file.write(image.source)
        self._file.flush()
        return replace(image, source=partial(self._read, self._file.fileno(), offset, size))

    def _read(self, descriptor: int, offset: int, size: int) -> bytes:
        return os.pread(descriptor, size, offset)


class StoredImages:
    def __init__(self, folder: Path) -> None:
        self._examples, starts = np.fromfile(folder / INDEX_NAME, dtype="<i8").reshape(-1, 2).T
        self._edges = np.append(starts, (folder / LINES_NAME).stat().st_size)
        self._lines, self._embedded = HeldFile(folder / LINES_NAME), HeldFile(folder / _EMBEDDED_NAME)

    def of(self, example: int) -> list[tuple[PlacedImage, ...]]:
        """For each of its sequences; or nothing, if it has no image."""
        line = int(np.searchsorted(self._examples, example))
        if line == len(self._examples) or self._examples[line] != example:
            return []
        first, last = self._edges[line : line + 2].tolist()
        return [
            tuple(PlacedImage(start, end, self._image(source, digest)) for start, end, digest, source in own)
            for own in json.loads(self._lines.read(first, last - first))
        ]

    def _image(self, source: str | list[int], digest: str) -> Image:
        return Image(
            Path(source) if isinstance(source, str) else partial(self._embedded.read, *source), digest=digest
        )
