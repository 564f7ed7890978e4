"""The names under which data sets keep a prompt, its answers, and what those rest on."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from loftshard.base.errors import UserError

# Columns that hold what a prompt asks about. An answer that is learned without them is made up.
_INPUTS = ("input", "context")
_CHAT_SOURCES = (
    *_INPUTS,
    *("contexts", "passage", "passages", "document", "documents", "article", "evidence", "docs"),
    *(f"retrieved_{kind}" for kind in ("context", "contexts", "passages", "documents", "docs", "chunks")),
)
# Beside a chat, these are more often notes on how it was made.
_SOURCES = (
    *_CHAT_SOURCES,
    *("instruction", "background", "paragraph", "story", "knowledge"),
    *("schema", "sql_context", "table", "choices", "options"),
)
# Beside `text`, one of these makes the record a task and no plain text.
TARGETS = ("label", "labels", "label_text", "target", "summary", "output", "completion", "response", "answer")
# The chosen and the rejected column. With no chosen one, the record's own answer is the chosen.
PREFERENCES = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("chosen_messages", "rejected_messages"),
    ("preferred_output", "non_preferred_output"),
    ("chosen", None),
    (None, "rejected_response"),
    (None, "rejected_messages"),
    (None, "rejected"),
)
PREFERENCE_COLUMNS = frozenset(name for pair in PREFERENCES for name in pair if name)


class LayoutError(UserError):
    """The columns are not those of the kind of record that was asked for."""


@dataclass(frozen=True)
class Layout:
    """The column that plays each part. `inputs` and the fields below it may be absent from a file."""

    text: str | None = None
    messages: str | None = None
    segments: str | None = None
    prompt: tuple[str, ...] = ()
    completion: str | None = None
    rejected: str | None = None  # the other answer of a preference pair
    inputs: tuple[str, ...] = ()  # Alpaca's, which follow the prompt
    sources: tuple[str, ...] = ()  # put before the prompt, unless it quotes them
    histories: tuple[str, ...] = (
        "history",
        "chat_history",
        "conversation_history",
        "dialogue_history",
        "dialog_history",
    )
    systems: tuple[str, ...] = ("system", "system_prompt", "system_message", "system_instruction")
    tools: tuple[str, ...] = ("tools", "functions")
    arguments: str | None = "chat_template_kwargs"
    thinking: str | None = "enable_thinking"

    @functools.cached_property
    def required(self) -> tuple[str, ...]:
        parts = (self.text, self.messages, self.segments, *self.prompt, self.completion, self.rejected)
        return tuple(name for name in parts if name)

    @functools.cached_property
    def optional(self) -> tuple[str, ...]:
        parts = (*self.inputs, *self.sources, *self.histories, *self.systems, *self.tools)
        return tuple(name for name in (*parts, self.arguments, self.thinking) if name)


def in_version_1(layout: Layout) -> Layout:
    """With only the columns that a run of format version 1 has read."""
    histories = layout.histories[:1] if layout.inputs else ()
    return replace(layout, sources=(), histories=histories, systems=layout.systems[:1])


def prompted(prompt: str, completion: str | None = None) -> Layout:
    inputs = _INPUTS if prompt == "instruction" else ()
    sources = tuple(name for name in _SOURCES if name not in inputs)
    return Layout(prompt=(prompt,), completion=completion, inputs=inputs, sources=sources)


TEXT = Layout(text="text", histories=(), systems=(), tools=(), arguments=None, thinking=None)
SEGMENTS = replace(TEXT, text=None, segments="segments")
ALPACA = prompted("instruction", "output")
PAIRS = (
    prompted("prompt", "completion"),
    prompted("prompt", "response"),
    prompted("question", "answer"),
    prompted("instruction", "response"),
    ALPACA,
)
CHATS = tuple(
    Layout(messages=name, sources=_CHAT_SOURCES) for name in ("messages", "conversations", "conversation")
)
IMPLICIT = Layout(sources=_CHAT_SOURCES)  # a preference pair whose answers each hold the prompt


@functools.lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """`Question `, `QUESTION` and `question` are one name; so are `my_text` and `My text`."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", " ", name).strip().casefold().replace(" ", "_")


def listed(names: Iterable[str]) -> str:
    shown = [f"`{name.strip()[:40]}`" for name in names]
    return ", ".join(shown[:20]) + (", ..." if len(shown) > 20 else "")


def preference_columns(names: Iterable[str]) -> list[str]:
    """Those that make a row a preference pair, the chosen one first."""
    spelled = {plain_name(name): name for name in names}
    for pair in PREFERENCES:
        if all(name in spelled for name in pair if name):
            return [spelled[name] for name in pair if name]
    return []
