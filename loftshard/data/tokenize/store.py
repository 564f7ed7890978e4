"""Tokenized examples on disk. An example is a record's sequences, which training never parts.

tokens.bin   little-endian uint32, example after example. The top bit marks a label. The next marks the first token
             of a preference pair's rejected side. A word with the third is no token: it starts another sequence,
             and says how many tokens that shares with the start of the one before, which are not stored again
index.bin    two uint32 per example: the tokens and the labels in all its sequences
layout.bin   four uint32 per example: its words, its sequences, the --seq-len that it needs, and 1 for plain text
counts.json  the counts, the reader's notes, what the tokenizer opens a text with, and one checksum over all of it

loftshard/data/images/store.py has the files for images.

The fingerprint by which a run knows its data covers the first two files. Stored runs depend on their bytes.
"""

import dataclasses
import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from loftshard.data.held_file import HeldFile
from loftshard.data.images.store import INDEX_NAME, KEYS_NAME, LINES_NAME, ImageWriter, StoredImages
from loftshard.data.mixing import Mix
from loftshard.data.record import Tokens, images_in, sequence_of
from loftshard.data.tokenize.counts import OF_EXAMPLES, Counts
from loftshard.data.tokenize.encode import Encoded
from loftshard.data.tokenize.pieces import shared_length
from loftshard.format.safetensors_io import file_sha256

_WORD = np.dtype("<u4")
_LABEL_BIT, _REJECTED_BIT, _SEQUENCE_BIT = (np.uint32(1 << bit) for bit in (31, 30, 29))
_VALUE = np.uint32((1 << 29) - 1)
_SCAN_WORDS = 1 << 18


def write_examples(folder: Path, examples: Iterable[Encoded]) -> Counter[str]:
    """Returns those of the `Counts` that describe what was written."""
    tally: Counter[str] = Counter()
    with ExitStack() as files:
        tokens, index, layout = (
            files.enter_context(_private(folder / f"{name}.bin")) for name in ("tokens", "index", "layout")
        )
        images: ImageWriter | None = None
        for example in examples:
            words, sequences = _words(example.sequences), example.sequences + example.rejected
            lengths = [len(ids) for ids, _ in sequences]
            needed, labels = max(lengths), sum(int(np.count_nonzero(each.supervised)) for each in sequences)
            if example.rejected:
                rejected, middle = _words(example.rejected), len(example.sequences)
                rejected[0] |= _REJECTED_BIT
                words, needed = (
                    np.concatenate([words, rejected]),
                    max(sum(lengths[:middle]), sum(lengths[middle:])),
                )
                tally["pairs"] += 1
            if any(map(images_in, sequences)):
                images = images or ImageWriter(lambda name: files.enter_context(_private(folder / name)))
                tally["images"] += images.write(tally["examples"], sequences)
            tokens.write(words.tobytes())
            index.write(np.array([sum(lengths), labels], dtype=_WORD).tobytes())
            layout.write(
                np.array([len(words), len(sequences), needed, example.is_text], dtype=_WORD).tobytes()
            )
            tally["examples"] += 1
            tally["tokens"] += sum(lengths)
            tally["supervised_tokens"] += labels
            tally["split_chats"] += len(example.sequences) > 1 or len(example.rejected) > 1
            tally["longest_record"] = max(tally["longest_record"], needed)
    return tally


def _words(sequences: Sequence[Tokens]) -> np.ndarray:
    parts = []
    for number, (ids, supervised) in enumerate(sequences):
        shared = shared_length(sequences[number - 1].ids, ids[: supervised.argmax()]) if number else 0
        if number:
            parts.append(np.array([_SEQUENCE_BIT | shared], dtype=_WORD))
        parts.append(ids[shared:].astype(_WORD) | supervised[shared:] * _LABEL_BIT)
    return np.concatenate(parts, dtype=_WORD) if parts[1:] else parts[0]


def write_counts(folder: Path, counts: Counts, notes: Sequence[str], opening: Sequence[int]) -> None:
    """Called after `write_examples`, whose files the checksum covers."""
    stored = {"counts": dataclasses.asdict(counts), "notes": notes, "opening": opening}
    with _private(folder / "counts.json") as file:
        file.write(
            json.dumps(stored | {"checksum": _checksum(folder, _fingerprint(folder), stored)}).encode()
        )


def _private(path: Path) -> IO[bytes]:
    """Tokens give the data away."""
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))


def open_store(folder: Path) -> "TokenizedData | None":
    """The stored examples, or None if they are missing or damaged."""
    try:
        stored, fingerprint = json.loads((folder / "counts.json").read_bytes()), _fingerprint(folder)
        if stored.pop("checksum") == _checksum(folder, fingerprint, stored):
            return TokenizedData(
                folder, Counts(**stored["counts"]), fingerprint, stored["notes"], stored["opening"]
            )
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    return None


def _fingerprint(folder: Path) -> str:
    digests = file_sha256(folder / "tokens.bin") + file_sha256(folder / "index.bin")
    digests += _digest_if_there(folder / KEYS_NAME)
    return hashlib.sha256(digests.encode()).hexdigest()


def _checksum(folder: Path, fingerprint: str, stored: dict[str, Any]) -> str:
    images = _digest_if_there(folder / LINES_NAME) + _digest_if_there(folder / INDEX_NAME)
    return hashlib.sha256(
        f"{fingerprint}{file_sha256(folder / 'layout.bin')}{images}{json.dumps(stored)}".encode()
    ).hexdigest()


