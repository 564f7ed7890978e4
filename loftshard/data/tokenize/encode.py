"""Records as tokens, and which of those tokens are labels."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from loftshard.base.console import note
from loftshard.base.errors import UserError
from loftshard.data.chat.labels import THINKING_ARGUMENTS, ChatTemplate, Labelled
from loftshard.data.chat.render import TemplateRefusalError
from loftshard.data.chat.source import DEFAULT, TOOL_USE, templates_in_force
from loftshard.data.images.processor import ImageProcessor
from loftshard.data.images.tokens import ChatImages
from loftshard.data.record import (
    Chat,
    ImagePrompt,
    Pair,
    Preference,
    Record,
    Segments,
    Text,
    Tokens,
    images_in,
    sequence_of,
)
from loftshard.data.schema.cells import check_unicode
from loftshard.data.settings import RecordSettings
from loftshard.data.tokenize.pieces import Pieces, Speller, shared_length
from loftshard.data.tokenize.tokenizer import listed_ids, media_placeholders, stored_config, takes_images

# Raise this with any change that gives a file other tokens, labels, counts or notes.
ENCODER_VERSION = 10


@dataclass
class Encoded:
    """A record's sequences, each with a label at least. One with nothing to learn has none."""

    sequences: list[Tokens] = field(default_factory=list)
    rejected: list[Tokens] = field(default_factory=list)  # of a pair, whose `sequences` are the chosen
    is_text: bool = False  # Plain text can be split anywhere, with nothing lost.
    omitted_messages: int = 0  # the answers of which the chat template leaves out a part
    quotes_special: bool = False  # whether a message that the model is fed spells a token of the template


@dataclass(frozen=True)
class _Template:
    chat: ChatTemplate
    boundaries: re.Pattern[str]
    special: re.Pattern[str]


