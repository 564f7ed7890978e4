"""What a data file holds, whatever its format, and how large one record may be."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from loftshard.base.errors import UserError

MAX_CHARACTERS = 16_000_000
MAX_NESTING = 64

# A record's place ("data.csv, line 7") and its cells, before their meaning is known.
Row = tuple[str, Mapping[str, Any]]
Message = Mapping[str, Any]
Span = tuple[int, int]
# A message's key for the text that its `tool_calls` were read from, for a template that prints no calls.
CALLS_AS_TYPED = "calls_as_typed"
# A message's key for the characters that are not to be learned: spans, under the key of the text that they are in.
UNLEARNED = "unlearned"
# Files and templates have these names for an answer's reasoning. A record holds it under the first.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
REASONING = REASONING_KEYS[0]


@dataclass(frozen=True)
class Text:
    text: str
    where: str = field(default="the text", compare=False)


@dataclass(frozen=True)
class Pair:
    """A prompt and its completion. Without a chat template, `separator` opens the completion."""

    prompt: str
    completion: str
    separator: str = ""
    system: str = ""
    where: str = field(default="the prompt", compare=False)
    template_arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Chat:
    """Messages as chat templates take them. `learned` indexes the assistant's turns that are labels."""

    messages: tuple[Message, ...]
    learned: tuple[int, ...]
    tools: tuple[Any, ...] = ()
    where: str = field(default="the chat", compare=False)
    template_arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Segments:
    """Texts that follow one another as typed, each with whether it is learned."""

    segments: tuple[tuple[str, bool], ...]
    where: str = field(default="the segments", compare=False)


@dataclass(frozen=True)
class Unlearned:
    """A record that the file marks as not to be learned, whole or in each of its answers."""

    where: str = field(default="the record", compare=False)


@dataclass(frozen=True)
class Preference:
    """One prompt with each of two answers. The prompt of two texts is the tokens that both start with."""

    chosen: Text | Pair | Chat
    rejected: Text | Pair | Chat
    where: str = field(default="the pair", compare=False)


Record = Text | Pair | Chat | Segments | Preference | Unlearned


def too_large(where: str, remedy: str = "Split it into smaller records.") -> UserError:
    return UserError(f"{where}: the record is over the limit of {MAX_CHARACTERS:,} characters. {remedy}")


def too_deep(where: str) -> UserError:
    return UserError(f"{where}: the record is nested over the limit of {MAX_NESTING} levels. Flatten it.")


def check_limits(value: Any, where: str) -> None:
    """Refuse a parsed value that is too large or too deep."""
    level, characters = [value], 0
    for _ in range(MAX_NESTING + 1):
        characters += sum(len(item) for item in level if isinstance(item, str | bytes))
        if characters > MAX_CHARACTERS:
            raise too_large(where)
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    raise too_deep(where)
