"""Stream a Parquet file, reading only the columns that are used."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loftshard.base.errors import UserError, import_extra
from loftshard.data.rows import MAX_CHARACTERS, Row, Schema, check_limits, too_large

# A column that is stored in so few bytes is left in its dictionary until its row has been measured.
_SMALL_BYTES = 1 << 21


def parquet_rows(path: Path, name: str, columns: Schema) -> Iterator[Row]:
    """One row is unpacked at a time: a few bytes of Parquet can stand for gigabytes."""
    arrow = import_extra("pyarrow", "parquet", "Reading Parquet")
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
    number = 1
    try:
        with parquet.ParquetFile(path) as file:
            metadata, names = file.metadata, columns.useful(file.schema_arrow.names, name)
        for group in range(metadata.num_row_groups):
            repeated = _checked_lists(metadata, group, names, f"{name}, from row {number}")
            # Without a buffer size, Arrow reads a whole row group, which is often the whole file.
            options = {"metadata": metadata, "buffer_size": 1 << 20, "pre_buffer": False}
            with parquet.ParquetFile(path, read_dictionary=repeated, **options) as file:
                for row in file.iter_batches(1, [group], names, use_threads=False):
                    where = f"{name}, row {number}"
                    if repeated and sum(map(_repeated_characters, row.columns)) > MAX_CHARACTERS:
                        raise too_large(where)
                    (cells,) = row.to_pylist()
                    check_limits(cells, where)
                    yield where, {name: without_arrow_nulls(cell, columns) for name, cell in cells.items()}
                    number += 1
    except MemoryError:
        raise too_large(f"{name}, row {number}") from None
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"{name}, row {number}: the file is cut, damaged or not Parquet ({error}). Copy it again."
        ) from None


def _checked_lists(metadata: Any, group: int, names: list[str], where: str) -> list[str]:
    """Refuse a row group whose average row is too large. Return its lists that may repeat one text many times."""
    rows, repeated = metadata.row_group(group), []
    for index in range(rows.num_columns):
        chunk, leaf = rows.column(index), metadata.schema.column(index)
        if not any(f"{leaf.path}.".startswith(f"{name}.") for name in names):
            continue
        if max(chunk.total_uncompressed_size, chunk.num_values) > MAX_CHARACTERS * max(rows.num_rows, 1):
            raise too_large(where)
        may_repeat = (
            leaf.max_repetition_level and leaf.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
        )
        may_be_large = chunk.total_uncompressed_size * chunk.num_values > MAX_CHARACTERS
        if may_repeat and may_be_large and chunk.total_compressed_size < _SMALL_BYTES:
            repeated.append(leaf.path)
    return repeated


def _repeated_characters(array: Any) -> int:
    if hasattr(array, "dictionary"):
        texts, counts = array.dictionary, Counter(array.indices.drop_null().to_pylist())
        return sum(len(texts[index].as_py()) * count for index, count in counts.items())
    if not (array.type.num_fields and hasattr(array, "flatten")):
        return 0
    inner = array.flatten()  # a struct's fields, or a list's items
    return sum(map(_repeated_characters, inner if isinstance(inner, list) else [inner]))


def without_arrow_nulls(value: Any, columns: Schema) -> Any:
    """Arrow gives each object every key that any row has there, so a call would gain other calls' arguments."""
    if isinstance(value, list):
        return [without_arrow_nulls(item, columns) for item in value]
    if not isinstance(value, dict):
        return value
    is_message = columns.is_message(value)
    kept = {key: item for key, item in value.items() if item is not None or is_message}
    return {key: without_arrow_nulls(item, columns) for key, item in kept.items()}
