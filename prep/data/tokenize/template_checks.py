"""Find what a chat template silently leaves out: a role that it does not know, reasoning, a second tool call.

Text that is not printed as it was given may only have been escaped or moved. So each doubtful piece is
replaced by a numbered mark, and the chat is rendered again.

Take tools' replies out of the labels, where a template (Gemma 4's) prints them inside the assistant's turn.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from prep.data.record import Chat, Message, Span
from prep.errors import UserError

Render = Callable[[Sequence[Message], Sequence[Any]], str]  # from messages and tools

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TAG = re.compile(r"(</?\w+>)")  # Templates split an answer at tags such as </think>, and keep some parts.


@dataclass(frozen=True)
class Omissions:
    messages: frozenset[int] = frozenset()  # those that lose some part, by their index
    tools: bool = False

    def __len__(self) -> int:
        return len(self.messages) + self.tools


def find_omissions(chat: Chat, text: str, render: Render) -> Omissions:
    """`text` is the chat as it renders."""
    owners: dict[str, int | None] = {}  # each mark's message; None for the tools

    def mark(owner: int | None) -> str:
        owners[name := f"Zq7mark{len(owners)}Xv3"] = owner
        return name

    messages, cursor = [], 0
    for index, message in enumerate(chat.messages):
        marked = dict(message)
        if (found := text.find(message["content"].strip(), cursor)) >= 0:
            cursor = found
        else:
            parts = _TAG.split(message["content"])
            parts[::2] = [mark(index) if part.strip() else part for part in parts[::2]]
            marked["content"] = "".join(parts)
        if keys := [key for key in _REASONING_KEYS if message.get(key)]:
            marked |= dict.fromkeys(keys, mark(index))
        if "tool_calls" in message:
            marked["tool_calls"] = [_renamed(call, mark(index)) for call in message["tool_calls"]]
        messages.append(marked)
    tools = [_renamed(tool, mark(None)) for tool in chat.tools]
    if not owners:
        return Omissions()
    try:
        printed = render(messages, tools)
    except UserError:
        return Omissions()  # It objects to a mark, so it does read what stood there.
    lost = {owner for name, owner in owners.items() if name not in printed}
    return Omissions(frozenset(index for index in lost if index is not None), None in lost)


def _renamed(item: Any, name: str) -> Any:
    """A tool or a call, with or without OpenAI's wrapper."""
    if not isinstance(item, dict):
        return name
    if isinstance(item.get("function"), dict):
        return {**item, "function": {**item["function"], "name": name}}
    return {**item, "name": name}


_REPLY_ROLES = ("tool", "ipython")
_MARK = "Zq7replyXv3"


def without_replies(
    spans: list[Span], chat: Chat, text: str, render: Callable[[Sequence[Message]], str]
) -> list[Span]:
    for first, last in _runs(chat.messages):
        if reply := _reply_span(chat.messages, first, last, text, render):
            spans = [piece for span in spans for piece in _less(span, reply)]
    return spans


def shared_length(first: str, second: str) -> int:
    """The length of the common start, short of any tag in which the two differ: <think> and </think>."""
    if first == second:
        return len(first)
    common = os.path.commonprefix([first, second])  # noqa: RUF071 - these are not paths
    partial = None if common in (first, second) else re.search(r"<[^<>\s]*\Z", common)
    return partial.start() if partial else len(common)


def _runs(messages: Sequence[Message]) -> Iterator[tuple[int, int]]:
    """The first and the last index of each run of replies."""
    for replies, run in groupby(range(len(messages)), lambda index: messages[index]["role"] in _REPLY_ROLES):
        if replies and (indices := list(run))[0]:
            yield indices[0], indices[-1]


def _reply_span(
    messages: Sequence[Message], first: int, last: int, text: str, render: Callable[[Sequence[Message]], str]
) -> Span | None:
    """From the end of the assistant's calls through what closes the last reply. None if that is not printed."""
    marked = [*messages[:last], {**messages[last], "content": _MARK}]
    _, printed, after = render([*marked, *messages[last + 1 :]]).partition(_MARK)
    if not printed:
        return None
    # Text beside a call may be printed after the replies, so the edges are found without it.
    marked[first - 1] = {**marked[first - 1], "content": ""}
    _, _, closing = render(marked).partition(_MARK)
    return shared_length(render(marked[:first]), text), len(text) - len(after) + shared_length(closing, after)


def _less(span: Span, hole: Span) -> list[Span]:
    pieces = (span[0], min(span[1], hole[0])), (max(span[0], hole[1]), span[1])
    return [(start, end) for start, end in pieces if start < end]