class Encoder:
    def __init__(
        self,
        tokenizer: Any,
        settings: RecordSettings,
        report: Callable[[str], None] = note,
        strict: bool = True,
    ) -> None:
        """Unless it is `strict`, it takes a chat of which the template leaves out a part."""
        self._report, self._strict = report, strict
        self._reported: set[str] = set()
        self._tokenizer, self._ids = tokenizer, Speller(tokenizer)
        self._sources = templates_in_force(tokenizer, settings)
        self._settings, self._arguments = settings, settings.template_arguments
        self._processor: ImageProcessor | None = None
        self._templates = functools.lru_cache(maxsize=64)(self._make_template)
        self._added = {index: token for token, index in tokenizer.get_added_vocab().items() if token.strip()}
        self._placeholders = {
            i: kind for i, kind in media_placeholders(tokenizer).items() if i in self._added
        }
        bare, dressed = self._ids(["a"])[0], tokenizer("a")["input_ids"]
        # What the tokenizer itself puts before a text: BOS for Llama, nothing for GPT-2 and Qwen.
        self.opening: list[int] = dressed[: dressed.index(bare[0])] if bare and bare[0] in dressed else []

    def encode(self, record: Record) -> Encoded:
        return self.encode_batch([record])[0]

    def encode_batch(self, records: Sequence[Record]) -> list[Encoded]:
        texts: dict[int, Text] = {}
        pairs: dict[int, Pair] = {}
        chats: dict[int, Chat] = {}
        preferences: dict[int, Preference] = {}
        done: dict[int, Encoded] = {}
        for index, record in enumerate(records):
            if isinstance(record, Text) and record.text.strip():
                texts[index] = record
            elif isinstance(record, Pair) and record.prompt.strip() and record.completion.strip():
                if self._uses_template(record):
                    chats[index] = record.as_chat()
                else:
                    pairs[index] = record
            elif isinstance(record, Chat) and record.learned:
                chats[index] = record
            elif isinstance(record, Segments):
                done[index] = self._segments(record)
            elif isinstance(record, Preference):
                preferences[index] = record
        done.update(zip(preferences, self._preferences(list(preferences.values())), strict=True))
        done.update(zip(texts, self._texts(list(texts.values())), strict=True))
        done.update(zip(pairs, self._pairs(list(pairs.values())), strict=True))
        done.update(zip(chats, self._chats(list(chats.values())), strict=True))
        for index in sorted(done) if self._placeholders else ():
            self._check_no_placeholder(done[index], records[index].where)
        return [done.get(index) or Encoded() for index in range(len(records))]

    def encode_prompt(self, prompt: str | Pair | Chat) -> list[int]:
        """The tokens that stand before an answer in training. A chat ends where that answer starts."""
        record = Pair(prompt, "") if isinstance(prompt, str) else prompt
        if isinstance(record, Pair):
            text = _plain_prompt(record)
            check_unicode(text, record.where)
            if not self._uses_template(record):
                return self._opened(self._ids([text])[0]) or [self._eos]
            chat = record.as_chat()
            record = replace(chat, messages=chat.messages[:-1], learned=())
        (images,), text = self._images([record]), self.chat_prompt(record)
        if not images:
            return self._ids([text])[0]
        images.check(text)
        (ids,) = self._ids([images.expanded(Labelled(text, [])).text])
        return ImagePrompt(ids, images.placed(np.array(ids)))

    def image_processor(self, where: str = "The data") -> ImageProcessor:
        folder = Path(self._tokenizer.name_or_path)
        if not (self._processor or (self._tokenizer.name_or_path and takes_images(folder))):
            raise UserError(
                f"{where} holds an image, but this model has no vision tower. Prepare a model that has one, or "
                "remove the records that have images."
            )
        self._processor = self._processor or ImageProcessor(folder, self._tokenizer)
        return self._processor

    @property
    def has_template(self) -> bool:
        return bool(self._sources)

    @property
    def template_text(self) -> str:
        return self._sources.get(DEFAULT, "")

    def chat_prompt(self, chat: Chat) -> str:
        """The chat as a server feeds it to the model, ending in the generation prompt."""
        with _naming(chat.where):
            text = self._template_for(chat).chat.prompt(chat)
        check_unicode(text, chat.where)
        return text

    def chat_text(self, chat: Chat) -> str:
        """The finished chat as the template prints it."""
        with _naming(chat.where):
            return self._template_for(chat).chat.text(chat)

    @property
    def stop_ids(self) -> list[int]:
        """The tokens at which generation stops: EOS, and those that end an answer or a tool call."""
        ids = [index for stop in self._stops for index in self._stop_token(stop)]
        return list(dict.fromkeys([self._eos, *ids]))

    @property
    def stop_text(self) -> str:
        """The template's end of turn, if the tokenizer has no token for it and spells it out."""
        return next((stop for stop in self._stops[:1] if not self._stop_token(stop)), "")

    @functools.cached_property
    def _stops(self) -> list[str]:
        stops, kinds = [], [(False, False), (True, False)]
        if templates_in_force(self._tokenizer, self._settings, images=True) != self._sources:
            kinds.append((False, True))
        for has_tools, has_images in kinds if self._sources else ():
            # It may insist on tools, or refuse them. One for images must not fail data that has none.
            with suppress(UserError if has_images else TemplateRefusalError), _naming("A trial chat"):
                endings = self._templates(has_tools, "{}", has_images).chat.endings
                stops += [endings.answer.stop, endings.call.stop]
        return stops

    def _stop_token(self, stop: str) -> list[int]:
        return [index for index in self._ids([stop])[0][-1:] if index in self._added]

    def _template_for(self, chat: Chat) -> _Template:
        if not self._sources:
            raise UserError(
                "this is a chat, but there is no chat template to write it with. "
                "Give one with `--chat-template FILE`, or prepare the model's instruction-tuned version."
            )
        arguments = chat.template_arguments
        own = json.dumps(arguments, default=str) if arguments else "{}"
        return self._templates(bool(chat.tools), own, bool(chat.images))

    def _make_template(self, has_tools: bool, own_arguments: str, has_images: bool) -> _Template:
        sources = templates_in_force(self._tokenizer, self._settings, True) if has_images else self._sources
        name = TOOL_USE if has_tools and TOOL_USE in sources else DEFAULT  # as transformers chooses
        if name not in sources:
            raise TemplateRefusalError(
                f"the tokenizer has the chat templates {', '.join(sources)}, but no default. "
                "Give one with --chat-template FILE."
            )
        arguments = self._arguments | json.loads(own_arguments)
        for each, value in arguments.items():
            drops_reasoning = each in THINKING_ARGUMENTS and value is False
            if not (drops_reasoning or any(each in text for text in sources.values())):
                self._report_once(
                    f"Warning: the chat template has no argument `{each}`, so that changes nothing."
                )
        chat = ChatTemplate(
            self._tokenizer, sources[name], arguments, has_tools, self._own_stops, self._strict, has_images
        )
        if not self._stop_token(stop := chat.endings.answer.stop):
            self._report_once(
                f"The chat template ends a turn with {stop!r}, which is not a token of this tokenizer. It is learned "
                "as text: `train generate` stops there, and exports name it as a stop string.",
            )
        special = chat.tokens & {
            each.content for each in self._tokenizer.added_tokens_decoder.values() if each.special
        }
        boundaries = self._ids.boundaries(chat.tokens, self._added.values())
        return _Template(chat, boundaries, re.compile("|".join(map(re.escape, sorted(special))) or "(?!)"))

    def _report_once(self, text: str, where: str = "") -> None:
        if text not in self._reported:
            self._reported.add(text)
            self._report(f"{where}: {text}" if where else text)

    @functools.cached_property
    def _own_stops(self) -> set[str]:
        """The tokens at which the model stops as it was published."""
        stated = stored_config(self._tokenizer, "generation_config.json").get("eos_token_id")
        ids = [self._tokenizer.eos_token_id, *listed_ids(stated)]
        return {self._added[index] for index in ids if index in self._added}

    @functools.cached_property
    def _eos(self) -> int:
        if self._tokenizer.eos_token_id is None:
            raise UserError(
                "The tokenizer has no end-of-text token. Set `eos_token` in tokenizer_config.json."
            )
        return self._tokenizer.eos_token_id

    @functools.cached_property
    def _markers(self) -> tuple[str, ...]:
        frame = self.chat_prompt(Chat(({"role": "user", "content": ""},), (), where="A trial chat"))
        return tuple(token for token in self._added.values() if token in frame)

    def _uses_template(self, pair: Pair) -> bool:
        # A prompt that opens with one of the template's own tokens has been through it already.
        return bool(self._sources) and not pair.prompt.startswith(self._markers)

    def _check_no_placeholder(self, encoded: Encoded, where: str) -> None:
        for sequence in encoded.sequences:
            is_held = np.isin(sequence.ids, list(self._placeholders))
            for start, end, _ in images_in(sequence):
                is_held[start:end] = False
            for held in sequence.ids[is_held].tolist():
                raise UserError(
                    f"{where}: {self._added[held]!r} stands for {self._placeholders[held]} in this model, and the "
                    "record has none for it. Remove the record, or that token."
                )

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def _closed(self, given: list[int], learned: list[int], text: str) -> list[Tokens]:
        """`text` is what `learned` spells. One that has been through a template ends in EOS and a line end."""
        ended = self._eos in learned and text.rstrip().endswith(self._tokenizer.eos_token)
        ids = np.array(given + learned + ([] if ended else [self._eos]), dtype=np.int32)
        return (
            [Tokens(ids, np.arange(len(ids)) >= max(len(given), 1))] if len(ids) > max(len(given), 1) else []
        )

    def _texts(self, texts: list[Text]) -> list[Encoded]:
        opened = map(self._opened, self._ids([each.text for each in texts]))
        return [
            Encoded(self._closed(self.opening, ids[len(self.opening) :], each.text), is_text=True)
            for ids, each in zip(opened, texts, strict=True)
        ]

    def _pairs(self, pairs: list[Pair]) -> list[Encoded]:
        prompts = list(map(_plain_prompt, pairs))
        answers = [pair.separator + pair.completion for pair in pairs]
        wholes = self._ids([prompt + answer for prompt, answer in zip(prompts, answers, strict=True)])
        encoded = []
        for given, whole, answer in zip(self._ids(prompts), wholes, answers, strict=True):
            # In use the model sees the prompt's own tokens, so no token may straddle the join.
            learned = whole[len(given) :] if whole[: len(given)] == given else self._ids.continuation(answer)
            encoded.append(Encoded(self._closed(self._opened(given), learned, answer)))
        return encoded

    def _segments(self, record: Segments) -> Encoded:
        """Each is tokenized as it is after the one before it."""
        ids: list[int] = []
        supervised: list[bool] = []
        before = ""
        for text, is_learned in (segment for segment in record.segments if segment[0]):
            alone, joined = self._ids([before, before + text])
            new = joined[len(alone) :] if joined[: len(alone)] == alone else self._ids.continuation(text)
            ids, before = ids + new, text
            supervised += [is_learned] * len(new)
        tokens = Tokens(np.array(ids, dtype=np.int32), np.array([False, *supervised[1:]]))
        return Encoded([tokens] if tokens.supervised.any() else [])

    def _preferences(self, pairs: list[Preference]) -> list[Encoded]:
        sides = [side for pair in pairs for side in (pair.chosen, pair.rejected)]
        encoded = self.encode_batch(sides) if sides else []
        return list(map(_paired, encoded[::2], encoded[1::2]))

    def _chats(self, chats: list[Chat]) -> list[Encoded]:
        pieces, encoded, texts = Pieces(self._ids), [], []
        for chat, images in zip(chats, self._images(chats), strict=True):
            with _naming(chat.where):
                template = self._template_for(chat)
                labelled, omitted = template.chat.label(
                    chat, functools.partial(self._report_once, where=chat.where)
                )
            fed = [message["content"] for message in chat.messages if message["role"] != "assistant"]
            encoded.append(
                Encoded(omitted_messages=omitted, quotes_special=any(map(template.special.search, fed)))
            )
            if images:
                images.check(self.chat_text(chat))
                labelled = list(map(images.expanded, labelled))
            for each in labelled:
                check_unicode(each.text, chat.where)
                texts.append((encoded[-1], each, pieces.add(each, template.boundaries), images))
        for record, each, starts, images in texts:
            sequences = pieces.sequences(each, starts)
            record.sequences += (
                [sequence_of(*s, images.placed(s.ids)) for s in sequences] if images else sequences
            )
        return encoded

    def _images(self, chats: list[Chat]) -> list[ChatImages | None]:
        if not (pictured := [chat for chat in chats if chat.images]):
            return [None] * len(chats)
        processor = self.image_processor(f"{pictured[0].where}: the record")
        known = processor.expanded(image for chat in pictured for image in chat.images)
        return [ChatImages(chat, processor, known) if chat.images else None for chat in chats]


@contextmanager
def _naming(where: str) -> Iterator[None]:
    """The template's errors do not know which record it was given."""
    try:
        yield
    except UserError as error:
        raise type(error)(f"{where}: {error}") from None


def _paired(chosen: Encoded, rejected: Encoded) -> Encoded:
    omitted = chosen.omitted_messages + rejected.omitted_messages
    if not (chosen.sequences and rejected.sequences):
        return Encoded(omitted_messages=omitted)
    if chosen.is_text:  # Their prompt is the tokens that both start with.
        (first,), (second,) = chosen.sequences, rejected.sequences
        prompt = shared_length(first.ids[:-1], second.ids[:-1])
        first.supervised[:prompt] = second.supervised[:prompt] = False
    quotes_special = chosen.quotes_special or rejected.quotes_special
    return Encoded(chosen.sequences, rejected.sequences, False, omitted, quotes_special)


def _plain_prompt(pair: Pair) -> str:
    return f"{pair.system}\n\n{pair.prompt}" if pair.system.strip() else pair.prompt
