"""A cell as text, as a list or as an object."""

import datetime
import decimal
import math
from typing import Any

from loftshard.base.errors import UserError
from loftshard.data.rows import TypedNumber, parse_json_cell


def is_missing(value: Any) -> bool:
    """pandas writes a missing cell as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def cell_text(value: Any, column: str, where: str) -> str:
    """The text as typed. A missing value is empty; numbers keep their spelling."""
    if isinstance(value, str):
        if not value.isascii():
            check_unicode(value, where)
        return value
    if isinstance(value, TypedNumber):
        return value.spelling
    if is_missing(value):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise UserError(f"{where}: `{column}` holds bytes that are not UTF-8. Store text.") from None
    kind = "a list" if isinstance(value, list) else "an object"
    raise UserError(
        f"{where}: `{column}` holds {kind}, not text. Store one example in each record "
        '(in pandas, `orient="records"`); for chats, use --messages-column.'
    )


def check_unicode(text: str, where: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{where}: \\u{ord(text[error.start]):04x} is half of a character, such as an emoji that was "
            "cut in two. Remove it."
        ) from None


def cell_list(value: Any, column: str, where: str) -> list[Any]:
    """A list, which may have been written as JSON text, even more than once. A missing value is empty."""
    while isinstance(value, str):
        value = parse_json_cell(value, column, where) if value.strip() else None
    if is_missing(value):
        return []
    if not isinstance(value, list):
        raise UserError(f"{where}: `{column}` must be a list. Put [ and ] around its items.")
    return value


def cell_object(value: Any, column: str, where: str) -> dict[str, Any]:
    """An object, which may have been written as JSON text more than once. A missing value is empty."""
    while isinstance(value, str):
        value = parse_json_cell(value, column, where) if value.strip() else None
    if is_missing(value):
        return {}
    if not isinstance(value, dict):
        raise UserError(f'{where}: `{column}` must be a JSON object, such as {{"name": "value"}}. Mend it.')
    return value
