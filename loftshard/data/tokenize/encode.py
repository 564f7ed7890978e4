"""Records as tokens, and which of those tokens are labels."""

import bisect
import functools
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from loftshard.base.console import note
from loftshard.base.errors import UserError
from loftshard.data.chat.dialect import TRIAL
from loftshard.data.chat.labels import ChatTemplate, Rendered
from loftshard.data.chat.render import TemplateRefusalError
from loftshard.data.chat.source import DEFAULT, TOOL_USE, templates_in_force
from loftshard.data.record import Chat, Pair, Preference, Record, Segments, Span, Text
from loftshard.data.schema.cells import check_unicode
from loftshard.data.settings import RecordSettings
from loftshard.data.tokenize.tokenizer import listed_ids, media_placeholders, stored_config

# Raise this with any change that gives a file other tokens, labels, counts or notes.
ENCODER_VERSION = 7


@dataclass(frozen=True)
class Encoded:
    """`supervised[i]` says whether `ids[i]` is a label. The first token never is: nothing predicts it.

    A record with nothing to learn has no tokens at all.
    """

    ids: list[int]
    supervised: list[bool]
    omitted_messages: int = 0  # those that the chat template does not print whole; the list of tools is one
    rejected_start: int = 0  # A preference pair is two sequences, and this is where the second starts.


