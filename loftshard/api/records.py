"""A program's records as a data file, which is what ranks read and what a run keeps the name of."""

import hashlib
import io
import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from loftshard.base.cache import cache_folder
from loftshard.base.errors import UserError
from loftshard.data.readers.parquet import without_arrow_nulls
from loftshard.data.schema import media
from loftshard.data.schema.columns import Columns
from loftshard.data.schema.layouts import plain_name
from loftshard.data.settings import RecordSettings

PathLike = str | os.PathLike[str]
Data = PathLike | Iterable[PathLike] | Iterable[Mapping[str, Any]]


def data_files(data: Data | None) -> list[str] | None:
    if data is None or isinstance(data, str | os.PathLike):
        return None if data is None else [os.fspath(data)]
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise UserError(
            f"A {type(data).__name__} is no data. Give files' names, a list of records, or one split of a dataset."
        )
    items = _items(data)
    if not (first := list(itertools.islice(items, 1))):
        raise UserError("The data is empty. Give files' names, or records.")
    if isinstance(first[0], str | os.PathLike):
        return [_name(item) for item in itertools.chain(first, items)]
    return [_kept(itertools.starmap(_line, enumerate(itertools.chain(first, items), 1)), ".jsonl")]


def png_bytes(image: Any) -> bytes:
    """Of a Pillow image."""
    if not hasattr(image, "getexif"):
        raise UserError(f"A {type(image).__name__} is no image. Give a path or a Pillow image.")
    file = io.BytesIO()
    (image.convert("RGB") if image.mode in ("CMYK", "YCbCr") else image).save(
        file, "PNG", exif=image.getexif()
    )
    return file.getvalue()


def _items(data: Any) -> Iterator[Any]:
    if hasattr(data, "iterrows"):  # pandas
        return iter(data.astype(object).where(data.notna(), None).to_dict("records"))
    if not hasattr(data, "features"):
        return iter(data)
    if hasattr(data, "to_iterable_dataset") and data.format["type"] != "custom":
        data = data.with_format(None).to_iterable_dataset().decode(False)  # An image keeps its file's bytes.
    columns = Columns(RecordSettings(), lambda _: None)
    return ({name: without_arrow_nulls(cell, columns) for name, cell in row.items()} for row in data)


def _name(item: Any) -> str:
    if not isinstance(item, str | os.PathLike):
        raise UserError(
            "The data has both files' names and records. Save the records to a file, and name that."
        )
    return str(os.fspath(item))


def _line(number: int, record: Any) -> bytes:
    if not isinstance(record, Mapping):
        raise UserError(
            f"Record {number} is a {type(record).__name__}. Make each a dict of columns, as in {{'messages': [...]}}."
        )
    try:
        cells = {name: _plain(cell, _names_images(name)) for name, cell in record.items()}
        return json.dumps(cells).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(
            f"Record {number} cannot be written as JSON: {error}. Remove that column, or save the data as Parquet and "
            "give that file."
        ) from None


def _plain(value: Any, is_image: bool) -> Any:
    """An image becomes a file's absolute path, since any other would be taken from the data file's folder."""
    if isinstance(value, Mapping):
        is_image = is_image or "image" in str(value.get("type"))
        return {
            key: _plain(item, key != "type" and (is_image or ("role" in value and _names_images(key))))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_plain(item, is_image) for item in value]
    if hasattr(value, "getexif") or (is_image and isinstance(value, bytes)):
        return _kept([value if isinstance(value, bytes) else png_bytes(value)], "")
    if isinstance(value, str | os.PathLike):
        return os.path.abspath(value) if is_image and os.path.isfile(value) else os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy and PyTorch
        return _plain(value.tolist(), is_image)
    return value.isoformat() if hasattr(value, "isoformat") else value


def _names_images(key: Any) -> bool:
    return (name := plain_name(str(key))) in media.COLUMNS and media.kind_of(name) == media.IMAGE


def _kept(pieces: Iterable[bytes], suffix: str) -> str:
    """In a private file that is named by its hash, so that the same records resume a run."""
    folder, digest = (cache_folder() / "records").absolute(), hashlib.sha256()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as work:
        with (temporary := Path(work, "file")).open("wb") as file:
            for piece in pieces:
                digest.update(piece)
                file.write(piece)
        return str(temporary.replace(folder / f"{digest.hexdigest()[:32]}{suffix}"))
