"""Put a chat in the form that its template reads. Each form is found by rendering a trial chat.

Records hold OpenAI's form, with a call's arguments as an object. A template that is given another form than it expects
rarely fails: it prints nothing, or Python's spelling of a list or a dict.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from loftshard.data.chat.anchors import anchor
from loftshard.data.chat.render import Renderer, TemplateRefusalError
from loftshard.data.record import (
    CALLS_AS_TYPED,
    IMAGES,
    REASONING,
    REASONING_KEYS,
    UNLEARNED,
    Chat,
    Message,
    content_parts,
)
from loftshard.data.schema.tools import call_id

QUESTION, ANSWER, THOUGHT, NAME, VALUE, REPLY, SYSTEM = map(anchor, range(7))
_FUNCTION, _KEY, _TOOL_NAME = f"trial{NAME}", "trialkey", "trialtool"
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string", "description": "A key."}}}
_TOOL = {
    "type": "function",
    "function": {"name": _TOOL_NAME, "description": "A tool.", "parameters": _PARAMETERS},
}
_GARBLED = (
    *(f"'{_KEY}': '{VALUE}", f'\\"{_KEY}\\": \\"{VALUE}', f'\'{{"{_KEY}": "{VALUE}'),
    *("{'type': 'text'", "{'type': 'thinking'", '"type": "thinking"'),
)
_IN_TAGS = re.compile(r"\s*<think>\s*(.*?)\s*</think>\s*", re.DOTALL)
_EMPTY_SCHEMA = {"description": "", "parameters": {"type": "object", "properties": {}}}


def said(role: str, text: str, **more: Any) -> Message:
    return {"role": role, "content": text, **more}


def calling(calls: int = 1, text: str = "", ids: str = "") -> Message:
    function = {"name": _FUNCTION, "arguments": {_KEY: VALUE}}
    listed = [{"id": ids + call_id(n), "type": "function", "function": function} for n in range(calls)]
    return said("assistant", text, tool_calls=listed)


def replying(role: str = "tool", ids: str = "") -> Message:
    return said(role, REPLY, tool_call_id=ids + call_id(0), name=_FUNCTION)


ASKED, ANSWERED = said("user", QUESTION), said("assistant", ANSWER)
REASONED = {**ANSWERED, REASONING: THOUGHT}
REASONED_IN_TAGS = said("assistant", f"<think>{THOUGHT}</think>{ANSWER}")


@dataclass(frozen=True)
class _Form:
    parts: frozenset[str] = frozenset()  # the roles whose content is a list of parts
    reasoning_part: bool = False
    empty_reasoning: bool = False  # for an answer that has none
    bare_tools: bool = False
    whole_schemas: bool = False
    bare_calls: bool = False
    text_arguments: bool = False
    short_ids: bool = False
    named_replies: bool = False


class Dialect:
    """One template, for chats that have tools or for those that have none."""

    def __init__(self, render: Renderer, has_tools: bool, has_images: bool = False) -> None:
        self._render = render
        self._tools = [_TOOL] if has_tools else []
        self._form = _Form()
        self._find_form()
        if has_images:  # TRL and vLLM then give every prompt as parts, which a template may space otherwise.
            plain, self._form = self._form, replace(self._form, parts=self._form.parts | {"system", "user"})
            if not _shows(self.trial(said("system", SYSTEM), ASKED, ANSWERED), [SYSTEM, QUESTION]):
                self._form = plain

    def render(
        self, chats: Sequence[Sequence[Message]], tools: Sequence[Any], prompt: bool = False
    ) -> list[str]:
        form = self._form
        formed = [_messages(chat, form) for chat in chats]
        return self._render(formed, [_tool(tool, form) for tool in tools], prompt)

    def require(self, messages: Sequence[Message], prompt: bool = False) -> str:
        return self.render([messages], self._tools, prompt)[0]

    def trial(self, *messages: Message, prompt: bool = False) -> str:
        """The text of a trial chat; empty if the template refuses it."""
        with suppress(TemplateRefusalError):
            return self.require(messages, prompt)
        return ""

    def readable(self, messages: Sequence[Message]) -> Sequence[Message]:
        """A call that the file holds as text stays text, if the template prints no calls.

        Reasoning in <think> tags moves to the template's own place for it, if it would be taken for the answer.
        """
        if any(CALLS_AS_TYPED in message for message in messages) and not self.prints_calls:
            messages = [_as_typed(message) if CALLS_AS_TYPED in message else message for message in messages]
        return list(map(_untagged, messages)) if self._misreads_think_tags else messages

    @cached_property
    def prints_calls(self) -> bool:
        call = calling()
        named = {**call, "tool_calls": [{**call["tool_calls"][0], "id": f"functions.{_FUNCTION}:0"}]}
        return any(NAME in self.trial(ASKED, each) for each in (call, named))

    @cached_property
    def prints_reasoning(self) -> bool:
        return THOUGHT in self.trial(ASKED, REASONED) + self.trial(ASKED, {**calling(), REASONING: THOUGHT})

    @cached_property
    def _misreads_think_tags(self) -> bool:
        """Whether reasoning in the answer's own tags is printed otherwise than reasoning that is given apart."""
        apart, tagged = ("".join(self.trial(ASKED, each).split()) for each in (REASONED, REASONED_IN_TAGS))
        return THOUGHT in apart and THOUGHT in tagged and apart != tagged

    @cached_property
    def prints_tools(self) -> tuple[bool, bool]:
        """In a chat without a system prompt, and in one with it."""
        without, with_system = (
            self.trial(ASKED, ANSWERED),
            self.trial(said("system", SYSTEM), ASKED, ANSWERED),
        )
        return _TOOL_NAME in without, _TOOL_NAME in (with_system or without)

    def _find_form(self) -> None:
        def prints(wanted: Iterable[str], *messages: Message) -> Callable[[], bool]:
            return lambda: _shows(self.trial(*messages), wanted)

        def parts(*roles: str) -> dict[str, Any]:
            return {"parts": self._form.parts | set(roles)}

        def takes_short_schema() -> bool:
            with suppress(TemplateRefusalError):
                tool = {"type": "function", "function": {"name": _TOOL_NAME}}
                return bool(self.render([[ASKED, ANSWERED]], [tool]))
            return False

        adopt = self._adopt
        if self._tools:
            adopt(prints([_TOOL_NAME], ASKED, ANSWERED), {"bare_tools": True})
        exchange = prints([QUESTION, ANSWER], ASKED, ANSWERED)
        adopt(
            exchange, parts("user", "assistant"), parts("user"), parts("assistant"), {"empty_reasoning": True}
        )
        adopt(prints([SYSTEM], said("system", SYSTEM), ASKED, ANSWERED), parts("system", "developer"))
        adopt(prints([THOUGHT], ASKED, REASONED), {"reasoning_part": True})
        if self._tools:
            adopt(takes_short_schema, {"whole_schemas": True})
        bare, text = {"bare_calls": True}, {"text_arguments": True}
        adopt(prints([NAME, VALUE], ASKED, calling()), text, bare, bare | text)
        adopt(prints([NAME], ASKED, calling()), bare, text)
        adopt(prints([REPLY], ASKED, calling(), replying(), ANSWERED), parts("tool", "ipython"))
        adopt(prints([], ASKED, calling(ids="call_"), replying(ids="call_"), ANSWERED), {"short_ids": True})
        unnamed = said("tool", REPLY, tool_call_id=call_id(0))
        adopt(prints([], ASKED, calling(), unnamed, ANSWERED), {"named_replies": True})

    def _adopt(self, works: Callable[[], bool], *changes: dict[str, Any]) -> None:
        """Keep the form if it works, and else make the first change that does."""
        kept = self._form
        for change in ({}, *changes):
            self._form = replace(kept, **change)
            if works():
                return
        self._form = kept


