"""A cell as text, or as the messages of a chat."""

import datetime
import decimal
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from prep.data.readers.json import TypedNumber, parse_json_cell
from prep.data.record import CALLS_AS_TYPED
from prep.errors import UserError

_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "ipython",
}
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value")
_WEIGHT_KEYS = ("weight", "train", "loss_mask")
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{.*\}\s*\]\s*", re.DOTALL)
_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.IGNORECASE)


def is_missing(value: Any) -> bool:
    """pandas writes a missing cell as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def without_arrow_nulls(value: Any) -> Any:
    """Arrow gives each object every key that any row has there, so a call would gain other calls' arguments."""
    if isinstance(value, list):
        return list(map(without_arrow_nulls, value))
    if not isinstance(value, dict):
        return value
    is_message = _is_message(value)
    return {key: without_arrow_nulls(item) for key, item in value.items() if item is not None or is_message}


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
    """A list, which a table may hold as JSON text. A missing value is empty."""
    if isinstance(value, str):
        value = parse_json_cell(value, column, where) if value.strip() else None
    if is_missing(value):
        return []
    if not isinstance(value, list):
        raise UserError(f"{where}: `{column}` must be a list. Put [ and ] around its items.")
    return value


def parse_if_messages(value: Any, column: str, where: str) -> Any:
    """The list, if the cell is a list of messages written as JSON. Other cells, JSON or not, stay as typed."""
    if not (isinstance(value, str) and _LIST_OF_OBJECTS.fullmatch(value) and _SPEAKER.search(value)):
        return value
    items = cell_list(value, column, where)
    return items if _is_message(items[0]) else value


def cell_messages(value: Any, column: str, where: str) -> list[tuple[dict[str, Any], bool]]:
    """Each message with real roles, and whether it is an assistant's turn that should be learned."""
    items = cell_list(value, column, where)
    return [_message(item, f"{where}, message {number}") for number, item in enumerate(items, start=1)]


def _message(item: Any, where: str) -> tuple[dict[str, Any], bool]:
    fields = _fields(item)
    has_content = _has_content(fields)
    # Arrow gives every message every key, with null where the file had none.
    fields = {key: value for key, value in fields.items() if not is_missing(value)}
    speaker, content = _take(fields, _ROLE_KEYS), _take(fields, _CONTENT_KEYS)
    if speaker is None or not has_content:
        raise UserError(f"{where}: a message needs `role` and `content`, or `from` and `value`. Add them.")
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise UserError(f"{where}: unknown role `{speaker}`. Use system, user, assistant or tool.")
    weights = {key: fields.pop(key) for key in _WEIGHT_KEYS if key in fields}
    for key, weight in weights.items():
        if weight not in (0, 1):
            raise UserError(f"{where}: `{key}` is {weight!r}. Use 1 to learn the turn, or 0 to skip it.")
    message = {"role": role, "content": _content(content, where), **fields}
    calls = cell_list(message.pop("tool_calls", None), "tool_calls", where)
    if function := message.pop("function_call", None):  # OpenAI's older form, which no template reads
        if isinstance(function, str):
            function = parse_json_cell(function, "function_call", where)
        calls = [*calls, {"type": "function", "function": function}]
    if str(speaker).strip().lower() == "function_call" and (typed := _typed_calls(message["content"])):
        calls, message = [*calls, *typed], {**message, "content": "", CALLS_AS_TYPED: message["content"]}
    if calls:
        message["tool_calls"] = [_tool_call(call, where) for call in calls]
    return message, role == "assistant" and all(weights.values()) and bool(
        message["content"].strip() or calls
    )


def _typed_calls(text: str) -> list[Any]:
    """ShareGPT holds a call, or a list of them, as JSON in the turn's text."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return []
    functions = value if isinstance(value, list) else [value]
    if not all(isinstance(each, dict) and "name" in each for each in functions):
        return []
    return [{"type": "function", "function": each} for each in functions]


def _fields(item: Any) -> dict[str, Any]:
    return {str(key).strip().lower(): item[key] for key in item} if isinstance(item, Mapping) else {}


def _is_message(item: Any) -> bool:
    fields = _fields(item)
    return bool(fields.keys() & _ROLE_KEYS) and _has_content(fields)


def _has_content(fields: dict[str, Any]) -> bool:
    return any(key in fields for key in (*_CONTENT_KEYS, "tool_calls", "function_call"))


def _take(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


def _content(value: Any, where: str) -> str:
    if not isinstance(value, list):
        return cell_text(value, "content", where)
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in value):
        raise UserError(f"{where}: a part of the content is not text. Remove images and audio.")
    return "".join(cell_text(part["text"], "content", where) for part in value)


def _tool_call(call: Any, where: str) -> Any:
    """OpenAI's files hold a call's arguments as JSON text; templates expect an object."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), str):
        return call
    arguments = parse_json_cell(function["arguments"] or "{}", "arguments", where)
    return {**call, "function": {**function, "arguments": arguments}}
