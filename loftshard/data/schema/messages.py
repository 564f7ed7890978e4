"""A cell as the messages of a chat."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from loftshard.base.errors import UserError
from loftshard.data.record import (
    CALLS_AS_TYPED,
    IMAGE_MARK,
    IMAGES,
    REASONING,
    REASONING_KEYS,
    UNLEARNED,
    Span,
)
from loftshard.data.schema import marks, media
from loftshard.data.schema.cells import cell_list, cell_text, is_missing
from loftshard.data.schema.images import listed_images, mark_places, source_in
from loftshard.data.schema.tools import typed_calls, wrapped_call

_CALLERS = ("function_call", "tool_call")
_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "function_response"), "tool"),
    "ipython": "ipython",
}
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value")
# One item for a question and its answer: XTuner's, and ms-swift's.
_EXCHANGE_KEYS = (("input", "output"), ("human", "assistant"))
_TEXT_KEYS = ("text", "value", "content")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("reasoning", "thinking", "think", "reasoning_text", "reasoning_content", "summary_text")
_CALL_PARTS = ("tool_call", "tool_use", "function_call")
_REPLY_PARTS = ("tool_result", "tool_response")
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{.*\}\s*\]\s*", re.DOTALL)
_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.IGNORECASE)


class Turn(NamedTuple):
    message: dict[str, Any]
    learned: bool = False
    marked: bool = False  # an assistant's turn that the file marks as not to be learned


class _Text:
    """A text that is joined from parts, and its spans that are not to be learned."""

    def __init__(self, text: str = "") -> None:
        self.text = text
        self.unlearned: list[Span] = []
        self.images: list[Any] = []  # the source of each, or None where the row's column has it

    def add_image(self, source: Any) -> None:
        self.text = (self.text if self.images else self.text.replace(IMAGE_MARK, "")) + IMAGE_MARK
        self.images.append(source)

    def add(self, text: str, is_learned: bool) -> None:
        text = text.replace(IMAGE_MARK, "") if self.images else text
        if not is_learned:
            self.unlearned.append((len(self.text), len(self.text) + len(text)))
        self.text += text

    @property
    def has_learned_text(self) -> bool:
        done = 0
        for start, end in sorted(self.unlearned):
            if self.text[done:start].strip():
                return True
            done = max(done, end)
        return bool(self.text[done:].strip())


def is_turn(item: Any) -> bool:
    fields = _fields(item)
    return bool(fields.keys() & _ROLE_KEYS) and _has_content(fields)


def parse_if_messages(value: Any, column: str, where: str) -> Any:
    """The list, if the cell is a list of messages written as JSON. Other cells, JSON or not, stay as typed."""
    if not (isinstance(value, str) and _LIST_OF_OBJECTS.fullmatch(value) and _SPEAKER.search(value)):
        return value
    items = cell_list(value, column, where)
    return items if is_turn(items[0]) else value


def cell_messages(value: Any, column: str, where: str) -> list[Turn]:
    turns: list[Turn] = []
    for number, item in enumerate(cell_list(value, column, where), start=1):
        place = f"{where}, message {number}"
        if plain := _plain_turn(item, place):
            turns.append(plain)
            continue
        for fields in _messages_in(_fields(item)):
            speaker = str(fields.get("role") or fields.get("from")).strip().lower()
            turn = _turn(fields, speaker, place)
            # ms-swift gives each call a message of its own, after the text that it belongs to.
            if speaker == "tool_call" and turns and turns[-1].message["role"] == "assistant":
                turn = _joined(turns.pop(), turn)
            turns.append(turn)
    return turns


def _plain_turn(item: Any, where: str) -> Turn | None:
    """Most messages are a role and a text, and need none of the checks below."""
    if type(item) is dict and len(item) == 2:
        speaker, text = item.get("role") or item.get("from"), item.get("content") or item.get("value")
        if type(speaker) is str and type(text) is str and speaker in _ROLES and speaker not in _CALLERS:
            message = {"role": _ROLES[speaker], "content": cell_text(text, "content", where)}
            return Turn(message, message["role"] == "assistant" and not text.isspace())
    return None


def _messages_in(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """An item may be a whole exchange, or hold tools' replies as parts of its content."""
    content = fields.get("content")
    if isinstance(content, list) and fields.get("role") != "assistant" and any(map(_is_reply, content)):
        yield from map(_reply, filter(_is_reply, content))
        fields["content"] = [part for part in content if not _is_reply(part)]
        if not fields["content"]:
            return
    if "role" not in fields and "from" not in fields:
        for question, answer in _EXCHANGE_KEYS:
            if question in fields and answer in fields:
                if system := fields.pop("system", None):
                    yield {"role": "system", "content": system}
                yield {"role": "user", "content": fields.pop(question)}
                fields |= {"role": "assistant", "content": fields.pop(answer)}
                break
    if not (replies := fields.pop("tool_responses", None)) or not isinstance(replies, list):
        yield fields
        return
    # Gemma 4's own form keeps the calls, their replies and the answer in one message.
    if "tool_calls" in fields:
        yield {**fields, "content": ""}
    for reply in map(_fields, replies):
        yield {"role": "tool", "name": reply.get("name"), "content": reply.get("response")}
    if fields.get("content"):
        yield {key: value for key, value in fields.items() if key not in ("tool_calls", *REASONING_KEYS)}


