"""The tensors in a checkpoint's safetensors files, under its own keys. No file stays open between reads."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from loftshard.base.errors import FormatError, first_line


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    decoded_from: str | None = None  # its low-precision format on disk, such as "FP8"


def stored_tensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """Reads only the files' headers."""
    stored = {}
    for path in paths:
        with _opened(path) as file:
            for key in file.offset_keys():
                header = file.get_slice(key)
                shape = tuple(header.get_shape())
                stored[key] = StoredTensor(path, header.get_dtype(), shape, partial(_read, path, key))
    return stored


def damaged(path: Path, cause: str) -> FormatError:
    return FormatError(f"{path} {cause}. Download or copy the model again.")


def _read(path: Path, key: str) -> Tensor:
    with _opened(path) as file:
        return file.get_tensor(key)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """With `pread`: a mapped file's pages would count as this process's memory."""
    try:
        with safe_open(path, "pt", backend="pread") as file:
            yield file
    except SafetensorError as error:
        raise damaged(path, f"is cut short, damaged or not safetensors ({first_line(error)})") from error
    except OSError as error:
        raise damaged(path, f"cannot be read ({first_line(error)})") from error
