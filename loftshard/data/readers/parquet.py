"""Stream a Parquet file, reading only the columns that are used."""

from collections.abc import Iterator
from pathlib import Path

from loftshard.base.errors import UserError, import_extra
from loftshard.data.record import Row, check_limits
from loftshard.data.schema.columns import Columns
from loftshard.data.schema.messages import without_arrow_nulls

_BATCH_ROWS = 128


def parquet_rows(path: Path, name: str, columns: Columns) -> Iterator[Row]:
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
                    yield where, {name: without_arrow_nulls(cell) for name, cell in cells.items()}
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"{name}, row {number + 1}: the file is cut, damaged or not Parquet ({error}). Copy it again."
        ) from None
