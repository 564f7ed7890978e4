"""Find what the model must write in a chat: each turn from the end of its prompt through its end-of-turn token.

Few templates mark the assistant's turns. Rendering a chat turn by turn takes quadratic time, and fails on templates
that rewrite earlier turns or move the tools. So a chat is rendered twice, as it is and with anchors in its texts:

1. Without the anchors the two must be equal. Then the anchors tell who wrote what, and what the template left out.
2. Between one message's last anchor and the next one's first there is only the template's frame. Trial chats show
   where in that a server's prompt ends, and where generation stops.
3. The first turn of each kind is checked against the prompt that a server would feed, and a difference is reported.
"""

import itertools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from loftshard.base.errors import UserError
from loftshard.data.chat.anchors import ARGUMENT, CALL, CONTENT, Anchor, Anchored
from loftshard.data.chat.dialect import Dialect, said
from loftshard.data.chat.frame import Frame
from loftshard.data.chat.pattern import Pattern, pattern_key
from loftshard.data.chat.render import Renderer, TemplateRefusalError
from loftshard.data.record import REASONING, UNLEARNED, Chat, Message, Span
from loftshard.data.schema.cells import check_unicode

# `inside` and `blanks` of `Anchored`. A later one serves where the template takes another branch for an earlier one.
_PLACEMENTS = ((False, True), (True, True), (True, False))
_MOST_PATTERNS = 256
_SHOWN_BEFORE, _SHOWN_AFTER = 24, 60
_OTHER_TEMPLATE = "To keep that, use another --chat-template."
_ONE_TURN_EACH = (
    "To train an answer as it is served, end a record with it and give the earlier ones `weight: 0`."
)


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: list[Span]  # the characters of each learned turn, with its end-of-turn token
    holes: list[Span]  # the parts of those that the file marks as not to be learned
    omitted: int  # the messages that the template does not print whole; the list of tools is one
    notes: dict[str, str] = field(default_factory=dict)  # by kind, so that each kind can be reported once


@dataclass(frozen=True)
class _Turn:
    """A stretch of one message. There are two, if the template prints the tools' replies inside it."""

    message: int
    start: int
    end: int
    after: str  # the role of what stands before it
    is_prompted: bool  # whether all that a server feeds after that stands before it