def _digest_if_there(path: Path) -> str:
    return file_sha256(path) if path.exists() else ""


class TokenizedData:
    """Examples by index. `fingerprint` hashes the tokens, labels and images, and nothing about the source file."""

    mix: Mix | None = (
        None  # With one, an epoch may take only some examples, and `counts` are the first epoch's.
    )

    def __init__(
        self, folder: Path, counts: Counts, fingerprint: str, notes: list[str], opening: list[int]
    ) -> None:
        self.counts = counts
        self.notes = notes  # what the reader skipped or doubted
        self.fingerprint = fingerprint
        self.opening = opening
        index = np.fromfile(folder / "index.bin", dtype=_WORD).reshape(-1, 2)
        layout = np.fromfile(folder / "layout.bin", dtype=_WORD).reshape(-1, 4)
        # Each has one number for each example.
        self.lengths: np.ndarray = index[:, 0]  # of all its sequences together
        self.label_counts: np.ndarray = index[:, 1]
        self.sequence_counts: np.ndarray = layout[:, 1]
        self.needed_lengths: np.ndarray = layout[:, 2]  # the least --seq-len that leaves it whole
        self.is_text: np.ndarray = layout[:, 3] > 0  # plain text, which a shorter length only splits
        self._edges = np.concatenate([[0], np.cumsum(layout[:, 0], dtype=np.int64)])
        self._images = StoredImages(folder) if counts.images else None
        self._tokens = HeldFile(folder / "tokens.bin")

    def __len__(self) -> int:
        return len(self.lengths)

    def epoch(self, number: int) -> np.ndarray:
        """The example in each of its slots. Every epoch has as many."""
        return self.mix.epoch(number) if self.mix else np.arange(len(self))

    @property
    def slot_lengths(self) -> np.ndarray:
        """Of the longest example that each slot ever gets."""
        return self.lengths[self.mix.longest()] if self.mix else self.lengths

    def _weigh(self, mix: Mix) -> None:
        """`counts` and `fingerprint` are those of all the examples until then."""
        self.mix, first, counts = mix, mix.epoch(0), self.counts
        self.fingerprint = hashlib.sha256(
            self.fingerprint.encode() + first.astype("<i8").tobytes()
        ).hexdigest()
        about = {name: -(-getattr(counts, name) * len(first) // max(len(self), 1)) for name in OF_EXAMPLES}
        tokens, labels = int(self.lengths[first].sum()), int(self.label_counts[first].sum())
        self.counts = dataclasses.replace(counts, **about, tokens=tokens, supervised_tokens=labels)

    def description(self, title: str) -> str:
        return "\n".join([f"{title}: {self.counts.summary()}.", *self.notes])

    def example(self, index: int) -> Encoded:
        words = self._read(int(self._edges[index]), int(self._edges[index + 1]))
        sides = (
            np.split(words, np.flatnonzero(words & _REJECTED_BIT))
            if self.counts.pairs
            else [words, words[:0]]
        )
        chosen, rejected = _sequences(sides[0]), _sequences(sides[1])
        if self._images and (images := self._images.of(index)):
            both = [sequence_of(*each, own) for each, own in zip(chosen + rejected, images, strict=True)]
            chosen, rejected = both[: len(chosen)], both[len(chosen) :]
        return Encoded(chosen, rejected, bool(self.is_text[index]))

    def sequences(self, index: int) -> list[Tokens]:
        """All that the model reads of an example. Of a preference pair, the chosen side comes first."""
        example = self.example(index)
        return example.sequences + example.rejected

    @property
    def max_token_id(self) -> int:
        return max(int(ids.max(initial=0)) for ids, _ in self._scan())

    def supervised_token_ids(self) -> list[int]:
        """The distinct ids that are labels, in order."""
        seen: set[int] = set()
        for ids, supervised in self._scan():
            seen.update(np.flatnonzero(np.bincount(ids[supervised])).tolist())
        return sorted(seen)

    def ids_among(self, wanted: Iterable[int]) -> list[int]:
        """Those of `wanted` that occur, as labels or not, in order."""
        absent = candidates = np.array(sorted(wanted), dtype=np.int64)
        for ids, _ in self._scan() if len(absent) else ():
            absent = absent[~np.isin(absent, ids)]
        return np.setdiff1d(candidates, absent).tolist()

    def _scan(self) -> Iterator[Tokens]:
        for start in range(0, total := int(self._edges[-1]), _SCAN_WORDS):
            words = self._read(start, min(start + _SCAN_WORDS, total))
            yield _decoded(words[words & _SEQUENCE_BIT == 0])

    def _read(self, start: int, end: int) -> np.ndarray:
        raw = self._tokens.read(start * _WORD.itemsize, (end - start) * _WORD.itemsize)
        return np.frombuffer(raw, dtype=_WORD)


def _sequences(words: np.ndarray) -> list[Tokens]:
    first, *others = np.split(words, np.flatnonzero(words & _SEQUENCE_BIT))
    sequences = [_decoded(first)] if len(first) else []
    for each in others:
        shared, (ids, supervised) = sequences[-1].ids[: each[0] & _VALUE], _decoded(each[1:])
        sequences.append(Tokens(np.concatenate([shared, ids]), np.pad(supervised, (len(shared), 0))))
    return sequences


def _decoded(words: np.ndarray) -> Tokens:
    return Tokens((words & _VALUE).astype(np.int64), words >= _LABEL_BIT)
