"""Render chats with a tokenizer's template, and find the assistant's turns in the text.

Few templates mark the assistant's turns, and rendering a chat turn by turn fails on those that
rewrite earlier turns (Qwen3) or move the system prompt (Mistral). So the chat is rendered twice,
once as it is and once with a placeholder for each answer. What surrounds the placeholders is the
template's frame; what the real text has between the pieces of that frame is the assistant's.
"""

import datetime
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
        where = "A trial chat"
        frames = self._render([_ASKED, _ANSWERED] * 2, where).split(_PLACEHOLDER)
        single = self._render([_ASKED, _ANSWERED], where).split(_PLACEHOLDER)
        if len(single) != 2:
            raise UserError(
                "The chat template does not print the assistant's turn. Use another --chat-template."
            )
        asked = self._render([_ASKED], where, prompt=True)
        self._prompts = asked != self._render([_ASKED], where)
        # What stands between the generation prompt and the answer is the model's to write, such as
        # Qwen3's empty <think> block. If the template has no generation prompt, it is a header.
        lead = single[0][len(asked) :] if single[0].startswith(asked) else ""
        self._lead = lead if self._prompts or lead.isspace() else ""
        self._header = "" if self._lead or not single[0].startswith(asked) else lead
        self._closings = [self._closing(single[1])]
        if len(frames) == 3:
            # An earlier turn may close in another way than the last, or be followed at once by a header.
            closing = self._closing(frames[1])
            closes_user = frames[1].partition(_ASKED["content"])[2].startswith(closing)
            if closes_user or not frames[0].endswith(frames[1].lstrip()):
                self._closings.append(closing)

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
        omitted = sum(self._is_omitted(chat, index, text) for index in range(len(chat.messages)))
        return Rendered(text, spans, omitted)

    def _closing(self, after: str) -> str:
        """The end-of-turn marker at the start of `after`, or else its leading whitespace."""
        rest = after.lstrip()
        space = after[: len(after) - len(rest)]
        added = [token for token in self._tokenizer.get_added_vocab() if token.strip()]
        if known := [token for token in added if rest.startswith(token)]:
            return space + max(known, key=len)
        marker = re.match(r"<[^<>\s]+>|\[[^\[\]\s]+\]|.*\S", rest)
        return space + (marker.group() if marker else "")

    def _spans_by_frame(self, chat: Chat, text: str) -> list[Span] | None:
        blanked = [_ANSWERED if index in chat.learned else each for index, each in enumerate(chat.messages)]
        try:
            frames = self._render(blanked, chat.where, chat.tools).split(_PLACEHOLDER)
        except UserError:
            return None  # It wants the tool call that a tool's reply answers.
        frames = [frame.removesuffix(self._lead) for frame in frames[:-1]] + frames[-1:]
        if len(frames) != len(chat.learned) + 1 or not text.startswith(frames[0]):
            return None
        spans, start = [], len(frames[0])
        for number, frame in enumerate(frames[1:], start=1):
            last = number == len(chat.learned)
            end = text.rfind(frame, start) if last else text.find(frame, start)
            if end < 0 or (last and not text.endswith(frame)):
                return None
            closing = next((each for each in self._closings if each.strip() and frame.startswith(each)), None)
            spans.append((start, end + (len(closing) if closing else len(frame) - len(frame.lstrip()))))
            start = end + len(frame)
        return spans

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

    def _is_omitted(self, chat: Chat, index: int, text: str) -> bool:
        """A template may escape a message, but some silently leave out the roles that they do not know."""
        messages = list(chat.messages)
        if index in chat.learned or messages[index]["content"].strip() in text:
            return False
        messages[index] = {**messages[index], "content": _PLACEHOLDER}
        return _PLACEHOLDER not in self._render(messages, chat.where, chat.tools)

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