def _is_reply(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _REPLY_PARTS


def _reply(part: Mapping[str, Any]) -> dict[str, Any]:
    """Anthropic's part has the reply's fields itself, and Axolotl's has them in its `value`."""
    value = part.get("value")
    body = value if isinstance(value, Mapping) and "content" in value else part
    call = body.get("tool_use_id") or body.get("tool_call_id") or body.get("id")
    return {
        "role": "tool",
        "content": body.get("content", value),
        "tool_call_id": call,
        "name": body.get("name"),
    }


def _turn(fields: dict[str, Any], speaker: str, where: str) -> Turn:
    has_content = _has_content(fields)
    # Arrow gives every message every key, with null where the file had none.
    fields = {key: value for key, value in fields.items() if not is_missing(value)}
    given, value = _take(fields, _ROLE_KEYS), _take(fields, _CONTENT_KEYS)
    if given is None or not has_content:
        raise UserError(f"{where}: a message needs `role` and `content`, or `from` and `value`. Add them.")
    if (role := _ROLES.get(speaker)) is None:
        raise UserError(f"{where}: unknown role `{given}`. Use system, user, assistant or tool.")
    if value in (None, []) and role == "user":
        raise UserError(f"{where}: the user's content is null. Add the text, or remove the record.")
    beside = {key: fields.pop(key) for key in list(fields) if key in media.COLUMNS}
    held = {key: key for key in beside if media.holds_any(beside[key])}
    for key in (key for key in held if media.kind_of(key) != media.IMAGE):
        raise media.refusal(where, f"`{key}`", key)
    content, reasoning = _Text(), _Text(_take_reasoning(fields, where))
    calls = list(cell_list(fields.pop("tool_calls", None), "tool_calls", where))
    if function := fields.pop("function_call", None):  # OpenAI's older form, which no template reads
        calls.append(function)
    if (role in ("tool", "ipython") and _is_data(value)) or (speaker in _CALLERS and _is_data(value)):
        value = json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, list | Mapping):
        parts = _parts(value)
        marks.spread_marks(fields, parts, where)
        allowed = _read_parts(parts, content, reasoning, calls, where)
    else:
        allowed, content.text = True, cell_text(value, "content", where)
    allowed &= marks.take_mark(fields, where)
    content.unlearned += marks.take_details(fields, marks.CONTENT_DETAILS, content.text, where)
    reasoning.unlearned += marks.take_details(fields, marks.REASONING_DETAILS, reasoning.text, where)
    fields.pop(UNLEARNED, None)
    if speaker in _CALLERS:
        other, typed, whole = typed_calls(content.text)
        if typed:
            fields[CALLS_AS_TYPED], content, calls = whole, _Text(other), [*calls, *typed]
    message = {"role": role, "content": content.text, **fields}
    if content.images:
        message[IMAGES] = content.images
    if held:  # Ollama's form
        listed = listed_images(beside, held, where)
        mark_places([message], len(listed), where)
        message[IMAGES] = [source_in(each) or "" for each in listed]
    if calls:
        message["tool_calls"] = [wrapped_call(call, where) for call in calls]
        allowed &= all([marks.take_mark(call, where) for call in message["tool_calls"]])  # noqa: C419 - all are taken
    if reasoning.text:
        message[REASONING] = reasoning.text
    if role != "assistant" or not (content.text.strip() or calls):
        return Turn(message)
    if content.unlearned or reasoning.unlearned:
        message[UNLEARNED] = {"content": content.unlearned, REASONING: reasoning.unlearned}
        allowed &= (
            bool(calls)
            or content.has_learned_text
            or (bool(reasoning.unlearned) and reasoning.has_learned_text)
        )
    return Turn(message, allowed, not allowed)


