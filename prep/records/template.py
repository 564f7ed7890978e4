"""Render chats with a tokenizer's template, and find the assistant's turns in the text.

Few templates mark the assistant's turns, and rendering a chat turn by turn fails on those that
rewrite earlier turns (Qwen3) or move the system prompt (Mistral). So the chat is rendered twice,
once as it is and once with a placeholder for each answer. What surrounds the placeholders is the
template's frame; what the real text has between the pieces of that frame is the assistant's.
"""

import datetime
import re
from collections.abc import Mapping, Sequence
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


class ChatTemplate:
    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        self._template = template
        where = "a chat of one question and one answer"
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
        if len(frames) == 3 and not frames[0].endswith(frames[1].lstrip()):
            self._closings.append(self._closing(frames[1]))

    @property
    def end_of_turn(self) -> str:
        """The text that ends the assistant's last turn; empty if the template has none."""
        return self._closings[0].strip()

    def prompt(self, text: str) -> str:
        """One user's turn, up to where the assistant starts to write."""
        return self._render([{"role": "user", "content": text}], "the prompt", prompt=True) + self._header

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """The template's text, and the characters of each learned turn with its end-of-turn token."""
        text = self._render(chat.messages, chat.where, chat.tools)
        check_unicode(text, chat.where)
        for number, message in enumerate(chat.messages):
            if message["role"] != "assistant" and message["content"].strip() not in text:
                self._check_printed(chat, number)
        spans = self._spans_by_frame(chat, text) or self._spans_by_prefix(chat, text)
        if not spans:
            raise UserError(
                f"{chat.where}: the assistant's turns cannot be told apart in what the chat template "
                "prints. Use another --chat-template."
            )
        return text, spans

    def _closing(self, after: str) -> str:
        """The end-of-turn marker at the start of `after`, or else its leading whitespace."""
        rest = after.lstrip()
        space = after[: len(after) - len(rest)]
        added = [token for token in self._tokenizer.get_added_vocab() if token.strip()]
        if known := [token for token in added if rest.startswith(token)]:
            return space + max(known, key=len)
        marker = re.match(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\S*", rest)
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

    def _check_printed(self, chat: Chat, number: int) -> None:
        """A template may escape a message, but some silently leave out the roles that they do not know."""
        messages = list(chat.messages)
        messages[number] = {**messages[number], "content": _PLACEHOLDER}
        if _PLACEHOLDER not in self._render(messages, chat.where, chat.tools):
            raise UserError(
                f"{chat.where}: the chat template leaves out message {number + 1}, whose role is "
                f"`{messages[number]['role']}`. Remove it, or use another --chat-template."
            )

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
                strftime_now=_DATE.strftime,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise UserError(
                f"{where}: the chat template fails: {str(error).rstrip('.')}. "
                "Mend the chat, or use another --chat-template."
            ) from None