class ChatTemplate:
    """One template with one set of arguments, for chats that have tools or for those that have none."""

    def __init__(
        self,
        tokenizer: Any,
        source: str,
        arguments: Mapping[str, Any],
        has_tools: bool,
        stops: Collection[str],
    ) -> None:
        self._dialect = Dialect(Renderer(tokenizer, source, arguments), has_tools)
        used = [each for each in tokenizer.get_added_vocab() if each.strip() and each in source]
        self.frame = Frame(self._dialect, {*used, *stops}, stops)
        self._checked: set[tuple[Any, ...]] = set()
        self._patterns: dict[Any, Pattern | None] = {}

    def prompt(self, text: str) -> str:
        """One user's turn, up to where the assistant starts to write."""
        return self._served([said("user", text)], (), "the prompt")

    def chat_prompt(self, chat: Chat) -> str:
        """A chat so far, up to where the assistant starts to write."""
        return self._served(self._dialect.readable(chat.messages), chat.tools, chat.where)

    def text(self, chat: Chat) -> str:
        return self._dialect.render([self._dialect.readable(chat.messages)], chat.tools, chat.where)[0]

    def render(self, chat: Chat) -> Rendered:
        key = pattern_key(chat)
        if pattern := self._patterns.get(key):
            text = self.text(chat)
            if spans := pattern.spans(chat, text):
                check_unicode(text, chat.where)
                return Rendered(text, spans, [], 0)
        messages = self._dialect.readable(chat.messages)
        text, anchored, found = self._anchor(messages, chat)
        check_unicode(text, chat.where)
        omitted, emptied, notes = self._omissions(messages, anchored, chat)
        learned = set(chat.learned) - emptied
        turns = [
            turn for turn in self._turns(messages, text, anchored, found, chat) if turn.message in learned
        ]
        self._check_as_served(messages, text, turns, chat, notes)
        spans = [(turn.start, turn.end) for turn in turns]
        if turns and turns[-1].end == len(text) and turns[-1].message == len(messages) - 1:
            ending = self.frame.call_ending if "tool_calls" in messages[-1] else self.frame.answer_ending
            if ending.unprinted and not text.endswith(ending.stop):
                text += ending.unprinted
                spans[-1] = spans[-1][0], len(text)
                notes["open"] = (
                    f"the chat template leaves the last turn open, so {ending.unprinted!r} is added for the model to "
                    "learn to stop."
                )
        holes = list(_holes(text, anchored, found, turns)) if anchored.holes else []
        # Where the prompt is not all there, the start of another answer might complete it.
        if (
            key
            and not omitted
            and len(self._patterns) < _MOST_PATTERNS
            and all(turn.is_prompted for turn in turns)
        ):
            positions = {number: position for position, number in found}
            ends = [positions[numbers[0]] for numbers in anchored.numbers if numbers]
            self._patterns[key] = Pattern.of(chat, text, ends, spans) if len(ends) == len(messages) else None
        return Rendered(text, spans, holes, omitted, notes)

    def _served(self, messages: Sequence[Message], tools: Sequence[Any], where: str) -> str:
        return self._dialect.render([messages], tools, where, prompt=True)[0] + self.frame.unserved_header

    def _anchor(self, messages: Sequence[Message], chat: Chat) -> tuple[str, Anchored, list[tuple[int, int]]]:
        for inside, blanks in _PLACEMENTS:
            anchored = Anchored(messages, self._dialect.prints_calls, inside, blanks)
            with suppress(TemplateRefusalError):
                text, marked = self._dialect.render([messages, anchored.messages], chat.tools, chat.where)
                stripped, found = anchored.locate(marked)
                if stripped == text:
                    return text, anchored, found
        self.text(chat)  # It raises the template's own refusal, if that was the cause.
        raise _untraceable(chat, "it prints other text around a message when the message's words change")

    def _turns(
        self,
        messages: Sequence[Message],
        text: str,
        anchored: Anchored,
        found: list[tuple[int, int]],
        chat: Chat,
    ) -> Iterator[_Turn]:
        frame, anchors = self.frame, anchored.anchors
        groups = [list(run) for _, run in itertools.groupby(found, lambda each: anchors[each[1]].message)]
        cursor, role, latest = 0, "", -1
        for number, group in enumerate(groups):
            first, (position, last) = group[0][0], (group[-1][0], anchors[group[-1][1]])
            position += _shared_length(last.rest, text, position)
            if (index := last.message) is None:
                cursor, role = position, last.role
                continue
            if index < latest:
                raise _untraceable(chat, "it prints the turns out of order")
            for silent in _silent_before(messages, anchored, index) if index > latest else ():
                if silent["role"] == "assistant":  # printed as an empty turn, or not at all
                    opened = frame.opening(role).end_in(text, cursor, first)
                    if opened and (closed := frame.answer_ending.end_in(text, opened, first)):
                        cursor, role = closed, "assistant"
                elif silent["role"] not in ("system", "developer") and not silent["content"].strip():
                    role = silent["role"]
            limit = groups[number + 1][0][0] if number + 1 < len(groups) else len(text)
            start = frame.opening(role).end_in(text, cursor, first)
            end = self._end(text, position, limit, last, "tool_calls" in messages[index])
            if start is None or end is None:
                edge = "starts" if start is None else "ends"
                raise _untraceable(chat, f"nothing shows where message {index + 1} {edge}")
            yield _Turn(index, start, end, role, text.endswith(frame.opening(role).served, 0, start))
            cursor, role, latest = frame.answer_ending.past_spacing(text, end), "assistant", index

    def _end(self, text: str, position: int, limit: int, last: Anchor, has_calls: bool) -> int | None:
        frame, in_call = self.frame, last.part in (CALL, ARGUMENT)
        endings = [frame.answer_ending, frame.call_ending] if has_calls else [frame.answer_ending]
        for ending in endings[::-1] if in_call else endings:
            if (end := ending.end_in(text, position, limit)) is not None:
                return end
        if not in_call:
            return position + len(frame.shared(frame.answer_ending.tail, text[position:limit]))
        for follower in (*frame.call_ending.followers, *frame.answer_ending.followers):
            if (end := text.find(follower, position, limit)) >= 0:
                return end
        return limit if limit == len(text) else None

    def _omissions(
        self, messages: Sequence[Message], anchored: Anchored, chat: Chat
    ) -> tuple[int, set[int], dict[str, str]]:
        """How many messages lose a part, the assistant's turns that are not to be learned for it, and the notes."""
        losses: dict[str, str] = {}  # each with its remedy
        omitted, emptied, learned = 0, set(), set(chat.learned)
        if chat.tools and not self._dialect.prints_tools[messages[0]["role"] == "system"]:
            losses["the list of tools"], omitted = _OTHER_TEMPLATE, 1
        for index, message in enumerate(messages):
            anchors = [each for each in anchored.of(index) if each.part != UNLEARNED]
            lost = {each.part for each in anchors if not each.printed}
            kept = {each.part for each in anchors if each.printed}
            remedy = _OTHER_TEMPLATE
            if "tool_calls" in message and CALL not in kept:
                loss = "a tool call, so its turn is not learned"
                emptied.add(index)
            elif not lost or not (message["role"] == "assistant" or message["content"].strip()):
                continue
            elif message["role"] != "assistant":
                loss = f"a message of the role `{message['role']}`"
            elif not kept & {CONTENT, CALL}:
                loss = "an answer, so its turn is not learned"
                emptied.add(index)
            elif lost == {REASONING} and not self._dialect.prints_reasoning:
                loss = "the answers' reasoning"
            else:
                which = "the last answer" if index == chat.learned[-1] else "an earlier answer"
                parts = {
                    REASONING: "its reasoning",
                    CALL: "one of its tool calls",
                    ARGUMENT: "a call's arguments",
                }
                part = next(
                    (name for key, name in parts.items() if key in lost), "its reasoning, or other text"
                )
                loss = f"part of {which} ({part})"
                if index != chat.learned[-1] and (REASONING in lost or lost == {CONTENT}):
                    remedy = _ONE_TURN_EACH
            omitted += 1
            if message["role"] != "assistant" or index in learned:
                losses[loss] = remedy
        notes = {
            loss: f"the chat template leaves out {loss}, here and in any record like it. {remedy}"
            for loss, remedy in losses.items()
        }
        if (
            any(messages[n]["content"].startswith("<think>") for n in learned)
            and self._dialect.misreads_think_tags
        ):
            notes["think tags"] = (
                "the chat template has its own place for reasoning, and takes text in <think> tags as part of the "
                f"answer. Move it to the message's `{REASONING}`."
            )
        return omitted, emptied, notes

    def _check_as_served(
        self, messages: Sequence[Message], text: str, turns: list[_Turn], chat: Chat, notes: dict[str, str]
    ) -> None:
        """There are only so many kinds of turn, so these renderings do not grow with the chat or the file."""
        last_question = max((n for n, each in enumerate(messages) if each["role"] == "user"), default=-1)
        previous = -1
        for turn in turns:
            index, message, is_last = turn.message, messages[turn.message], turn.message == len(messages) - 1
            kind = (
                *(turn.after, is_last, index > last_question, previous < 0, messages[0]["role"]),
                *(bool(message["content"]), REASONING in message, len(message.get("tool_calls", ())[:2])),
                *(
                    "</think>" in message["content"],
                    turn.is_prompted,
                ),
            )
            is_new, previous = index not in (0, previous) and kind not in self._checked, index
            if not is_new:
                continue
            self._checked.add(kind)
            with suppress(TemplateRefusalError):
                served = self._served(messages[:index], chat.tools, chat.where)
                (answered,) = self._dialect.render([messages[: index + 1]], chat.tools, chat.where)
                trained, label = text[: turn.start], text[turn.start : turn.end]
                if not answered.startswith(served) or (is_last and served != trained):
                    notes["prompt"] = (
                        f"a server's prompt for message {index + 1} {_difference(served, text, turn)}. "
                        "If an argument such as `enable_thinking` makes them agree, give it with "
                        "--chat-template-kwargs; if not, mend the data or use another --chat-template."
                    )
                elif served != trained:
                    notes["earlier prompt"] = (
                        f"the chat template rewrites a chat as it grows: a server's prompt for message {index + 1} "
                        f"{_difference(served, text, turn)}. {_ONE_TURN_EACH}"
                    )
                elif not self._is_same_turn(label, written := answered[len(served) :], message):
                    notes["earlier turn"] = (
                        f"the chat template rewrites a chat as it grows: as a last turn, message {index + 1} "
                        f"{_difference(written, label)}. {_ONE_TURN_EACH}"
                    )
            if self.frame.header.strip() and text.startswith(self.frame.header, turn.start):
                notes["header"] = (
                    f"the chat template's prompt for message {index + 1} lacks the {self.frame.header!r} that opens "
                    "the finished turn, so the model learns to write that."
                )
        if not self.frame.answer_ending.stop:
            return
        if any("tool_calls" in messages[turn.message] for turn in turns) and not self.frame.call_ending.stop:
            notes["call end"] = (
                "the chat template has no token that ends a tool call, so the model cannot learn to stop after one."
            )

    def _is_same_turn(self, label: str, written: str, message: Message) -> bool:
        """Whether the label is what the template prints for the message as a chat's last, through the stop token."""
        ending = self.frame.call_ending if "tool_calls" in message else self.frame.answer_ending
        lacks_stop = ending.stop in written and ending.stop not in label
        return written.startswith(label.removesuffix(ending.unprinted)) and not lacks_stop


