"""Spare a plain chat its second rendering, if it prints as an earlier one did but for the messages' own texts."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from loftshard.data.record import Chat, Span


def pattern_key(chat: Chat) -> tuple[Any, ...] | None:
    """None for a chat with more than text in it, or with a text that a template may trim or split."""
    for message in chat.messages:
        text = message["content"]
        if len(message) > 2 or not text or text != text.strip() or "</think>" in text:
            return None
    return None if chat.tools else (chat.learned, *(message["role"] for message in chat.messages))


@dataclass(frozen=True)
class Pattern:
    frames: tuple[str, ...]  # before each message's text, and after the last
    edges: tuple[
        tuple[int, int], ...
    ]  # where the spans start and end: a frame's number, and a position in it

    @classmethod
    def of(cls, chat: Chat, text: str, ends: Sequence[int], spans: Sequence[Span]) -> "Pattern | None":
        """`ends` is where each message's text ends in `text`."""
        starts, frames = [0, *ends], []
        for message, start, end in zip(chat.messages, starts, ends, strict=False):
            if not text.endswith(message["content"], start, end):
                return None
            frames.append(text[start : end - len(message["content"])])
        frames.append(text[starts[-1] :])
        edges = [
            (n := bisect.bisect_right(starts, edge) - 1, edge - starts[n]) for span in spans for edge in span
        ]
        return cls(tuple(frames), tuple(edges)) if all(at <= len(frames[n]) for n, at in edges) else None

    def spans(self, chat: Chat, text: str) -> list[Span] | None:
        """None unless `text` is these frames around the chat's texts."""
        pieces, starts = [], [0]
        for frame, message in zip(self.frames, chat.messages, strict=False):
            pieces += [frame, message["content"]]
            starts.append(starts[-1] + len(frame) + len(message["content"]))
        if "".join(pieces) + self.frames[-1] != text:
            return None
        edges = [starts[number] + position for number, position in self.edges]
        return list(zip(edges[::2], edges[1::2], strict=True))
