"""Render chats with a tokenizer's template, and find the assistant's turns in the text.

Few templates mark the assistant's turns, and rendering a chat turn by turn fails on those that
rewrite earlier turns (Qwen3) or move the system prompt (Mistral). So the chat is rendered twice,
once as it is and once with a placeholder for each answer. What surrounds the placeholders is the
template's frame; what the real text has between the pieces of that frame is the assistant's.
"""

import datetime
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prep.errors import UserError
from prep.records.cells import check_unicode
from prep.records.record import Chat

Span = tuple[int, int]
Message = Mapping[str, Any]

_PLACEHOLDER = "Zq7loftshardXv3"
_TRIAL = "A trial chat"
_ASKED: Message = {"role": "user", "content": "Hello"}
_ANSWERED: Message = {"role": "assistant", "content": _PLACEHOLDER}
# Some templates print today's date. The same file must give the same tokens when a run is resumed.
_DATE = datetime.datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: list[Span]  # the characters of each learned turn, with its end-of-turn token
    omitted_messages: int


class ChatTemplate:
    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        self._template = _TODAY.sub(lambda call: call[1] + _DATE.strftime(call[2]) + call[1], template)
        self._added = [token for token in tokenizer.get_added_vocab() if token.strip()]
        single = self._render([_ASKED, _ANSWERED], _TRIAL).split(_PLACEHOLDER)
        if len(single) != 2:
            raise UserError("The chat template does not print an answer. Use another --chat-template.")
        before, after = single
        asked = self._render([_ASKED], _TRIAL, prompt=True)
        unprompted = self._render([_ASKED], _TRIAL)
        # What stands between the generation prompt and the answer is the model's to write, such as
        # Qwen3's empty <think> block. If the template has no generation prompt, it is a header.
        lead = before[_shared(asked, before) :]
        is_lead = (asked != unprompted or lead.isspace()) and _ASKED["content"] not in lead
        self._lead = lead if is_lead else ""
        self._header = "" if is_lead or not before.startswith(asked) else lead
        self._opening = before[_shared(unprompted, before) :]
        self._closings = self._find_closings(after)

    @property
    def end_of_turn(self) -> str:
        """The text that ends the assistant's last turn; empty if the template has none."""
        return self._closings[0].strip()

    def prompt(self, text: str) -> str:
        """One user's turn, up to where the assistant starts to write."""
        return self._render([{"role": "user", "content": text}], "the prompt", prompt=True) + self._header

    def render(self, chat: Chat) -> Rendered:
        text = self._render(chat.messages, chat.where, chat.tools)
        check_unicode(text, chat.where)
        spans = self._spans_by_frame(chat, text) or self._spans_by_prefix(chat, text)
        if not spans:
            raise UserError(
                f"{chat.where}: the assistant's turns cannot be told apart in what the chat template "
                "prints. Use another --chat-template."
            )
        return Rendered(text, spans, self._omitted_contents(chat, text) + self._omitted_calls(chat, text))

    def _find_closings(self, after_last: str) -> list[str]:
        """How the last turn closes, then how an earlier one does, which may differ."""
        last = self._marker(after_last)
        frames = self._render([_ASKED, _ANSWERED] * 2, _TRIAL).split(_PLACEHOLDER)
        if len(frames) != 3:
            return [last]
        between = frames[1]
        earlier = self._marker(between)
        enders = (self._marker(between.partition(_ASKED["content"])[2]).strip(), self._tokenizer.eos_token)
        if last.strip() not in enders:
            # Command R7B closes the response with one token and then the turn with another.
            shared = after_last[: _shared(after_last, between)]
            for ender in enders:
                if ender in self._added and ender in shared:
                    return [shared[: shared.index(ender) + len(ender)]]
        only_header = frames[0].endswith(between.lstrip()) and earlier.strip() not in enders
        return [last] if only_header else [last, earlier]

    def _marker(self, text: str) -> str:
        """The token, tag or line at the start of `text`, with the whitespace before it."""
        rest = text.lstrip()
        space = text[: len(text) - len(rest)]
        if known := [token for token in self._added if rest.startswith(token)]:
            return space + max(known, key=len)
        marker = re.match(r"<[^<>\s]+>|\[[^\[\]\s]+\]|.*\S", rest)
        return space + (marker.group() if marker else "")

    def _spans_by_frame(self, chat: Chat, text: str) -> list[Span] | None:
        blanked = [_ANSWERED if index in chat.learned else each for index, each in enumerate(chat.messages)]
        try:
            frames = self._render(blanked, chat.where, chat.tools).split(_PLACEHOLDER)
        except UserError:
            return None  # It wants the tool call that a tool's reply answers.
        if len(frames) != len(chat.learned) + 1:
            return None
        found, start = self._find(frames[0], text, 0)
        if found != 0:
            return None
        spans = []
        for number, frame in enumerate(frames[1:], start=1):
            if number < len(chat.learned):
                end, next_start = self._find(frame, text, start)
            else:
                end, next_start = len(text) - len(frame) if text.endswith(frame) else -1, len(text)
            if end < start:
                return None
            closing = next((each for each in self._closings if each.strip() and frame.startswith(each)), None)
            spans.append((start, end + (len(closing) if closing else len(frame) - len(frame.lstrip()))))
            start = next_start
        return spans

    def _find(self, frame: str, text: str, start: int) -> Span:
        """Where the piece of frame before an answer starts in `text` (-1 if nowhere), and where it ends."""
        wanted = frame.removesuffix(self._lead)
        found = text.find(wanted, start)
        if found < 0:
            # A turn with reasoning may open in another way than the placeholder's did.
            found = text.find(frame.removesuffix(self._opening), start)
        return found, found + _shared(wanted, text[found : found + len(wanted)])

    def _spans_by_prefix(self, chat: Chat, text: str) -> list[Span] | None:
        """For turns whose frame depends on their content, such as Llama 3.1's tool calls."""
        spans = []
        for index in chat.learned:
            before = self._render(chat.messages[:index], chat.where, chat.tools, prompt=True) + self._header
            through = self._render(chat.messages[: index + 1], chat.where, chat.tools).rstrip()
            if not (text.startswith(through) and through.startswith(before) and through != before):
                return None
            spans.append((len(before), len(through)))
        return spans

    def _omitted_contents(self, chat: Chat, text: str) -> int:
        """Some templates silently leave out the roles that they do not know."""
        messages, missing, cursor = list(chat.messages), 0, 0
        for index, message in enumerate(chat.messages):
            found = text.find(message["content"].strip(), cursor)
            if found >= 0:
                cursor = found
            elif message["role"] != "assistant":
                # It may only have been escaped or moved, which a placeholder will show.
                messages[index] = {**message, "content": _PLACEHOLDER}
                missing += 1
        if not missing:
            return 0
        return max(0, missing - self._render(messages, chat.where, chat.tools).count(_PLACEHOLDER))

    def _omitted_calls(self, chat: Chat, text: str) -> int:
        calls = sum("tool_calls" in message for message in chat.messages)
        if not calls:
            return 0
        without = [{key: each[key] for key in each if key != "tool_calls"} for each in chat.messages]
        try:
            return calls if self._render(without, chat.where, chat.tools) == text else 0
        except UserError:
            return 0  # It misses the calls, so it does read them.

    def _render(
        self, messages: Sequence[Message], where: str, tools: Sequence[Any] = (), prompt: bool = False
    ) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                chat_template=self._template,
                add_generation_prompt=prompt,
                tokenize=False,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise UserError(
                f"{where}: the chat template fails: {str(error).rstrip('.')}. "
                "Mend the chat, or use another --chat-template."
            ) from None


def _shared(first: str, second: str) -> int:
    """The length of the common start, short of any tag in which the two differ: <think> and </think>."""
    if first == second:
        return len(first)
    common = os.path.commonprefix([first, second])  # noqa: RUF071 - these are not paths
    partial = None if common in (first, second) else re.search(r"<[^<>\s]*\Z", common)
    return partial.start() if partial else len(common)
