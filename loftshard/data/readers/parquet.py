"""Stream a Parquet file, reading only the columns that are used."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loftshard.base.errors import UserError, import_extra
from loftshard.data.rows import Row, Schema, check_limits

_BATCH_ROWS = 128


def parquet_rows(path: Path, name: str, columns: Schema) -> Iterator[Row]:
    arrow = import_extra("pyarrow", "parquet", "Reading Parquet")
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
    number = 0
    try:
        # Without a buffer size, Arrow reads a whole row group, which is often the whole file.
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = columns.useful(file.schema_arrow.names, name)
            for batch in file.iter_batches(_BATCH_ROWS, columns=names, use_threads=False):
                for cells in batch.to_pylist():
                    number += 1
                    where = f"{name}, row {number}"
                    check_limits(cells, where)
                    yield where, {name: without_arrow_nulls(cell, columns) for name, cell in cells.items()}
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"{name}, row {number + 1}: the file is cut, damaged or not Parquet ({error}). Copy it again."
        ) from None


def without_arrow_nulls(value: Any, columns: Schema) -> Any:
    """Arrow gives each object every key that any row has there, so a call would gain other calls' arguments."""
    if isinstance(value, list):
        return [without_arrow_nulls(item, columns) for item in value]
    if not isinstance(value, dict):
        return value
    is_message = columns.is_message(value)
    kept = {key: item for key, item in value.items() if item is not None or is_message}
    return {key: without_arrow_nulls(item, columns) for key, item in kept.items()}
