"""Records as tokens, and which of those tokens are labels."""

import bisect
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from prep.console import note
from prep.data.record import Chat, Pair, Record, Span, Text
from prep.data.schema.messages import check_unicode
from prep.data.settings import RecordSettings
from prep.data.tokenize.chat_template import ChatTemplate, Rendered
from prep.data.tokenize.tokenizer import chat_template_of
from prep.errors import UserError


@dataclass(frozen=True)
class Encoded:
    """`supervised[i]` says whether `ids[i]` is a label. The first token never is: nothing predicts it.

    A record with nothing to learn has no tokens at all.
    """

    ids: list[int]
    supervised: list[bool]
    omitted_messages: int = 0  # those that the chat template does not print whole; the list of tools is one


class Encoder:
    def __init__(
        self, tokenizer: Any, settings: RecordSettings, report: Callable[[str], None] = note
    ) -> None:
        self._report = report
        self._warned: set[str] = set()
        self._tokenizer = tokenizer
        self._template_text = chat_template_of(tokenizer, settings)
        self._added = {index: token for token, index in tokenizer.get_added_vocab().items() if token.strip()}
        bare, dressed = self._ids(["a"])[0], tokenizer("a")["input_ids"]
        # What the tokenizer itself puts before a text: BOS for Llama, nothing for GPT-2 and Qwen.
        self.opening: list[int] = dressed[: dressed.index(bare[0])] if bare and bare[0] in dressed else []

    def encode(self, record: Record) -> Encoded:
        return self.encode_batch([record])[0]

    def encode_batch(self, records: Sequence[Record]) -> list[Encoded]:
        texts: dict[int, Text] = {}
        pairs: dict[int, Pair] = {}
        chats: dict[int, Chat] = {}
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
        done = dict(zip(texts, self._texts(list(texts.values())), strict=True))
        done.update(zip(pairs, self._pairs(list(pairs.values())), strict=True))
        done.update(zip(chats, self._chats(list(chats.values())), strict=True))
        return [done.get(index) or Encoded([], []) for index in range(len(records))]

    def encode_prompt(self, text: str) -> list[int]:
        """The tokens that stand before the first label when `text` is a prompt in training."""
        check_unicode(text, "the prompt")
        if self._uses_template(text):
            return self._ids([self._template.prompt(text)])[0]
        return self._opened(self._ids([text])[0]) or [self._eos]

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end an answer: EOS, and the template's end-of-turn token."""
        ending = self._ending_token(self._template) if self._template_text else []
        return list(dict.fromkeys([self._eos, *ending]))

    @property
    def stop_text(self) -> str:
        """The template's end of turn, if the tokenizer has no token for it and spells it out."""
        spelled = self._template_text and not self._ending_token(self._template)
        return self._template.end_of_turn if spelled else ""

    def _ending_token(self, template: ChatTemplate) -> list[int]:
        return [index for index in self._ids([template.end_of_turn])[0][-1:] if index in self._added]

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        assert self._template_text is not None
        template = ChatTemplate(self._tokenizer, self._template_text)
        if not template.end_of_turn:
            self._report(
                "Warning: the chat template has no end-of-turn token, so the model cannot learn to stop."
            )
        elif not self._ending_token(template):
            self._report(
                f"Warning: the chat template ends a turn with {template.end_of_turn!r}, which is not a token of this "
                "tokenizer. `train generate` stops there, but other programs need it as a stop string. To spare "
                "them that, use a --chat-template that ends a turn with {{ eos_token }}."
            )
        return template

    @functools.cached_property
    def _eos(self) -> int:
        if self._tokenizer.eos_token_id is None:
            raise UserError(
                "The tokenizer has no end-of-text token. Set `eos_token` in tokenizer_config.json."
            )
        return self._tokenizer.eos_token_id

    @functools.cached_property
    def _markers(self) -> tuple[str, ...]:
        frame = self._template.prompt("")
        return tuple(token for token in self._added.values() if token in frame)

    def _uses_template(self, prompt: str) -> bool:
        # A prompt that opens with one of the template's own tokens has been through it already.
        return self._template_text is not None and not prompt.startswith(self._markers)

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return self._tokenized(texts)["input_ids"] if texts else []

    def _tokenized(self, texts: list[str], **options: bool) -> Any:
        return self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **options
        )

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
        prompts = [
            f"{pair.system}\n\n{pair.prompt}" if pair.system.strip() else pair.prompt for pair in pairs
        ]
        answers = [pair.separator + pair.completion for pair in pairs]
        wholes = self._ids([prompt + answer for prompt, answer in zip(prompts, answers, strict=True)])
        encoded = []
        for given, whole, answer in zip(self._ids(prompts), wholes, answers, strict=True):
            # In use the model sees the prompt's own tokens, so no token may straddle the join.
            learned = whole[len(given) :] if whole[: len(given)] == given else self._continuation(answer)
            encoded.append(self._closed(self._opened(given), learned, answer))
        return encoded

    def _continuation(self, text: str) -> list[int]:
        """Tokens for `text` without the space that SentencePiece puts before the start of a text."""
        anchor, joined, alone = self._ids(["\0", "\0" + text, text])
        return joined[len(anchor) :] if joined[: len(anchor)] == anchor else alone

    def _chats(self, chats: list[Chat]) -> list[Encoded]:
        if not chats:
            return []
        if self._template_text is None:
            raise UserError(
                f"{chats[0].where}: this is a chat, but there is no chat template to write it with. "
                "Give one with `--chat-template FILE`, or prepare the model's instruction-tuned version."
            )
        rendered = [self._template.render(chat) for chat in chats]
        for chat, each in zip(chats, rendered, strict=True):
            # Earlier turns may lose their reasoning by design, and are only counted.
            if chat.learned[-1] in each.omissions.messages:
                self._warn_once(chat, "part of the last answer, such as its reasoning or a tool call")
            if each.omissions.tools:
                self._warn_once(chat, "the list of tools")
        if not self._tokenizer.is_fast:
            return [self._labelled_by_prefix(each) for each in rendered]
        batch = self._tokenized([each.text for each in rendered], return_offsets_mapping=True)
        return list(map(self._labelled, rendered, batch["input_ids"], batch["offset_mapping"]))

    def _warn_once(self, chat: Chat, lost: str) -> None:
        if lost not in self._warned:
            self._warned.add(lost)
            self._report(
                f"{chat.where}: the chat template leaves out {lost}, here and in any record like it. "
                "To keep that, use another --chat-template."
            )

    def _labelled(self, rendered: Rendered, ids: list[int], offsets: list[Span]) -> Encoded:
        ends = [end for _, end in offsets]
        tokens = []
        for start, end in rendered.spans:
            first, last = bisect.bisect_right(ends, start), bisect.bisect_right(ends, end)
            # A header token that strips the whitespace after it (Phi-3's) can reach into the answer.
            if first < last and ids[first] in self._added and offsets[first][0] < start:
                first += 1
            # An end-of-turn token that does so reaches out of it.
            if last < len(ids) and offsets[last][0] < end:
                last += 1
            tokens.append((first, last))
        return _with_labels(ids, tokens, rendered)

    def _labelled_by_prefix(self, rendered: Rendered) -> Encoded:
        """For tokenizers that give no offsets."""
        text = rendered.text
        ids, *prefixes = self._ids([text, *(text[:edge] for span in rendered.spans for edge in span)])
        edges = [_shared_length(ids, prefix) for prefix in prefixes]
        return _with_labels(ids, list(zip(edges[::2], edges[1::2], strict=True)), rendered)


def _as_chat(pair: Pair) -> Chat:
    turns = [("system", pair.system)] if pair.system.strip() else []
    turns += [("user", pair.prompt), ("assistant", pair.completion)]
    return Chat(
        tuple({"role": role, "content": text} for role, text in turns), (len(turns) - 1,), (), pair.where
    )


def _shared_length(first: list[int], second: list[int]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _with_labels(ids: list[int], spans: list[Span], rendered: Rendered) -> Encoded:
    supervised = [False] * len(ids)
    for first, last in spans:
        first = max(first, 1)
        supervised[first:last] = [True] * (last - first)
    return Encoded(ids, supervised, len(rendered.omissions))