def _shows(text: str, wanted: Iterable[str]) -> bool:
    """Whether it is all there, and neither in Python's spelling nor in a string of escaped JSON."""
    return bool(text) and all(each in text for each in wanted) and not any(each in text for each in _GARBLED)


def split_thought(message: Message) -> tuple[str, str]:
    """An answer's reasoning and its other text, whether the reasoning is given apart or in <think> tags."""
    if isinstance(reasoning := message.get(REASONING), str) and reasoning:
        return reasoning, message["content"]
    tagged = _IN_TAGS.match(message["content"])
    return (tagged[1], message["content"][tagged.end() :]) if tagged else ("", message["content"])


def without_reasoning(chat: Chat) -> Chat:
    messages = (
        {key: value for key, value in _untagged(each).items() if key != REASONING} for each in chat.messages
    )
    return replace(chat, messages=tuple(messages))


def _untagged(message: Message) -> Message:
    """With the reasoning that an answer has in <think> tags given apart."""
    if (
        message["role"] != "assistant"
        or message.get(REASONING)
        or not (tagged := _IN_TAGS.match(message["content"]))
    ):
        return message
    result = {
        **message,
        "content": message["content"][tagged.end() :],
        **({REASONING: tagged[1]} if tagged[1] else {}),
    }
    if UNLEARNED in message:
        result[UNLEARNED] = {
            key: [
                (max(start, left) - left, max(min(end, right), left) - left)
                for start, end in message[UNLEARNED]["content"]
            ]
            for key, (left, right) in (
                (REASONING, tagged.span(1)),
                ("content", (tagged.end(), len(message["content"]))),
            )
        }
    return result


