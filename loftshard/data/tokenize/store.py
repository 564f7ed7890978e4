"""Tokenized examples on disk.

tokens.bin   little-endian uint32, example after example; the top bit marks a label. A preference pair is one
             example of two sequences, and the next bit marks the first token of the rejected one
index.bin    two little-endian uint32 per example: its length and its number of labels
counts.json  the counts and the reader's notes, and one checksum over them and both files
"""

import dataclasses
import hashlib
import json
import os
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from loftshard.base.errors import UserError
from loftshard.data.tokenize.counts import Counts
from loftshard.data.tokenize.encode import Encoded
from loftshard.format.safetensors_io import file_sha256

_WORD = np.dtype("<u4")
_LABEL_BIT = np.uint32(1 << 31)
_REJECTED_BIT = np.uint32(1 << 30)
_SCAN_TOKENS = 1 << 18


def write_examples(folder: Path, examples: Iterable[Encoded]) -> None:
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "index.bin").open("wb") as index:
        for example in examples:
            words = np.array(example.ids, dtype=_WORD)
            marks = bytes(example.supervised)
            words[np.frombuffer(marks, dtype=bool)] |= _LABEL_BIT
            if example.rejected_start:
                words[example.rejected_start] |= _REJECTED_BIT
            tokens.write(words.tobytes())
            index.write(np.array([len(words), marks.count(1)], dtype=_WORD).tobytes())


def write_counts(folder: Path, counts: Counts, notes: list[str]) -> None:
    """Called after `write_examples`, whose files the checksum covers."""
    checksum = _checksum(_fingerprint(folder), counts, notes)
    stored = {"counts": dataclasses.asdict(counts), "notes": notes, "checksum": checksum}
    (folder / "counts.json").write_text(json.dumps(stored))


def open_store(folder: Path) -> "TokenizedData | None":
    """The stored examples, or None if they are missing or damaged."""
    try:
        stored = json.loads((folder / "counts.json").read_bytes())
        counts, fingerprint = Counts(**stored["counts"]), _fingerprint(folder)
        if stored["checksum"] == _checksum(fingerprint, counts, stored["notes"]):
            return TokenizedData(folder, counts, fingerprint, stored["notes"])
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def _fingerprint(folder: Path) -> str:
    digests = file_sha256(folder / "tokens.bin") + file_sha256(folder / "index.bin")
    return hashlib.sha256(digests.encode()).hexdigest()


def _checksum(fingerprint: str, counts: Counts, notes: list[str]) -> str:
    return hashlib.sha256(
        f"{fingerprint}{dataclasses.astuple(counts)}{json.dumps(notes)}".encode()
    ).hexdigest()


class TokenizedData:
    """Examples by index. `fingerprint` hashes the tokens and labels, and nothing about the source file.

    Tokens are read with `pread` and not mapped: mapped pages would count as the process's memory until
    it held the whole file. The file stays open, so a run outlives the deletion of its cache.
    """

    def __init__(self, folder: Path, counts: Counts, fingerprint: str, notes: list[str]) -> None:
        self.counts = counts
        self.notes = notes  # what the reader skipped or doubted
        self.fingerprint = fingerprint
        index = np.fromfile(folder / "index.bin", dtype=_WORD).reshape(-1, 2)
        self.lengths: np.ndarray = index[:, 0]
        self.label_counts: np.ndarray = index[:, 1]
        self._ends = np.cumsum(self.lengths, dtype=np.int64)
        self._descriptor = os.open(folder / "tokens.bin", os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return len(self.lengths)

    def description(self, title: str) -> str:
        return "\n".join([f"{title}: {self.counts.summary()}.", *self.notes])

    def example(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The token ids (int64), and whether each is a label."""
        return _decoded(self._words(index))

    def sequences(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """What the model reads of an example: the example itself, or a pair's chosen and rejected sequence."""
        words = self._words(index)
        return list(map(_decoded, np.split(words, np.flatnonzero(words & _REJECTED_BIT))))

    @property
    def max_token_id(self) -> int:
        return max(int(ids.max()) for ids, _ in self._scan())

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

    def _scan(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, self.counts.tokens, _SCAN_TOKENS):
            yield _decoded(self._read(start, min(_SCAN_TOKENS, self.counts.tokens - start)))

    def _words(self, index: int) -> np.ndarray:
        length = int(self.lengths[index])
        return self._read(int(self._ends[index]) - length, length)

    def _read(self, start: int, length: int) -> np.ndarray:
        raw = os.pread(self._descriptor, length * _WORD.itemsize, start * _WORD.itemsize)
        if len(raw) != length * _WORD.itemsize:
            raise UserError("The token cache was truncated while in use. Run again, and it will be rebuilt.")
        return np.frombuffer(raw, dtype=_WORD)


def _decoded(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (words & ~(_LABEL_BIT | _REJECTED_BIT)).astype(np.int64), words >= _LABEL_BIT
