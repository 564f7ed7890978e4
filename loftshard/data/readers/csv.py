"""Stream CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from loftshard.base.errors import UserError
from loftshard.data.readers.text import TextFile
from loftshard.data.rows import MAX_CHARACTERS, Row, Schema, too_large

HEAD_LINES = 50
_DELIMITERS = ",\t;|"
# A file of one column has no delimiter. `TextFile` refuses zero bytes, so this one splits nothing.
_NO_DELIMITER = "\0"
# A table copied from a chat or a README stands between two of these.
_FENCE = "```"
_MARKDOWN_RULE = re.compile(r"\s*\|?(\s*:?-{3,}:?\s*\|)+(\s*:?-{3,}:?)?\s*")
_QUOTING = (
    "Put quotes around a cell that holds a delimiter, a quote or a line end, and double its own quotes."
)


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    delimiter: str
    spaced: bool  # `question, answer`: the space after a delimiter is no part of the cell
    first_line: int
    last_line: int

    @property
    def labels(self) -> int:
        """How many cells are single words. Tells the header `id,text` from the prose `Text, as we know`."""
        filled = [name.strip() for name in self.names if name.strip()]
        return len(filled) if all(re.fullmatch(r"\w+", name) for name in filled) else 0


def find_header(head: Sequence[str], columns: Schema) -> Header | None:
    """The first row, under any delimiter, that names columns we can use."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_CHARACTERS))
    found = [header for delimiter in _DELIMITERS for header in _candidates(head, delimiter, columns)]
    found.sort(key=lambda header: (header.first_line, -len(header.names)))
    if found and found[0].labels == 1:
        # A lone `Conversations` may be a title, with the real header below it.
        return next((header for header in found if header.labels > 1), found[0])
    return next(iter(found), None)


def _candidates(head: Sequence[str], delimiter: str, columns: Schema) -> Iterator[Header]:
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    first_line, widths_above = 1, set()
    for cells in reader:
        width = sum(bool(cell.strip()) for cell in cells)
        # Below rows as wide as itself, a row with the one word `text` in it is data.
        is_data = width > 1 and width in widths_above and any(columns.recognises([cell]) for cell in cells)
        if columns.recognises(cells) and not is_data:
            spaced = head[first_line - 1].count(delimiter + " ") >= len(cells) - 1 > 0
            used = delimiter if len(cells) > 1 else _NO_DELIMITER
            yield Header(tuple(cells), used, spaced, first_line, reader.line_num)
        widths_above.add(width)
        first_line = reader.line_num + 1


def table_rows(file: TextFile, columns: Schema) -> Iterator[Row]:
    lines = iter(file)
    head = list(itertools.islice(lines, HEAD_LINES))
    header = find_header(head, columns)
    if header is None:
        if any(line.strip() for line in head):
            raise _no_header(head, file.name, columns)
        return
    if titles := sum(bool(line.strip(_DELIMITERS + ' "\n')) for line in head[: header.first_line - 1]):
        columns.report(
            f"{file.name}: the header is on line {header.first_line}; lines skipped above it: {titles}."
        )
    required = columns.required(header.names, f"{file.name}, line {header.first_line}")
    width = 1 + max(index for index, name in enumerate(header.names) if name.strip())
    # Some programs leave out empty cells at the end of a row, but a lone cell is a footer or a broken row.
    needed = max(min(width, 2), *(1 + header.names.index(name) for name in required))
    fenced = any(line.startswith(_FENCE) for line in head[: header.first_line - 1])
    repeats, markdown, heading = 0, False, _folded(header.names)
    for where, cells in _cells(itertools.chain(head[header.last_line :], lines), header, file.name):
        if not any(cell.strip() for cell in cells) or (fenced and cells == [_FENCE]):
            continue
        if len(cells) > 1 and _folded(cells) == heading:
            repeats += 1
            continue
        if header.delimiter == "|" and _MARKDOWN_RULE.fullmatch("|".join(cells)):
            markdown = True
            continue
        if markdown:  # Its cells are padded to line up.
            cells = [cell.strip() for cell in cells]
        if len(cells) < needed or any(cell.strip() for cell in cells[width:]):
            raise UserError(
                f"{where}: the header names {width} columns, but this row has {len(cells)}. {_QUOTING}"
            )
        yield where, dict(itertools.zip_longest(header.names[:width], cells[:width], fillvalue=""))
    if repeats:
        columns.report(f"{file.name}: rows skipped because they repeat the header: {repeats}.")


def _folded(cells: Sequence[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _could_be_a_row(line: str, header: Header) -> bool:
    cells = line.split(header.delimiter)
    return len(cells) == len(header.names) and all(cell.strip() for cell in cells)


def _cells(lines: Iterator[str], header: Header, name: str) -> Iterator[tuple[str, list[str]]]:
    taken: list[str] = []
    first_line = header.last_line + 1

    def watched() -> Iterator[str]:
        characters = 0
        for line in lines:
            characters = len(line) + (characters if taken else 0)
            if characters > MAX_CHARACTERS:
                raise too_large(f"{name}, line {first_line}", "Look for a quote that is never closed.")
            taken.append(line)
            yield line

    reader = csv.reader(watched(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    while True:
        first_line += len(taken)
        taken.clear()
        where = f"{name}, line {first_line}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            unclosed = "end of data" in str(error) or len(taken) > 1
            cells = taken[0].rstrip("\n").split(header.delimiter)
            # Much TSV is written with no quoting at all: `"Hello," she said` is then just a cell.
            if unclosed or header.delimiter not in ("\t", _NO_DELIMITER) or len(cells) != len(header.names):
                cause = "a quote is not properly closed" if unclosed else "text follows a closing quote"
                raise UserError(f"{where}: {cause}. {_QUOTING}") from None
        if (
            header.delimiter == "\t"
            and len(taken) > 1
            and all(_could_be_a_row(line, header) for line in taken)
        ):
            raise UserError(
                f"{where}: a quote opens here and closes {len(taken) - 1} line(s) below, so it is ambiguous whether "
                f"these lines are one row or several. {_QUOTING} Or save the file as CSV or JSONL."
            )
        yield where, cells


def _no_header(head: Sequence[str], name: str, columns: Schema) -> UserError:
    """Report the row that looks most like a header: the first of the commonest width."""
    best: tuple[int, int, list[str]] = (0, 1, [])
    for delimiter in _DELIMITERS:
        reader = csv.reader(head, delimiter=delimiter)
        rows = [(reader.line_num, cells) for cells in reader if any(cell.strip() for cell in cells)]
        widths = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
        if not rows:
            continue
        width = max(widths, key=widths.count)
        score = widths.count(width) if width > 1 else 0
        if score > best[0] or not best[2]:
            best = (score, *rows[widths.index(width)])
    return columns.unknown(best[2], f"{name}, line {best[1]}")
