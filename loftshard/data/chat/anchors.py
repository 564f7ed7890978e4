"""Follow a chat's texts through its template, by a number put into each of them.

The numbers that come out show what the template printed, and where. An anchor is all digits, so it survives
trimming, JSON escapes and changes of case.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from loftshard.data.record import IMAGE_MARK, IMAGES, REASONING, UNLEARNED, Message, Span

# What an anchor stands in, beside REASONING and UNLEARNED. ASIDE is the text of a turn that also makes calls.
CONTENT, ASIDE, CALL = "content", "aside", "call"
_PREFIX = 9081726354170
ANCHOR = re.compile(rf"{_PREFIX}(\d{{7}})")
THOUGHT_ENDS = "</think>"
# Templates split a text at tags such as </think>, so anchors stay inside those.
_TAGS = re.compile(r"(?:\s|<[^<>\s]{1,40}>)*+")
_LAST_TAG = re.compile(r"<[^<>\s]{1,40}>\Z")


def anchor(number: int, prefix: int = _PREFIX) -> str:
    return f"{prefix}{number:07d}"


class Anchor(NamedTuple):
    message: int
    part: str


class Hole(NamedTuple):
    """A part of an answer that is not learned. Its anchors stand inside the tags `before` and `after`."""

    opening: int
    closing: int
    before: str
    after: str


class Anchored:
    """A chat's messages with anchors: one after each text, and one before each text that the assistant wrote."""

    def __init__(self, messages: Sequence[Message], reasoning: bool) -> None:
        """Without `reasoning`, that gets none."""
        self.anchors: list[Anchor] = []
        self.numbers: list[list[int]] = []  # those of each message's anchors
        self.holes: dict[int, list[Hole]] = {}
        self._reasoning, self._prefix, self.pattern = reasoning, _PREFIX, ANCHOR
        self._repeats: dict[str, int] = {}
        self._ids: dict[str, str] = {}
        held = "".join([each["content"] if len(each) == 2 else str(each) for each in messages])
        while str(self._prefix) in held:
            self._prefix += 10
            self.pattern = re.compile(rf"{self._prefix}(\d{{7}})")
        self.messages = []
        for message in messages:
            self.numbers.append([])
            self.messages.append(
                self._answer(message) if message["role"] == "assistant" else self._fed(message)
            )

    def locate(self, text: str) -> tuple[str, list[int], list[int]]:
        """The rendered `text` without its anchors, their numbers, and their positions in that."""
        pieces = self.pattern.split(text)
        texts = pieces[::2]
        return "".join(texts), list(map(int, pieces[1::2])), list(itertools.accumulate(map(len, texts[:-1])))

    def _new(self, part: str) -> int:
        self.numbers[-1].append(len(self.anchors))
        self.anchors.append(Anchor(len(self.numbers) - 1, part))
        return len(self.anchors) - 1

    def _ended(self, text: str, number: int) -> str:
        end = len(text.rstrip())
        return text[:end] + anchor(number, self._prefix) + text[end:]

    def _fed(self, message: Message) -> Message:
        result, text = dict(message), message["content"]
        if IMAGES in message:  # After an image, an anchor would be one more part of the content.
            text = text[: len(text.replace(IMAGE_MARK, " ").rstrip())]
        if text and not text.isspace():
            # Equal messages stay equal: templates find the last question by comparing each with it.
            if (key := message["role"] + text) in self._repeats:
                self.numbers[-1].append(self._repeats[key])
            else:
                self._repeats[key] = self._new(CONTENT)
            result["content"] = self._ended(text, self._repeats[key]) + message["content"][len(text) :]
        if message.get("tool_call_id") in self._ids:
            result["tool_call_id"] = self._ids[message["tool_call_id"]]
        return result

    def _answer(self, message: Message) -> Message:
        result, unlearned = dict(message), message.get(UNLEARNED, {})
        if self._reasoning and isinstance(text := message.get(REASONING), str) and text.strip():
            result[REASONING] = self._own(text, REASONING, unlearned.get(REASONING, ()))
        if message["content"].strip():
            part = ASIDE if "tool_calls" in message else CONTENT
            result["content"] = self._own(message["content"], part, unlearned.get(CONTENT, ()))
        if "tool_calls" in message:
            result["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return result

    def _own(self, text: str, part: str, unlearned: Sequence[Span]) -> str:
        end, places = len(text.rstrip()), []
        first, answer = _after_tags(text, 0), text.rfind(THOUGHT_ENDS)
        if first < answer:
            places.append((first, self._new(REASONING)))
            first = _after_tags(text, answer)
        if first < end:  # An answer's start may be a thought in the template's own tags, which it can drop.
            places += [(first, self._new(REASONING if part == CONTENT else part)), (end, self._new(part))]
        elif answer < 0:  # It is all tags. But a turn with nothing after its thought must stay empty.
            places.append((end, self._new(part)))
        for start, stop in unlearned:
            piece = text[start:stop]
            start, stop = stop - len(piece.lstrip()), start + len(piece.rstrip())
            left, right = _after_tags(text, start), _before_tags(text, start, stop)
            if left >= right:
                left, right = start, stop
            if left < right:
                hole = Hole(self._new(UNLEARNED), self._new(UNLEARNED), text[start:left], text[right:stop])
                places += [(left, hole.opening), (right, hole.closing)]
                self.holes.setdefault(len(self.numbers) - 1, []).append(hole)
        pieces, done = [], 0
        for position, number in sorted(places):
            pieces += [text[done:position], anchor(number, self._prefix)]
            done = position
        return "".join(pieces) + text[done:]

    def _call(self, call: Mapping[str, Any]) -> Mapping[str, Any]:
        function = call["function"]
        name = self._ended(function["name"], self._new(CALL))
        anchored = {**function, "name": name}
        if "arguments" in function:
            anchored["arguments"] = self._strings(function["arguments"])
        # Some templates print no name, but an id such as `functions.NAME:0`.
        if f".{function['name']}:" in str(call.get("id")):
            self._ids[call["id"]] = call["id"].replace(f".{function['name']}:", f".{name}:")
            call = {**call, "id": self._ids[call["id"]]}
        return {**call, "function": anchored}

    def _strings(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._strings(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._strings(item) for item in value]
        return self._ended(value, self._new(CALL)) if isinstance(value, str) and value.strip() else value


def hole_spans(holes: Sequence[Hole], text: str, positions: Mapping[int, int]) -> list[Span]:
    """Where the holes are in a turn's `text`. One may start in reasoning that the template leaves out."""
    spans = []
    for hole in holes:
        if hole.closing in positions:
            start, end = positions.get(hole.opening, 0), positions[hole.closing]
            if text.endswith(hole.before, 0, start):
                start -= len(hole.before)
            elif (found := text.rfind(hole.before.split()[0], 0, start)) >= 0:
                start = found  # The template spaces the tags in its own way.
            for tag in hole.after.split():
                space = len(text[end : end + 8]) - len(text[end : end + 8].lstrip())
                end += space + len(tag) if text.startswith(tag, end + space) else 0
            spans.append((start, end))
        elif hole.opening in positions:
            spans.append((positions[hole.opening], len(text)))
    return spans


def _after_tags(text: str, start: int) -> int:
    match = _TAGS.match(text, start)
    return match.end() if match else start


def _before_tags(text: str, start: int, end: int) -> int:
    while end > start:
        if text[end - 1].isspace():
            end -= 1
        elif tag := _LAST_TAG.search(text, max(start, end - 42), end):
            end = tag.start()
        else:
            break
    return end
