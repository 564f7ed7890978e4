"""Open a file as text, for every reader, and stream plain text by line, by paragraph or as running text.

The file may have any Unicode encoding and any line ends, and may be gzipped.
"""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from loftshard.base.errors import UserError
from loftshard.data.rows import MAX_CHARACTERS, Row, too_large

_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
_NAME_IT = "Save it as UTF-8, or name its encoding with --encoding: cp1252 is usual for Windows."
# Running text is tokenized in pieces of this size, so that a file of any size takes little memory.
PIECE_CHARACTERS = 250_000
_WRAPPED_WIDTHS = range(20, 130)
_FULL = 0.9  # of the width
_SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f\u0964\u061f]\W{0,2}$")


class TextFile:
    """Decoded text with "\\n" line ends. `line` is the number of the line that will be read next."""

    def __init__(self, stream: io.TextIOWrapper, name: str) -> None:
        self.name = name
        self.line = 1
        self._stream = stream

    def read(self, characters: int) -> str:
        return self._checked(self._stream.read, characters)

    def __iter__(self) -> Iterator[str]:
        while True:
            number = self.line
            text = self._checked(self._stream.readline, MAX_CHARACTERS + 2)
            if len(text) > MAX_CHARACTERS + 1:
                raise too_large(f"{self.name}, line {number}")
            # Files joined with `cat` keep their byte-order marks, and DOS ends a file with Ctrl-Z.
            text = text.lstrip("\ufeff").rstrip("\x1a")
            if not text:
                return
            yield text

    def _checked(self, read: Callable[[int], str], characters: int) -> str:
        text = read(characters)
        if "\0" in text:
            line = self.line + text.count("\n", 0, text.index("\0"))
            raise UserError(
                f"{self.name}, line {line}: there is a zero byte, so the file is damaged, is not text, or has "
                f"another encoding. {_NAME_IT}"
            )
        self.line += text.count("\n")
        return text


@contextmanager
def open_text(path: Path, name: str, encoding: str | None) -> Iterator[TextFile]:
    """Open `path`, which messages call `name`. A byte-order mark overrules `encoding`."""
    try:
        with path.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            found = json.detect_encoding(stream.read(4))
            encoding = found if found in _WITH_BOM else encoding or found
            stream.seek(0)
            with io.TextIOWrapper(stream, encoding=encoding) as text:
                yield TextFile(text, name)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise UserError(f"{name} is a cut or damaged gzip file: {error}. Copy it again.") from None
    except UnicodeError as error:
        cause = str(error)
        if isinstance(error, UnicodeDecodeError):
            cause = f"{error.reason} near {error.object[max(error.start - 30, 0) : error.end + 10]!r}"
        raise UserError(f"{name} is not valid {encoding}: {cause}. {_NAME_IT}") from None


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


def unit_of(lines: Sequence[str]) -> str:
    """What one example is in a text that starts with these lines. EOS follows each, so none may end mid-sentence."""
    filled = [line for line in lines if line.strip()]
    indented = sum(line.startswith(("  ", "\t")) for line in filled)
    if len(filled) > 2 and len(filled) / 3 < indented < len(filled):  # source code, or an outline
        return "file"
    joins = [(line, after) for line, after in itertools.pairwise(lines) if line.strip() and after.strip()]
    lengths = sorted(len(line.rstrip()) for line, _ in joins)
    width = lengths[len(lengths) * 9 // 10] if lengths else 0
    running = sum(_runs_on(line.rstrip(), after.lstrip(), width) for line, after in joins)
    if running < max(len(joins) / 3, len(filled) / 10, 2):
        return "line"
    return "paragraph" if len(joins) < len(filled) - 1 else "file"


def _runs_on(line: str, following: str, width: int) -> bool:
    """A wrapped line is full. Lines of all lengths are a list, such as of search queries."""
    is_full = len(line) + len(following.split()[0]) >= _FULL * width
    # Many scripts have no capitals, and in those any letter may go on a sentence.
    goes_on = following[0].isalpha() and not following[0].isupper()
    return is_full and goes_on and len(line) in _WRAPPED_WIDTHS and not _SENTENCE_END.search(line)
