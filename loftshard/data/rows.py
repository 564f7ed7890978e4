"""Rows: what the readers give and the schema takes, and how large one may be."""

import ast
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from loftshard.base.errors import UserError

MAX_CHARACTERS = 16_000_000
MAX_NESTING = 64

# A record's place ("data.csv, line 7") and its cells, before their meaning is known.
Row = tuple[str, Mapping[str, Any]]


class Schema(Protocol):
    """What a reader asks about names, to find a table's header or the records inside a JSON document."""

    report: Callable[[str], None]
    chat_column: str  # under which a bare list of messages becomes a row
    folder: Path | None  # Images' paths are relative to it. Whoever opens a local source sets it.

    def recognises(self, names: Iterable[str]) -> bool: ...

    def is_message(self, item: Any) -> bool: ...

    def required(self, names: Sequence[str], where: str) -> Sequence[str]:
        """Those of a table's columns that each row must have."""

    def useful(self, names: Sequence[str], where: str) -> list[str]:
        """Those of a table's columns that are worth reading."""

    def unknown(self, names: Sequence[str], where: str) -> UserError: ...


class TypedNumber(float):
    """A JSON number that remembers its spelling, so that the answer 1.50 is not learned as 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> "TypedNumber":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        repeated = next((key for key, value in pairs if found[key] != value), None)
        if repeated is not None:
            raise ValueError(f"the key `{repeated}` has two values")
    return found


JSON_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=TypedNumber)


def parse_json_cell(text: str, column: str, where: str) -> Any:
    """A list or object that a table holds as text: JSON, or the Python literal that pandas writes."""
    try:
        value = JSON_DECODER.decode(text)
    except RecursionError:
        raise too_deep(where) from None
    except ValueError as error:
        try:
            value = ast.literal_eval(text.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise UserError(f"{where}: `{column}` is not valid JSON: {error}. Write it as JSON.") from None
    check_limits(value, where)
    return value


def too_large(where: str, remedy: str = "Split it into smaller records.") -> UserError:
    return UserError(f"{where}: the record is over the limit of {MAX_CHARACTERS:,} characters. {remedy}")


def too_deep(where: str) -> UserError:
    return UserError(f"{where}: the record is nested over the limit of {MAX_NESTING} levels. Flatten it.")


def check_limits(value: Any, where: str) -> None:
    """Refuse a parsed value that is too large or too deep."""
    level, characters = [value], 0
    for _ in range(MAX_NESTING + 1):
        characters += sum(len(item) for item in level if isinstance(item, str | bytes))
        if characters > MAX_CHARACTERS:
            raise too_large(where)
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    raise too_deep(where)
