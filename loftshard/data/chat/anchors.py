"""Follow a chat's texts through its template, by a number put into each of them.

An anchor is all digits, so it survives trimming, JSON escapes and changes of case.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from loftshard.data.record import REASONING, UNLEARNED, Message, Span

CONTENT, CALL, ARGUMENT = "content", "call", "argument"
_PREFIX = "9081726354170"
ANCHOR = re.compile(_PREFIX + r"(\d{7})")
# Templates split a text at tags such as </think>, and look for switches such as /nothink at its end.
_TAG = r"<[^<>\s]{1,40}>|(?<!\S)/\w{1,20}"
_FIRST_WORD = re.compile(rf"(?:\s|{_TAG})*+([^\s<]*)")
_LAST_TAG = re.compile(rf"(?:{_TAG})\Z")


def anchor(number: int) -> str:
    return f"{_PREFIX}{number:07d}"


@dataclass(slots=True)
class Anchor:
    role: str
    message: int | None  # its index, if the assistant wrote it
    part: str
    rest: str = ""  # what follows the anchor in its text
    printed: bool = False


class Hole(NamedTuple):
    """A part of an answer that is not learned. Its anchors stand inside the tags `before` and `after`."""

    opening: int
    closing: int
    before: str
    after: str


class Anchored:
    """A chat's messages with anchors in them.

    An anchor ends each text, or with `inside` stands before the tags that end it.
    With `blanks`, an empty turn gets one too.
    """

    def __init__(self, messages: Sequence[Message], calls: bool, inside: bool, blanks: bool) -> None:
        self.anchors: list[Anchor] = []
        self.numbers: list[list[int]] = []  # those of each message's anchors
        self.holes: dict[int, list[Hole]] = {}
        self._calls, self._inside, self._blanks = calls, inside, blanks
        self._repeats: dict[tuple[str, str], tuple[int, str]] = {}
        self._ids: dict[str, str] = {}
        self.messages = []
        for index, message in enumerate(messages):
            self.numbers.append([])
            is_answer = message["role"] == "assistant"
            self.messages.append(self._answer(index, message) if is_answer else self._context(message))

    def locate(self, text: str) -> tuple[str, list[tuple[int, int]]]:
        """The rendered `text` without its anchors, and each one's position in that and its number."""
        pieces = ANCHOR.split(text)
        positions = itertools.accumulate(map(len, pieces[::2]))
        found = [
            each
            for each in zip(positions, map(int, pieces[1::2]), strict=False)
            if each[1] < len(self.anchors)
        ]
        for _, number in found:
            self.anchors[number].printed = True
        own = [number for _, number in found if self.anchors[number].message is not None]
        return "".join(pieces[::2]), found if len(set(own)) == len(own) else self._without_echoes(found)

    def _without_echoes(self, found: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """A reply may repeat its call's name, or that of a later call with the same id."""

        def is_fed(each: Anchor) -> bool:
            return each.printed and each.role not in ("assistant", "system", "developer")

        fed = (sum(map(is_fed, self.of(index))) for index in range(len(self.numbers)))
        fed_before, seen = [0, *itertools.accumulate(fed)], 0
        first: dict[int, int] = {}
        first_in_turn: dict[int, int] = {}
        for index, (_, number) in enumerate(found):
            each = self.anchors[number]
            seen += is_fed(each)
            first.setdefault(number, index)
            if each.message is not None and seen >= fed_before[each.message]:
                first_in_turn.setdefault(number, index)
        kept = first | first_in_turn
        return [
            each
            for n, each in enumerate(found)
            if self.anchors[each[1]].message is None or kept[each[1]] == n
        ]

    def of(self, index: int) -> list[Anchor]:
        return [self.anchors[number] for number in self.numbers[index]]

    def _new(self, role: str, message: int | None, part: str, rest: str = "") -> int:
        self.numbers[-1].append(len(self.anchors))
        self.anchors.append(Anchor(role, message, part, rest))
        return len(self.anchors) - 1

    def _end(self, text: str) -> int:
        """Where its anchor goes. A text of nothing but tags counts as empty, so this is 0 without `blanks`."""
        end = whole = len(text.rstrip())
        if self._inside:
            end = _before_tags(text, 0, whole)
        return end or (whole if self._blanks else 0)

    def _context(self, message: Message) -> Message:
        role, text = message["role"], message["content"]
        if not (text.strip() or (self._blanks and role not in ("system", "developer"))):
            return message
        # Equal messages stay equal: templates find the last question by comparing each with it.
        if (role, text) in self._repeats:
            number, anchored = self._repeats[role, text]
            self.numbers[-1].append(number)
        else:
            end = self._end(text)
            number = self._new(role, None, CONTENT, text[end:])
            anchored = text[:end] + anchor(number) + text[end:]
            self._repeats[role, text] = number, anchored
        result = {**message, "content": anchored}
        if self._ids and message.get("tool_call_id") in self._ids:
            result["tool_call_id"] = self._ids[message["tool_call_id"]]
        return result

    def _answer(self, index: int, message: Message) -> Message:
        result = dict(message)
        for part in (REASONING, CONTENT):
            if isinstance(text := message.get(part), str) and self._end(text):
                result[part] = self._text(index, part, text, message.get(UNLEARNED, {}).get(part, ()))
        if self._calls and "tool_calls" in message:
            result["tool_calls"] = [self._call(index, call) for call in message["tool_calls"]]
        if "tool_responses" in message:  # replies that the file keeps inside the assistant's message
            result["tool_responses"] = self._strings(message["tool_responses"], "tool", None)
        return result

    def _text(self, index: int, part: str, text: str, unlearned: Sequence[Span]) -> str:
        """The first word has an anchor too: it bounds the search for the turn's start, and shows lost reasoning."""
        end, word = self._end(text), _first_word(text, 0)
        places = [(end, self._new("assistant", index, part, text[end:]))]
        if word[1] and word.end() < end:
            places.append((word.end(), self._new("assistant", index, part)))
        for start, stop in unlearned:
            piece = text[start:stop]
            start, stop = stop - len(piece.lstrip()), start + len(piece.rstrip())
            left, right = _first_word(text, start).start(1), _before_tags(text, start, stop)
            if left >= right:
                left, right = start, stop
            if left < right:
                edges = [self._new("assistant", index, UNLEARNED) for _ in range(2)]
                places += [(left, edges[0]), (right, edges[1])]
                hole = Hole(edges[0], edges[1], text[start:left], text[right:stop])
                self.holes.setdefault(index, []).append(hole)
        pieces, done = [], 0
        for position, number in sorted(places, key=lambda place: (place[0], -place[1])):
            pieces += [text[done:position], anchor(number)]
            done = position
        return "".join(pieces) + text[done:]

    def _call(self, index: int, call: Mapping[str, Any]) -> Mapping[str, Any]:
        function = call["function"]
        name = function["name"] + anchor(self._new("assistant", index, CALL))
        anchored = {**function, "name": name}
        if "arguments" in function:
            anchored["arguments"] = self._strings(function["arguments"], "assistant", index)
        # Some templates print no name, but an id such as `functions.NAME:0`.
        if f".{function['name']}:" in str(call.get("id")):
            self._ids[call["id"]] = call["id"].replace(f".{function['name']}:", f".{name}:")
            call = {**call, "id": self._ids[call["id"]]}
        return {**call, "function": anchored}

    def _strings(self, value: Any, role: str, index: int | None) -> Any:
        if isinstance(value, dict):
            return {key: self._strings(item, role, index) for key, item in value.items()}
        if isinstance(value, list):
            return [self._strings(item, role, index) for item in value]
        if isinstance(value, str) and (end := len(value.rstrip())):
            return value[:end] + anchor(self._new(role, index, ARGUMENT)) + value[end:]
        return value


def _first_word(text: str, start: int) -> re.Match[str]:
    match = _FIRST_WORD.match(text, start)
    assert match is not None
    return match


def _before_tags(text: str, start: int, end: int) -> int:
    while end > start:
        if text[end - 1].isspace():
            end -= 1
        elif tag := _LAST_TAG.search(text, max(start, end - 42), end):
            end = tag.start()
        else:
            break
    return end
