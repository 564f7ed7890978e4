"""Find what a chat template silently leaves out: a role that it does not know, reasoning, a second tool call.

Text that is not printed as it was given may only have been escaped or moved. So each doubtful piece is
replaced by a numbered mark, and the chat is rendered again.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from prep.errors import UserError
from prep.records.record import Chat, Message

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