class Encoder:
    def __init__(
        self, tokenizer: Any, settings: RecordSettings, report: Callable[[str], None] = note
    ) -> None:
        self._report = report
        self._warned: set[str] = set()
        self._tokenizer = tokenizer
        self._sources = templates_in_force(tokenizer, settings)
        self._arguments = settings.template_arguments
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
                if self._uses_template(record.prompt):
                    chats[index] = _as_chat(record)
                else:
                    pairs[index] = record
            elif isinstance(record, Chat) and record.learned:
                chats[index] = record
            elif isinstance(record, Segments):
                done[index] = self._by_pieces(record.segments)
            elif isinstance(record, Preference):
                preferences[index] = record
        done.update(zip(preferences, self._preferences(list(preferences.values())), strict=True))
        done.update(zip(texts, self._texts(list(texts.values())), strict=True))
        done.update(zip(pairs, self._pairs(list(pairs.values())), strict=True))
        done.update(zip(chats, self._chats(list(chats.values())), strict=True))
        for index in sorted(done) if self._placeholders else ():
            for held in self._placeholders.keys() & done[index].ids:
                raise UserError(
                    f"{records[index].where}: {self._added[held]!r} stands for {self._placeholders[held]} in this "
                    "model, and only text can be trained on. Remove the record, or that token."
                )
        return [done.get(index) or Encoded([], []) for index in range(len(records))]

    def encode_prompt(self, prompt: str | Pair | Chat) -> list[int]:
        """The tokens that stand before an answer in training. A chat ends where that answer starts."""
        record = Pair(prompt, "") if isinstance(prompt, str) else prompt
        if isinstance(record, Pair):
            text = _plain_prompt(record)
            check_unicode(text, record.where)
            if not self._uses_template(record.prompt):
                return self._opened(self._ids([text])[0]) or [self._eos]
            chat = _as_chat(record)
            record = replace(chat, messages=chat.messages[:-1], learned=())
        text = self._template_for(record).chat_prompt(record)
        check_unicode(text, record.where)
        return self._ids([text])[0]

    @property
    def has_template(self) -> bool:
        return bool(self._sources)

    def chat_text(self, chat: Chat) -> str:
        """The chat as the template prints it."""
        return self._template_for(chat).text(chat)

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
        stops = []
        for has_tools in (False, True) if self._sources else ():
            with suppress(TemplateRefusalError):  # It may insist on tools, or refuse them.
                if has_tools or DEFAULT in self._sources:
                    frame = self._template(has_tools).frame
                    stops += [frame.answer_ending.stop, frame.call_ending.stop]
        return stops

    def _stop_token(self, stop: str) -> list[int]:
        return [index for index in self._ids([stop])[0][-1:] if index in self._added]

    def _template_for(self, chat: Chat) -> ChatTemplate:
        if not self._sources:
            raise UserError(
                f"{chat.where}: this is a chat, but there is no chat template to write it with. "
                "Give one with `--chat-template FILE`, or prepare the model's instruction-tuned version."
            )
        try:
            return self._template(bool(chat.tools), chat.template_arguments)
        except TemplateRefusalError as error:
            raise TemplateRefusalError(f"{chat.where}{str(error).removeprefix(TRIAL)}") from None

    def _template(self, has_tools: bool = False, arguments: Mapping[str, Any] | None = None) -> ChatTemplate:
        return self._templates(has_tools, json.dumps(arguments, default=str) if arguments else "{}")

    def _make_template(self, has_tools: bool, own_arguments: str) -> ChatTemplate:
        name = TOOL_USE if has_tools and TOOL_USE in self._sources else DEFAULT  # as transformers chooses
        if name not in self._sources:
            raise TemplateRefusalError(
                f"{TRIAL}: the tokenizer has the chat templates {', '.join(self._sources)}, but no default. "
                "Give one with --chat-template FILE."
            )
        source, arguments = self._sources[name], self._arguments | json.loads(own_arguments)
        for unknown in (
            each for each in arguments if not any(each in text for text in self._sources.values())
        ):
            self._warn_once(
                unknown, f"Warning: the chat template has no argument `{unknown}`, so that changes nothing."
            )
        template = ChatTemplate(self._tokenizer, source, arguments, has_tools, self._own_stops)
        stop, header = template.frame.answer_ending.stop, template.frame.unserved_header
        if not stop:
            self._warn_once(
                "no stop",
                "Warning: the chat template has no end-of-turn token, or only one that also stands inside a turn, "
                "so the model cannot learn to stop.",
            )
        elif not self._stop_token(stop):
            self._warn_once(
                "spelled stop",
                f"Warning: the chat template ends a turn with {stop!r}, which is not a token of this "
                "tokenizer. `train generate` stops there, but other programs need it as a stop string. To spare "
                "them that, use a --chat-template that ends a turn with {{ eos_token }}.",
            )
        if header:
            self._warn_once(
                "no header",
                f"Warning: the chat template has no generation prompt. Answers are learned after {header!r}, which "
                "`train generate` adds to a prompt, and other programs do not.",
            )
        return template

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
        frame = self._template().prompt("")
        return tuple(token for token in self._added.values() if token in frame)

    def _uses_template(self, prompt: str) -> bool:
        # A prompt that opens with one of the template's own tokens has been through it already.
        return bool(self._sources) and not prompt.startswith(self._markers)

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return self._tokenized(texts)["input_ids"] if texts else []

    def _tokenized(self, texts: list[str]) -> Any:
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def _closed(self, given: list[int], learned: list[int], text: str) -> Encoded:
        """`text` is what `learned` spells. One that has been through a template ends in EOS and a line end."""
        ended = self._eos in learned and text.rstrip().endswith(self._tokenizer.eos_token)
        ids = given + learned + ([] if ended else [self._eos])
        first = max(len(given), 1)
        return Encoded(ids, [False] * first + [True] * (len(ids) - first))

    def _texts(self, texts: list[Text]) -> list[Encoded]:
        opened = map(self._opened, self._ids([each.text for each in texts]))
        return [
            self._closed(self.opening, ids[len(self.opening) :], each.text)
            for ids, each in zip(opened, texts, strict=True)
        ]

    def _pairs(self, pairs: list[Pair]) -> list[Encoded]:
        prompts = list(map(_plain_prompt, pairs))
        answers = [pair.separator + pair.completion for pair in pairs]
        wholes = self._ids([prompt + answer for prompt, answer in zip(prompts, answers, strict=True)])
        encoded = []
        for given, whole, answer in zip(self._ids(prompts), wholes, answers, strict=True):
            # In use the model sees the prompt's own tokens, so no token may straddle the join.
            learned = whole[len(given) :] if whole[: len(given)] == given else self._continuation(answer)
            encoded.append(self._closed(self._opened(given), learned, answer))
        return encoded

    def _preferences(self, pairs: list[Preference]) -> list[Encoded]:
        sides = [side for pair in pairs for side in (pair.chosen, pair.rejected)]
        encoded = self.encode_batch(sides) if sides else []
        return list(map(_joined, pairs, encoded[::2], encoded[1::2]))

    def _continuation(self, text: str) -> list[int]:
        """Tokens for `text` without the space that SentencePiece puts before the start of a text."""
        anchor, joined, alone = self._ids(["\0", "\0" + text, text])
        return joined[len(anchor) :] if joined[: len(anchor)] == anchor else alone

    def _chats(self, chats: list[Chat]) -> list[Encoded]:
        rendered = [self._template_for(chat).render(chat) for chat in chats]
        for chat, each in zip(chats, rendered, strict=True):
            for kind, text in each.notes.items():
                self._warn_once(kind, f"{chat.where}: {text}")
        if not (chats and self._tokenizer.is_fast):
            return [
                replace(self._by_pieces(_pieces(each)), omitted_messages=each.omitted) for each in rendered
            ]
        batch = self._tokenized([each.text for each in rendered])
        return list(map(self._labelled, rendered, batch["input_ids"], batch.encodings))

    def _warn_once(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            self._report(text)

    def _labelled(self, rendered: Rendered, ids: list[int], encoding: Any) -> Encoded:
        """Only the tokens at the spans' edges are looked up: listing every token's offsets is slow."""
        tokens, offsets = range(len(ids)), encoding.token_to_chars
        supervised, straddling = [False] * len(ids), []

        def ends(index: int) -> int:
            return offsets(index)[1]

        def overlapping(start: int, end: int) -> Span:
            first, last = (bisect.bisect_right(tokens, edge, key=ends) for edge in (start, end))
            while last < len(ids) and offsets(last)[0] < end:
                last += 1
            return first, last

        for start, end in rendered.spans:
            first, last = overlapping(start, end)
            if 0 < first < last and ends(first - 1) < start:
                if ids[first] not in self._added:
                    straddling.append((first, start))
                elif offsets(first)[0] < start:
                    first += 1  # A header token that strips the whitespace after it reaches into the answer.
            first = max(first, 1)
            supervised[first:last] = [True] * (last - first)
        for first, last in itertools.starmap(overlapping, rendered.holes):
            supervised[first:last] = [False] * (last - first)
        # A server tokenizes the prompt alone, so no token may hold both its end and the answer's start.
        for index, start in reversed(straddling):
            fed, written = rendered.text[ends(index - 1) : start], rendered.text[start : ends(index)]
            is_stripped = offsets(index)[0] >= start and not self._spelling(ids, index).startswith(fed)
            if not is_stripped and (index == tokens[-1] or ends(index + 1) != ends(index)):
                left, right = self._continuation(fed), self._continuation(written)
                ids[index : index + 1] = left + right
                supervised[index : index + 1] = [False] * len(left) + [supervised[index]] * len(right)
        return Encoded(ids, supervised, rendered.omitted)

    def _spelling(self, ids: list[int], index: int) -> str:
        """A token's text. Its offsets may leave out the space that it starts with."""
        before, through = (self._tokenizer.decode(ids[index - 1 : end]) for end in (index, index + 1))
        return through[len(before) :]

    def _by_pieces(self, pieces: Sequence[tuple[str, bool]]) -> Encoded:
        """For texts with no offsets. Each piece is tokenized as it is after the one before it."""
        ids: list[int] = []
        supervised: list[bool] = []
        before = ""
        for text, is_learned in (piece for piece in pieces if piece[0]):
            alone, joined = self._ids([before, before + text])
            new = joined[len(alone) :] if joined[: len(alone)] == alone else self._continuation(text)
            ids += new
            supervised += [is_learned] * len(new)
            before = text
        return Encoded(ids, [False, *supervised[1:]][: len(ids)])


def _joined(pair: Preference, chosen: Encoded, rejected: Encoded) -> Encoded:
    omitted = chosen.omitted_messages + rejected.omitted_messages
    if not (any(chosen.supervised) and any(rejected.supervised)):
        return Encoded([], [], omitted)
    prompt = 0
    if isinstance(pair.chosen, Text):
        both = zip(chosen.ids[:-1], rejected.ids[:-1], strict=False)
        prompt = sum(1 for _ in itertools.takewhile(lambda ids: ids[0] == ids[1], both))
    first, second = ([False] * prompt + each.supervised[prompt:] for each in (chosen, rejected))
    return Encoded(chosen.ids + rejected.ids, first + second, omitted, len(chosen.ids))


def _plain_prompt(pair: Pair) -> str:
    return f"{pair.system}\n\n{pair.prompt}" if pair.system.strip() else pair.prompt


def _as_chat(pair: Pair) -> Chat:
    turns = [("system", pair.system)] if pair.system.strip() else []
    turns += [("user", pair.prompt), ("assistant", pair.completion)]
    messages = tuple({"role": role, "content": text} for role, text in turns)
    return Chat(messages, (len(turns) - 1,), (), pair.where, pair.template_arguments)


def _pieces(rendered: Rendered) -> list[tuple[str, bool]]:
    learned = bytearray(len(rendered.text))
    for value, spans in ((b"\1", rendered.spans), (b"\0", rendered.holes)):
        for start, end in spans:
            learned[start:end] = value * (end - start)
    runs = re.finditer(rb"\x00+|\x01+", learned)
    return [(rendered.text[run.start() : run.end()], bool(learned[run.start()])) for run in runs]
