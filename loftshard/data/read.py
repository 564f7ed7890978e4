"""The one data reader: any supported source, as a stream of records."""

from collections.abc import Callable, Iterator
from pathlib import Path

from loftshard.base.console import note
from loftshard.base.errors import UserError, explain_os_errors
from loftshard.data.locate import DataSource, locate_data
from loftshard.data.prompts import TaskColumns
from loftshard.data.readers.files import file_rows
from loftshard.data.readers.hub import dataset_rows
from loftshard.data.record import Record
from loftshard.data.schema.columns import Columns
from loftshard.data.schema.layouts import LayoutError
from loftshard.data.schema.pairs import PairColumns
from loftshard.data.settings import RecordSettings


def read_records(
    source: str | Path | DataSource,
    settings: RecordSettings,
    report: Callable[[str], None] = note,
    as_pairs: bool | None = None,
    to_learn: bool = True,
) -> Iterator[Record]:
    """Stream the records. A missing source is refused at once, and a broken record when it is reached.

    Blank rows are skipped. A record with nothing to learn, such as an empty answer, is passed on
    for the caller to count. `report` is told of skipped files and titles, and of unused columns.
    `as_pairs` overrides the settings on whether the rows are preference pairs. Unless they are read `to_learn`
    from, as for calibration, a doubt about which answers are meant is no reason to refuse them.
    """
    if settings.reads_tasks:
        return read_as(source, settings, TaskColumns(settings, report))
    as_pairs = settings.reads_pairs if as_pairs is None else as_pairs
    return read_as(source, settings, (PairColumns if as_pairs else Columns)(settings, report, to_learn))


def read_as(source: str | Path | DataSource, settings: RecordSettings, columns: Columns) -> Iterator[Record]:
    """Like `read_records`, with the layouts of `columns`."""
    located = source if isinstance(source, DataSource) else locate_data(str(source))
    return _records(located, settings, columns)


def holds_pairs(source: str | Path, settings: RecordSettings, expected: bool = False) -> bool:
    """Whether to read preference pairs: as `expected`, unless the first record reads only the other way."""
    if settings.reads_pairs:
        return True
    fitting = []  # the kinds whose columns the record has, though it is broken
    for as_pairs in (expected, not expected):
        try:
            next(read_records(source, settings, lambda _: None, as_pairs), None)
            return as_pairs
        except UserError as error:
            fitting += [] if isinstance(error, LayoutError) else [as_pairs]
    return next(iter(fitting), expected)


def _records(source: DataSource, settings: RecordSettings, columns: Columns) -> Iterator[Record]:
    if source.kind == "file":
        columns.folder = Path(source.location).absolute().parent
        rows = file_rows(Path(source.location), source.location, settings, columns)
    else:
        rows = dataset_rows(source.location, source.split, source.revision, settings, columns)
    with explain_os_errors():
        for where, cells in rows:
            yield columns.record(where, cells)
    columns.finish()
