"""A chat's labelled texts as sequences of tokens, in which each answer follows just the tokens of its prompt.

A tokenizer splits a text at its added tokens before anything else. So a text is cut at the template's tokens, and
each distinct piece is tokenized once, however many of a chat's sequences repeat it.
"""

import bisect
import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from loftshard.data.chat.labels import Labelled
from loftshard.data.record import Span, Tokens


class Speller:
    """A tokenizer that adds nothing of its own to a text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._is_stock = type(tokenizer).__module__.startswith("transformers.")
        (self._before,) = self(["\0"])

    def __call__(self, texts: list[str]) -> list[list[int]]:
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if self._is_stock and backend and not (backend.truncation or backend.padding):
            # transformers would have it compute offsets too, which takes a quarter of the time.
            return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self._tokenizer(texts, **options)["input_ids"] if texts else []

    def continuation(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before the start of a text."""
        (joined,) = self(["\0" + text])
        return joined[len(self._before) :] if joined[: len(self._before)] == self._before else self([text])[0]

    def boundaries(self, tokens: Collection[str], added: Collection[str]) -> re.Pattern[str]:
        """Finds those of `tokens` before which a text can be cut with no change to its ids."""

        def is_boundary(token: str) -> bool:
            for before, after in (("a ", " b"), ("a", "b"), ("a\n", "\nb")):
                left, right, whole = self([before, token + after, before + token + after])
                if left + right != whole:
                    return False
            return len(self([token])[0]) == 1 and not any(
                token in other and token != other for other in added
            )

        return re.compile("|".join(map(re.escape, filter(is_boundary, sorted(tokens)))) or "(?!)")


class Pieces:
    """The texts of a batch of chats. `add` them all first, so that the tokenizer gets their pieces in one call."""

    def __init__(self, speller: Speller) -> None:
        self._speller = speller
        self._ids: dict[str, list[int]] = {"": []}
        self._continuations: dict[str, list[int]] = {}
        self._wanted: set[str] = set()

    def add(self, labelled: Labelled, boundaries: re.Pattern[str]) -> list[int]:
        """Returns where the text's pieces start."""
        text, starts = labelled.text, [0, *[match.start() for match in boundaries.finditer(labelled.text, 1)]]
        self._wanted.update([text[start:end] for start, end in itertools.pairwise([*starts, len(text)])])
        for edge in itertools.chain(*labelled.spans, *labelled.holes):
            self._wanted.add(text[starts[bisect.bisect_right(starts, edge) - 1] : edge])
        return starts

    def sequences(self, labelled: Labelled, starts: list[int]) -> list[Tokens]:
        """Usually one. But a server tokenizes a prompt alone, so no token may hold its end and the answer's start.

        Such a token is split. Later prompts have it whole, so their answers go in another sequence.
        """
        if self._wanted:
            texts = list(self._wanted - self._ids.keys())
            self._ids.update(zip(texts, self._speller(texts), strict=True))
            self._wanted = set()
        whole, sequences = _Spelled(self, labelled.text, starts), []
        ranges: list[Span] = []
        for start, end in labelled.spans:
            (first, starts_clean), (last, ends_clean) = whole.token_at(start), whole.token_at(end)
            if starts_clean and ends_clean:
                ranges.append((first, last))
                continue
            length = len(labelled.text) if ends_clean and end == labelled.spans[-1][1] else end
            own = sorted({*starts[: bisect.bisect_left(starts, length)], *([] if starts_clean else [start])})
            split = _Spelled(self, labelled.text[:length], own, None if starts_clean else start)
            ranges.append((split.token_at(start)[0], split.token_at(end)[0]))
            sequences.append(split.tokens(ranges, [hole for hole in labelled.holes if hole[0] < end]))
            ranges = []
        sequences += [whole.tokens(ranges, labelled.holes)] if ranges else []
        return [each for each in sequences if each.supervised.any()]

    def ids(self, text: str, goes_on: bool) -> list[int]:
        known = self._continuations if goes_on else self._ids
        if text not in known:
            known[text] = self._speller.continuation(text) if goes_on else self._speller([text])[0]
        return known[text]


class _Spelled:
    """One text, in pieces. The one at `split` starts with no token of the template, and goes on from the last."""

    def __init__(self, pieces: Pieces, text: str, starts: list[int], split: int | None = None) -> None:
        self._pieces, self._text, self._starts, self._split = pieces, text, starts, split
        edges = itertools.pairwise([*starts, len(text)])
        self._ids = [pieces.ids(text[start:end], start == split) for start, end in edges]
        self._firsts = [0, *itertools.accumulate(map(len, self._ids))]

    def token_at(self, position: int) -> tuple[int, bool]:
        """How many tokens lie before a character, and whether the text up to it has just those."""
        piece = bisect.bisect_right(self._starts, position) - 1
        start, ids = self._starts[piece], self._ids[piece]
        before = self._pieces.ids(self._text[start:position], start == self._split)
        if before == ids[: len(before)]:
            return self._firsts[piece] + len(before), True
        return self._firsts[piece] + shared_length(before, ids), False

    def tokens(self, ranges: Sequence[Span], holes: Sequence[Span]) -> Tokens:
        ids = np.fromiter(itertools.chain.from_iterable(self._ids), np.int32, self._firsts[-1])
        supervised = np.zeros(len(ids), dtype=bool)
        for first, last in ranges:
            supervised[max(first, 1) : last] = True
        for start, end in holes:  # A token that holds any marked character is no label.
            last, is_clean = self.token_at(end)
            supervised[self.token_at(start)[0] : last + (not is_clean)] = False
        return Tokens(ids, supervised)


def shared_length(first: Any, second: Any) -> int:
    """How many ids two sequences start with."""
    length = min(len(first), len(second))
    differing = np.flatnonzero(np.asarray(first[:length]) != np.asarray(second[:length]))
    return int(differing[0]) if len(differing) else length
