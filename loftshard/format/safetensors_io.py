"""Safetensors files, read and written piece by piece.

The `safetensors` library writes only from tensors that are all in memory, and reads through a mapping
whose pages count against the process. Streaming needs neither, and the format is small:
8 bytes of header length, a JSON header, then the tensors' bytes with no gaps.
"""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, BinaryIO

from loftshard.base.errors import FormatError

if TYPE_CHECKING:
    import torch

# safetensors' name -> torch's name, bytes per element
DTYPES = {
    "BF16": ("bfloat16", 2),
    "F16": ("float16", 2),
    "F32": ("float32", 4),
    "F64": ("float64", 8),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "BOOL": ("bool", 1),
    "U8": ("uint8", 1),
    "I8": ("int8", 1),
    "I16": ("int16", 2),
    "I32": ("int32", 4),
    "I64": ("int64", 8),
    "U16": ("uint16", 2),
    "U32": ("uint32", 4),
    "U64": ("uint64", 8),
    "C64": ("complex64", 8),
}
_HEADER_LIMIT_BYTES = 100_000_000  # the library's own


def element_bytes(dtype: str) -> int:
    return DTYPES[dtype][1]


def dtype_name(dtype: "torch.dtype") -> str:
    return next(name for name, (torch_name, _) in DTYPES.items() if f"torch.{torch_name}" == str(dtype))


def empty_tensor(dtype: str, shape: tuple[int, ...]) -> "torch.Tensor":
    import torch

    return torch.empty(shape, dtype=getattr(torch, DTYPES[dtype][0]), device="cpu")


def tensor_bytes(tensor: "torch.Tensor") -> memoryview:
    """A tensor's bytes, never its values. For a contiguous CPU tensor this is a view that can be written to."""
    import torch

    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


@dataclass(frozen=True)
class TensorEntry:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * element_bytes(self.dtype)


class TensorFileWriter:
    """Writes the header at once, then takes the entries' bytes in order, in pieces of any size."""

    def __init__(self, path: Path, entries: Iterable[TensorEntry], metadata: Mapping[str, str] | None = None):
        header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
        end = 0
        for entry in entries:
            offsets = [end, end + entry.size_bytes]
            header[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": offsets}
            end += entry.size_bytes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self.size = 8 + len(text) + end
        self._digest = hashlib.sha256()
        self._path, self._file = path, path.open("wb")
        self.write(len(text).to_bytes(8, "little") + text)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._digest.update(data)
        self._opened().write(data)

    def release(self) -> None:
        """Close the file until the next write, so that thousands can be written in turn."""
        self._file.close()

    def _opened(self) -> BinaryIO:
        if self._file.closed:
            self._file = self._path.open("ab")
        return self._file

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest()

    def __enter__(self) -> "TensorFileWriter":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if kind is not None:
            return self.release()
        with self._opened() as file:
            assert file.tell() == self.size, f"{file.name} got other bytes than its header promises"
            file.flush()
            os.fsync(file.fileno())


class TensorFile:
    """A file's checked header. It holds no file open between reads."""

    def __init__(self, path: Path, remedy: str = "Copy it again.") -> None:
        self.path, self._remedy = path, remedy
        self.entries: dict[str, TensorEntry] = {}  # in the order of their bytes
        self._starts: dict[str, int] = {}
        if not path.is_file():
            raise self.fault("is missing")
        size = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(8)
            length = int.from_bytes(prefix, "little")
            if length > _HEADER_LIMIT_BYTES:
                raise self.fault("is damaged, or is not a safetensors file")
            if 8 + length > size:
                raise self.fault("is cut short inside its header")
            self.header_bytes = prefix + file.read(length)
        try:
            end = self._parse_header()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise self.fault("is damaged: its header cannot be read") from None
        if size != end:
            raise self.fault(
                f"is {'cut short' if size < end else 'too long'}: {size:,} bytes in place of {end:,}"
            )

    def _parse_header(self) -> int:
        header = json.loads(self.header_bytes[8:])
        self.metadata: dict[str, str] = dict(header.pop("__metadata__", None) or {})
        end = 0
        for name, fields in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            entry = TensorEntry(name, fields["dtype"], tuple(fields["shape"]))
            start, stop = fields["data_offsets"]
            # A dtype that we do not know is the caller's to refuse by name.
            if start != end or (entry.dtype in DTYPES and stop - start != entry.size_bytes):
                raise ValueError(name)
            self.entries[name], self._starts[name], end = entry, len(self.header_bytes) + start, stop
        return len(self.header_bytes) + end

    def fault(self, cause: str) -> FormatError:
        return FormatError(f"{self.path} {cause}. {self._remedy}")

    def read_into(self, name: str, buffer: memoryview, start_byte: int = 0) -> None:
        """Fill `buffer` from a tensor's bytes."""
        with self.path.open("rb") as file:
            file.seek(self._starts[name] + start_byte)
            if file.readinto(buffer) != len(buffer):
                raise self.fault("was cut short while it was being read")

    def read(self, name: str) -> "torch.Tensor":
        entry = self.entries[name]
        tensor = empty_tensor(entry.dtype, entry.shape)
        self.read_into(name, tensor_bytes(tensor))
        return tensor


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
