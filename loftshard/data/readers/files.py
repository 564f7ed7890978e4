"""Tell a file's format from its name and its first bytes, and stream its rows."""

import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from loftshard.base.errors import UserError
from loftshard.data.readers.csv import HEAD_LINES, find_header, table_rows
from loftshard.data.readers.json import json_rows
from loftshard.data.readers.parquet import parquet_rows
from loftshard.data.readers.text import open_text, text_rows, unit_of
from loftshard.data.rows import Row, Schema
from loftshard.data.settings import RecordSettings

FORMATS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".txt", ".text", ".raw", ".md", ".rst", ""), "text"),
}
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV UTF-8",
    b"%PDF-": "a PDF. Extract its text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it",
    b"\xfd7zXZ": "compressed with xz. Unpack it",
    b"BZh91AY": "compressed with bzip2. Unpack it",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_JSON_START = re.compile(r'[\s\ufeff]*(\[\s*){0,2}\{\s*"')
_HEAD_CHARACTERS = 1 << 16


def suffix_of(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def visible_files(folder: Path) -> list[Path]:
    """The files at any depth, relative to `folder`."""
    names = (file.relative_to(folder) for file in sorted(folder.rglob("*")) if file.is_file())
    return [name for name in names if not any(part.startswith(".") for part in name.parts)]


def file_rows(path: Path, name: str, settings: RecordSettings, columns: Schema) -> Iterator[Row]:
    """The rows of `path`. `name` is what messages call it, and gives the suffix."""
    kind = _format(path, name, settings, columns)
    if kind == "parquet":
        yield from parquet_rows(path, name, columns)
        return
    with open_text(path, name, settings.encoding) as file:
        if kind == "json":
            rows = json_rows(
                file,
                lambda item: columns.is_message(item) and not columns.recognises(item),
                columns.chat_column,
            )
            for row in rows:
                yield from _unwrapped(row, columns)
        elif kind == "table":
            yield from table_rows(file, columns)
        else:
            yield from text_rows(file, settings.text_unit or _text_unit(path, name, settings, columns))


def _text_unit(path: Path, name: str, settings: RecordSettings, columns: Schema) -> str:
    with open_text(path, name, settings.encoding) as file:
        unit = unit_of(file.read(_HEAD_CHARACTERS).split("\n"))
    if unit != "line":
        columns.report(f"{name}: its lines run on, so it is read as with `--text-unit {unit}`.")
    return unit


def _format(path: Path, name: str, settings: RecordSettings, columns: Schema) -> str:
    with path.open("rb") as raw:
        magic = raw.read(32)
    for start, description in _FOREIGN.items():
        if magic.startswith(start):
            raise UserError(f"{name} is {description}.")
    kind = FORMATS.get(suffix_of(name))
    if kind == "parquet" or magic.startswith(b"PAR1\x15"):
        return "parquet"
    with open_text(path, name, settings.encoding) as file:
        start_text = file.read(_HEAD_CHARACTERS)
    if _JSON_START.match(start_text):
        return "json"
    if kind in ("json", "table"):
        return kind
    # Excel saves its "Unicode text", a table with tabs, as .txt.
    head = list(itertools.islice(re.findall(r".*\n|.+", start_text), HEAD_LINES))
    header = find_header(head, columns)
    if header and (header.delimiter == "\t" or (header.first_line == 1 and header.labels > 1)):
        return "table"
    if settings.maps_columns and (header or settings.text_column != "text"):
        return "table"
    if kind is None:
        raise UserError(
            f"{name}: unknown format. End its name with .jsonl, .json, .csv, .tsv, .parquet or .txt."
        )
    return kind


def _unwrapped(row: Row, columns: Schema) -> Iterator[Row]:
    """The records in a wrapper such as `{"version": 1, "data": [...]}`; else the row itself."""
    where, cells = row
    keys = [key for key, value in cells.items() if _holds_records(value, columns)]
    if not keys or columns.recognises(cells):
        yield row
        return
    if len(keys) > 1:
        raise UserError(f"{where}: `{keys[0]}` and `{keys[1]}` both hold records. Save each in its own file.")
    for number, item in enumerate(cells[keys[0]], start=1):
        place = f"{where}, item {number} of `{keys[0]}`"
        if isinstance(item, list) and item and columns.is_message(item[0]):
            item = {columns.chat_column: item}
        if not isinstance(item, Mapping):
            raise UserError(f"{place}: expected a JSON object. Mend or remove it.")
        yield place, item


def _holds_records(value: object, columns: Schema) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, list):
        return bool(first) and columns.is_message(first[0])
    # The turns of a dialogue are not records, even if each has a `text`.
    is_object = isinstance(first, Mapping) and not {"role", "from", "speaker"} & first.keys()
    return is_object and columns.recognises(first or ())
