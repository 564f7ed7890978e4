"""What a data file holds, whatever its format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np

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


class Tokens(NamedTuple):
    """One sequence. `supervised[i]` says whether `ids[i]` is a label. The first never is: nothing predicts it."""

    ids: "np.ndarray"
    supervised: "np.ndarray"