def _as_typed(message: Message) -> Message:
    kept = {key: value for key, value in message.items() if key not in ("tool_calls", CALLS_AS_TYPED)}
    return {**kept, "content": message[CALLS_AS_TYPED]}


def _tool(tool: Any, form: _Form) -> Any:
    if not isinstance(function := tool.get("function"), dict):
        return tool
    if form.whole_schemas:
        function = function | {key: value for key, value in _EMPTY_SCHEMA.items() if not function.get(key)}
    return function if form.bare_tools else {**tool, "function": function}


def _messages(messages: Sequence[Message], form: _Form) -> list[Message]:
    result = []
    calls: dict[Any, tuple[str, str]] = {}  # by its id in the file, the latest call's id and name
    count = 0
    for message in messages:
        if len(message) == 2 and not (form.parts or form.empty_reasoning):
            result.append(message)
            continue
        formed = {
            key: value for key, value in message.items() if key not in (CALLS_AS_TYPED, UNLEARNED, IMAGES)
        }
        if "tool_calls" in message:
            formed["tool_calls"] = []
            for call in message["tool_calls"]:
                given = call.get("id")
                if form.short_ids and not (len(str(given)) == len(call_id(0)) and str(given).isalnum()):
                    call = {**call, "id": call_id(count)}
                calls[given], count = (call.get("id"), call["function"]["name"]), count + 1
                formed["tool_calls"].append(_call(call, form))
        elif "tool_call_id" in message and message["tool_call_id"] in calls:
            formed["tool_call_id"], name = calls[message["tool_call_id"]]
            if form.named_replies:
                formed.setdefault("name", name)
        text = content_parts(message) if IMAGES in message else [{"type": "text", "text": message["content"]}]
        if message["role"] in form.parts or IMAGES in message:
            formed["content"] = text
        if (reasoning := message.get(REASONING)) and form.reasoning_part:
            formed["content"] = [{"type": "thinking", "thinking": formed.pop(REASONING)}, *text]
        elif reasoning or (form.empty_reasoning and message["role"] == "assistant"):
            formed |= dict.fromkeys(REASONING_KEYS, reasoning or "")
        result.append(formed)
    return result


def _call(call: Any, form: _Form) -> Any:
    function = call["function"]
    if form.text_arguments:
        function = {**function, "arguments": json.dumps(function.get("arguments", {}), ensure_ascii=False)}
    return {**call, "function": function, **(function if form.bare_calls else {})}
