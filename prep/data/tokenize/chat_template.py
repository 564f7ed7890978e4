"""Render chats with a tokenizer's template, and find the assistant's turns in the text.

Few templates mark the assistant's turns, and rendering a chat turn by turn fails on those that
rewrite earlier turns (Qwen3) or move the system prompt (Mistral). So the chat is rendered twice,
once as it is and once with a placeholder for each answer. What surrounds the placeholders is the
template's frame; what the real text has between the pieces of that frame is the assistant's.
"""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from prep.data.record import CALLS_AS_TYPED, Chat, Message, Span
from prep.data.schema.messages import check_unicode
from prep.data.tokenize.template_checks import Omissions, find_omissions, shared_length, without_replies
from prep.errors import UserError

_PLACEHOLDER = "Zq7loftshardXv3"
_TRIAL = "A trial chat"
_ASKED: Message = {"role": "user", "content": "Hello"}
_ANSWERED: Message = {"role": "assistant", "content": _PLACEHOLDER}
_FUNCTION, _REPLY = "Zq7trialcallXv3", "Zq7trialreplyXv3"
_CALL = {"id": "trialcall", "type": "function", "function": {"name": _FUNCTION, "arguments": {}}}
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_REPLYING: Message = {"role": "tool", "tool_call_id": _CALL["id"], "name": "trial", "content": _REPLY}
# Some templates print today's date. The same file must give the same tokens when a run is resumed.
_DATE = datetime.datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: list[Span]  # the characters of each learned turn, with its end-of-turn token
    omissions: Omissions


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
        lead = before[shared_length(asked, before) :]
        is_lead = (asked != unprompted or lead.isspace()) and _ASKED["content"] not in lead
        self._lead = lead if is_lead else ""
        self._header = "" if is_lead or not before.startswith(asked) else lead
        self._opening = before[shared_length(unprompted, before) :]
        self._closings = self._find_closings(after)

    @property
    def end_of_turn(self) -> str:
        """The text that ends the assistant's last turn; empty if the template has none."""
        return self._closings[0].strip()

    def prompt(self, text: str) -> str:
        """One user's turn, up to where the assistant starts to write."""
        return self._render([{"role": "user", "content": text}], "the prompt", prompt=True) + self._header

    def render(self, chat: Chat) -> Rendered:
        if any(CALLS_AS_TYPED in message for message in chat.messages) and not self._prints_calls:
            chat = replace(chat, messages=tuple(map(_with_calls_as_typed, chat.messages)))
        text = self._render(chat.messages, chat.where, chat.tools)
        check_unicode(text, chat.where)
        spans = self._spans(chat, text)
        if spans and any("tool_calls" in message for message in chat.messages) and self._inlines_replies:
            spans = without_replies(
                spans, chat, text, lambda some: self._render(some, chat.where, chat.tools)
            )
        if not spans:
            raise UserError(
                f"{chat.where}: the assistant's turns cannot be told apart in what the chat template "
                "prints. Use another --chat-template."
            )
        omissions = find_omissions(chat, text, lambda some, tools: self._render(some, chat.where, tools))
        return Rendered(text, spans, omissions)

    @functools.cached_property
    def _prints_calls(self) -> bool:
        with suppress(UserError):
            return _FUNCTION in self._render([_ASKED, _CALLING], _TRIAL)
        return False

    @functools.cached_property
    def _inlines_replies(self) -> bool:
        for calling in (_CALLING, {**_CALLING, "content": "One moment."}):
            trial = Chat((_ASKED, calling, _REPLYING, {**_ANSWERED, "content": "Done."}), (1, 3))
            with suppress(UserError):
                text = self._render(trial.messages, _TRIAL)
                if any(_REPLY in text[start:end] for start, end in self._spans(trial, text) or ()):
                    return True
        return False

    def _spans(self, chat: Chat, text: str) -> list[Span] | None:
        return self._spans_by_frame(chat, text) or self._spans_by_prefix(chat, text)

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
            shared = after_last[: shared_length(after_last, between)]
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
        return found, found + shared_length(wanted, text[found : found + len(wanted)])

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

    def _render(
        self, messages: Sequence[Message], where: str, tools: Sequence[Any] = (), prompt: bool = False
    ) -> str:
        apply = functools.partial(
            self._tokenizer.apply_chat_template,
            tools=list(tools) or None,
            chat_template=self._template,
            add_generation_prompt=prompt,
            tokenize=False,
        )
        try:
            try:
                return apply(list(messages))
            except TypeError:  # DeepSeek-V3's joins a call's arguments to its text as they are.
                return apply(list(map(_with_arguments_as_text, messages)))
        except Exception as error:  # A template is a program, and can raise anything.
            raise UserError(
                f"{where}: the chat template fails: {str(error).rstrip('.')}. "
                "Mend the chat, or use another --chat-template."
            ) from None


def _with_calls_as_typed(message: Message) -> Message:
    return {"role": "assistant", "content": message[CALLS_AS_TYPED]} if CALLS_AS_TYPED in message else message


def _with_arguments_as_text(message: Message) -> Message:
    def written(call: Any) -> Any:
        function = call.get("function") if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping):
            return call
        arguments = json.dumps(function.get("arguments", {}), ensure_ascii=False)
        return {**call, "function": {**function, "arguments": arguments}}

    return (
        {**message, "tool_calls": list(map(written, message["tool_calls"]))}
        if "tool_calls" in message
        else message
    )
