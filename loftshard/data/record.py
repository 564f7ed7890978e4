"""What a data file holds, whatever its format."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from loftshard.data.images.image import Image, PlacedImage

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
# A message's key for its images, and what its text has in the place of each: one of Unicode's noncharacters.
IMAGES, IMAGE_MARK = "images", "\ufdd0"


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

    def as_chat(self) -> "Chat":
        turns = [("system", self.system)] if self.system.strip() else []
        turns += [("user", self.prompt), ("assistant", self.completion)]
        messages = tuple({"role": role, "content": text} for role, text in turns)
        learned = (len(turns) - 1,) if self.completion.strip() else ()
        return Chat(messages, learned, (), self.where, self.template_arguments)


@dataclass(frozen=True)
class Chat:
    """Messages as chat templates take them. `learned` indexes the assistant's turns that are labels."""

    messages: tuple[Message, ...]
    learned: tuple[int, ...]
    tools: tuple[Any, ...] = ()
    where: str = field(default="the chat", compare=False)
    template_arguments: Mapping[str, Any] = field(default_factory=dict)

    @property
    def images(self) -> list[Image]:
        return [image for message in self.messages for image in message.get(IMAGES, ())]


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


@dataclass(frozen=True)
class Task:
    """A prompt for the model to answer, and what a reward may judge that by."""

    prompt: Pair | Chat  # A pair's completion is empty, and a chat ends where the answer would start.
    reference: str | None  # the record's own answer
    columns: Mapping[str, Any]  # as the file has them

    @property
    def where(self) -> str:
        return self.prompt.where

    @property
    def answered(self) -> Pair | Chat:
        """With its reference, as SFT would read it."""
        prompt, text = self.prompt, self.reference or ""
        if isinstance(prompt, Pair):
            return replace(prompt, completion=text)
        messages = (*prompt.messages, {"role": "assistant", "content": text})
        return replace(prompt, messages=messages, learned=(len(prompt.messages),))


Record = Text | Pair | Chat | Segments | Preference | Task | Unlearned


class Tokens(NamedTuple):
    """One sequence. `supervised[i]` says whether `ids[i]` is a label. The first never is: nothing predicts it."""

    ids: "np.ndarray"
    supervised: "np.ndarray"


class ImageTokens(Tokens):
    """A sequence with images. Its ids do not say which they are, so whatever is made from it must keep these."""

    images: tuple[PlacedImage, ...]


class ImagePrompt(list[int]):
    """A prompt's ids, with its images. It equals only one with the same images."""

    def __init__(self, ids: Iterable[int], images: tuple[PlacedImage, ...]) -> None:
        super().__init__(ids)
        self.images = images

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and self.images == images_in(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def sequence_of(ids: "np.ndarray", supervised: "np.ndarray", images: Iterable[PlacedImage]) -> Tokens:
    if not (images := tuple(images)):
        return Tokens(ids, supervised)
    sequence = ImageTokens(ids, supervised)
    sequence.images = images
    return sequence


def images_in(sequence: object) -> tuple[PlacedImage, ...]:
    """Of a sequence or a prompt."""
    return sequence.images if isinstance(sequence, ImageTokens | ImagePrompt) else ()


def record_images(record: Record) -> list[Image]:
    if isinstance(record, Preference):
        return record_images(record.chosen) + record_images(record.rejected)
    if isinstance(record, Task):
        return record_images(record.prompt)
    return record.images if isinstance(record, Chat) else []


def content_parts(message: Message) -> list[dict[str, Any]]:
    """The text of a message with images, in the parts that chat templates take."""
    parts: list[dict[str, Any]] = []
    for text in message["content"].split(IMAGE_MARK):
        parts += [{"type": "text", "text": text}] * bool(text) + [{"type": "image"}]
    return parts[:-1]
