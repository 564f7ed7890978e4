"""Stream JSON objects, whether they stand one on a line, one after another, or in an array."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from loftshard.base.errors import UserError
from loftshard.data.readers.text import TextFile
from loftshard.data.rows import (
    JSON_DECODER,
    MAX_CHARACTERS,
    MAX_NESTING,
    Row,
    check_limits,
    too_deep,
    too_large,
)

_CHUNK_CHARACTERS = 1 << 18
# Commas, byte-order marks and Ctrl-Z between records cannot change what the records are.
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff\x1a]*")


def json_rows(file: TextFile, is_turn: Callable[[Any], bool], chat_column: str) -> Iterator[Row]:
    """An array whose first item `is_turn` is one chat, which becomes a row with `chat_column`."""
    scanner = _Scanner(file)
    array_start, is_first, opened_at = None, False, 0
    turns: list[Any] = []
    while character := scanner.next_character():
        where = scanner.where
        if character == "[" and array_start is None:
            array_start, turns, is_first, opened_at = where, [], True, scanner.offset
            scanner.advance(1)
        elif character == "]" and array_start is not None:
            if turns:
                yield array_start, {chat_column: turns}
            array_start, turns, is_first = None, [], False
            scanner.advance(1)
        elif character == "{":
            item = scanner.take_value()
            if turns or (is_first and is_turn(item)):
                if scanner.offset - opened_at > MAX_CHARACTERS:
                    raise too_large(array_start or where)
                turns.append(item)
            else:
                yield where, item
            is_first = False
        elif scanner.ahead(MAX_NESTING).count("[") == MAX_NESTING:
            raise too_deep(where)
        elif character == "[" and not turns and (items := scanner.take_value()) and is_turn(items[0]):
            yield where, {chat_column: items}
        else:
            found = "an array" if character == "[" else repr(scanner.ahead(40).partition("\n")[0])
            raise UserError(
                f'{where}: expected a JSON object such as {{"text": "..."}}, but found {found}. '
                "Mend or remove it."
            )
    if array_start is not None:
        raise UserError(f"{array_start}: the array is never closed, so the file seems cut. Copy it again.")


class _Scanner:
    """A window on the file that grows only until it holds the current record."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._text = ""
        self._position = 0
        self.offset = 0  # in the file
        self._line = 1
        self._objects_on_line = 0

    @property
    def where(self) -> str:
        place = f"{self._file.name}, line {self._line}"
        return f"{place}, record {self._objects_on_line + 1}" if self._objects_on_line else place

    def ahead(self, characters: int) -> str:
        return self._text[self._position : self._position + characters]

    def advance(self, characters: int) -> None:
        if lines := self._text.count("\n", self._position, self._position + characters):
            self._line += lines
            self._objects_on_line = 0
        self._position += characters
        self.offset += characters

    def next_character(self) -> str:
        while True:
            gap = _BETWEEN_RECORDS.match(self._text, self._position)
            assert gap is not None
            self.advance(gap.end() - gap.start())
            if self._position < len(self._text) or not self._read_more():
                return self.ahead(1)

    def take_value(self) -> Any:
        value, end = self._decode()
        start = self._position
        if end - start > MAX_CHARACTERS:
            raise too_large(self.where)
        if self._text.count("{", start, end) + self._text.count("[", start, end) > MAX_NESTING:
            check_limits(value, self.where)
        self._objects_on_line += 1
        self.advance(end - start)
        return value

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return JSON_DECODER.raw_decode(self._text, self._position)
            except RecursionError:
                raise too_deep(self.where) from None
            except json.JSONDecodeError as error:
                # The window may end inside a string, or inside a word such as `-Infinity` or an escape.
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut and len(self._text) - self._position > MAX_CHARACTERS:
                    raise too_large(self.where) from None
                if not (cut and self._read_more()):
                    raise self._invalid(error) from None
            except ValueError as error:
                cause = str(error).partition(";")[0]
                raise UserError(f"{self.where}: {cause}. Mend the record.") from None

    def _invalid(self, error: json.JSONDecodeError) -> UserError:
        line = self._line + self._text.count("\n", self._position, error.pos)
        cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        if self._text[error.pos : error.pos + 1] == "\n":
            cause = "the line ends inside a string"
        context = self._text[max(self._position, error.pos - 20) : error.pos + 20]
        on_line = f" on line {line}" if line != self._line else ""
        return UserError(
            f"{self.where}: not valid JSON: {cause}{on_line}, near {context!r}. Mend or remove the record."
        )

    def _read_more(self) -> bool:
        # Doubling keeps the repeated parsing of one long record linear in its size.
        more = self._file.read(max(_CHUNK_CHARACTERS, len(self._text) - self._position))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)