def _silent_before(messages: Sequence[Message], anchored: Anchored, index: int) -> Sequence[Message]:
    """The messages just before this one of which no text is printed."""
    first = index
    while first and not any(each.printed for each in anchored.of(first - 1)):
        first -= 1
    return messages[first:index]


def _holes(text: str, anchored: Anchored, found: list[tuple[int, int]], turns: list[_Turn]) -> Iterator[Span]:
    """A hole may start in reasoning that the template leaves out, and then starts with the turn."""
    positions = {number: position for position, number in found}
    for turn in turns:
        for hole in anchored.holes.get(turn.message, ()):
            if hole.closing in positions:
                start, end = positions.get(hole.opening, turn.start), positions[hole.closing]
                if text.endswith(hole.before, 0, start):
                    start -= len(hole.before)
                elif (found_at := text.rfind(hole.before.split()[0], turn.start, start)) >= 0:
                    start = found_at  # The template spaces the tags in its own way.
                for tag in hole.after.split():
                    space = len(text[end : end + 8]) - len(text[end : end + 8].lstrip())
                    end += space + len(tag) if text.startswith(tag, end + space) else 0
                yield start, end
            elif hole.opening in positions:
                yield positions[hole.opening], turn.end


def _shared_length(part: str, text: str, start: int) -> int:
    return len(os.path.commonprefix([part, text[start : start + len(part)]])) if part else 0  # noqa: RUF071 - no paths


def _difference(served: str, trained: str, turn: _Turn | None = None) -> str:
    """`trained` is shown with `[[` where the labels of `turn` start."""
    if turn:
        trained = f"{trained[: turn.start]}[[{trained[turn.start : turn.end]}"
    at = _shared_length(served, trained, 0)
    window = slice(max(at - _SHOWN_BEFORE, 0), at + _SHOWN_AFTER)
    return f"has {served[window]!r}, where training has {trained[window]!r}"


def _untraceable(chat: Chat, cause: str) -> UserError:
    return UserError(
        f"{chat.where}: the assistant's turns cannot be found in what the chat template prints, because {cause}. "
        "Use another --chat-template."
    )
