"""Take tools' replies out of the labels, where a template (Gemma 4's) prints them inside the assistant's turn."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from prep.records.record import Chat, Message, Span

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
