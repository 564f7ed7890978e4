"""Stream a plain text file by line, by paragraph, or as running text."""

from collections.abc import Iterator, Sequence

from prep.records.decoding import TextFile
from prep.records.record import MAX_CHARACTERS, Row, too_large

# Running text is tokenized in pieces of this size, so that a file of any size takes little memory.
PIECE_CHARACTERS = 250_000


def text_rows(file: TextFile, unit: str) -> Iterator[Row]:
    lines: list[str] = []
    where, characters = "", 0
    for number, line in enumerate(file, start=1):
        blank = line.isspace()
        if not lines:
            if blank:
                continue
            where, characters = f"{file.name}, line {number}", 0
        lines.append(line)
        characters += len(line)
        if characters > MAX_CHARACTERS + 1:
            raise too_large(where, "Use `--text-unit file`, or add blank lines.")
        ends = {"line": True, "paragraph": blank, "file": characters >= PIECE_CHARACTERS}
        if ends[unit]:
            yield where, {"text": "".join(lines).rstrip()}
            lines = []
    if lines:
        yield where, {"text": "".join(lines).rstrip()}


def looks_wrapped(head: Sequence[str]) -> bool:
    """Whether sentences run on from line to line, as in a book or in source code."""
    lines = [line for line in head if line.strip()]
    running = sum(len(line) < 130 and (line[0].islower() or line.startswith(("  ", "\t"))) for line in lines)
    return len(lines) >= 10 and running > len(lines) / 2