def _joined(first: Turn, calls: Turn) -> Turn:
    """One assistant's turn. Calls are not learned in part: one that is marked keeps the turn from being learned."""
    earlier, later = first.message, calls.message
    message = {**later, **earlier, "content": earlier["content"] + later["content"]}
    if "tool_calls" in later:
        message["tool_calls"] = [*earlier.get("tool_calls", ()), *later["tool_calls"]]
        typed = (each.get(CALLS_AS_TYPED, each["content"]) for each in (earlier, later))
        message[CALLS_AS_TYPED] = "\n".join(filter(None, typed))
    if first.marked:
        message[UNLEARNED] = {key: [(0, len(earlier.get(key, "")))] for key in ("content", REASONING)}
    marked = calls.marked or (first.marked and "tool_calls" in earlier)
    return Turn(message, not marked and (first.learned or calls.learned), marked)


def _parts(value: Any) -> list[dict[str, Any]]:
    items = value if isinstance(value, list) else [value]
    parts = ({"text": item} if isinstance(item, str) else _fields(item) for item in items)
    return [{key: each for key, each in part.items() if each is not None} for part in parts]


def _read_parts(
    parts: list[dict[str, Any]], content: _Text, reasoning: _Text, calls: list[Any], where: str
) -> bool:
    """Add each part to where it belongs. False if a call is marked as not to be learned."""
    calls_allowed = True
    for part in parts:
        kind = str(part.pop("type", "reasoning" if part.get("thought") is True else "text")).lower()
        held = next((key for key in part if key in media.COLUMNS and media.holds_any(part[key])), kind)
        if media.kind_of(held) == media.IMAGE and media.kind_of(kind) in (None, media.IMAGE):
            content.add_image(source_in(part.get(held) or part))
            if kind not in _TEXT_PARTS or "text" not in part:
                continue
        elif media.kind_of(held):
            held = held if media.kind_of(held) != media.IMAGE else kind
            raise media.refusal(where, f"the part `{held}`", held)
        is_learned = marks.take_mark(part, where)
        text = next((part[key] for key in (*_TEXT_KEYS, kind, "summary") if key in part), None)
        if kind in _CALL_PARTS:
            calls.append(part if text is None else text)
            calls_allowed &= is_learned
        elif kind not in (*_TEXT_PARTS, *_REASONING_PARTS):
            raise UserError(
                f"{where}: a part of the content has the type `{kind}`, and only `text`, `reasoning` and "
                "`tool_call` are read. Convert or remove it."
            )
        elif text is None:
            raise UserError(f"{where}: a part of the content has no `text` or `value`. Add it.")
        else:
            (content if kind in _TEXT_PARTS else reasoning).add(
                _joined_text(text, "content", where), is_learned
            )
    return calls_allowed


def _take_reasoning(fields: dict[str, Any], where: str) -> str:
    """An empty one stays, since a template may print an empty block for it."""
    keys = [
        key for key in REASONING_KEYS if isinstance(fields.get(key), str | list | Mapping) and fields[key]
    ]
    texts = [fields.pop(key) for key in keys]
    return _joined_text(texts[0], keys[0], where) if texts else ""


def _joined_text(value: Any, key: str, where: str) -> str:
    """Reasoning may have parts of its own."""
    if not isinstance(value, list | Mapping):
        return cell_text(value, key, where)
    text = _Text()
    _read_parts(_parts(value), text, text, [], where)
    if text.images:
        raise UserError(
            f"{where}: `{key}` holds an image inside a text. Make it a part of the message's content."
        )
    if text.unlearned:
        raise UserError(
            f"{where}: a part inside `{key}` is marked. Mark a part of the message's content instead."
        )
    return text.text


def _is_data(value: Any) -> bool:
    """Whether a tool's reply or call is JSON, and not text or a list of parts."""
    if not isinstance(value, list):
        return isinstance(value, dict)
    kinds = [
        str(item.get("type", "text" if "text" in item else "")) if isinstance(item, dict) else ""
        for item in value
    ]
    return not any(kind in (*_TEXT_PARTS, *_CALL_PARTS) or media.kind_of(kind) for kind in kinds) and bool(
        value
    )


def _fields(item: Any) -> dict[str, Any]:
    return {str(key).strip().lower(): item[key] for key in item} if isinstance(item, Mapping) else {}


def _has_content(fields: dict[str, Any]) -> bool:
    return any(key in fields for key in (*_CONTENT_KEYS, "tool_calls", "function_call"))


def _take(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)
