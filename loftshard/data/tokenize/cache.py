"""Tokenize a data source once, into a cache that every rank and every later run shares.

A source is tokenized whole, whatever the sequence length. Where a length cuts or splits some of it, a second entry is
made from the first. Only the user can read an entry. One that has not been used for a month is removed.
"""

import hashlib
import importlib.metadata
import json
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from loftshard.base.atomic import atomic_folder, lock
from loftshard.base.cache import cache_folder
from loftshard.base.console import Progress
from loftshard.base.errors import UserError, explain_os_errors
from loftshard.base.options import options_of
from loftshard.data.chat.source import given_template
from loftshard.data.locate import DataSource, locate_data
from loftshard.data.read import read_records
from loftshard.data.record import (
    REASONING,
    Chat,
    Pair,
    Preference,
    Record,
    Segments,
    Text,
    Unlearned,
    record_images,
)
from loftshard.data.settings import NO_TEMPLATE, DataSettings, RecordSettings
from loftshard.data.split import Split, Unseen
from loftshard.data.tokenize.counts import Counts
from loftshard.data.tokenize.encode import ENCODER_VERSION, Encoded, Encoder
from loftshard.data.tokenize.store import TokenizedData, open_store, write_counts, write_examples
from loftshard.data.tokenize.tokenizer import load_tokenizer, takes_images
from loftshard.data.tokenize.truncate import has_identical_sides, truncated
from loftshard.format.safetensors_io import file_sha256
from loftshard.hf.hub import has_vocabulary, model_files_in

_SOURCE_MARK = "\0"
_BATCH_RECORDS = 256
_BATCH_CHARACTERS = 250_000
_IMAGE_BYTES_PER_CHARACTER = 256  # so that a batch holds about 64 MB of images
_UNUSED_SECONDS = 30 * 24 * 3600
# An entry, or the work folder of one. The cache's folder is the user's choice, and may hold other things.
_ENTRY = re.compile(r"\.?([0-9a-f]{32})(\.partial)?")


def tokenize(source: str, tokenizer_folder: Path, settings: DataSettings) -> TokenizedData:
    return TokenCache(tokenizer_folder, settings).examples(source, settings.seq_len)


class TokenCache:
    """For one tokenizer and one way of reading records. Of several processes that ask at once, one does the work."""

    def __init__(self, tokenizer_folder: Path, settings: DataSettings) -> None:
        self._tokenizer_folder, self._settings = tokenizer_folder, settings
        self._folder, self._is_prepared = cache_folder() / "tokens", False
        self._stamps: dict[str, str] = {}

    def examples(
        self, source: str, seq_len: int | None, split: Split | Unseen | None = None, held_out: bool = False
    ) -> TokenizedData:
        """Those of `source`, or of one side of a `split`, which may have none. With no `seq_len`, all are whole."""
        located = locate_data(str(source))
        identity = located.identity()
        key = [self._key, identity, *([split.identity, held_out] if split else [])]
        # An entry under that key is of data with no image file. That is not read again, unless its files have come.
        if takes_images(self._tokenizer_folder) and (
            not os.path.isdir(self._entry_folder(key)) or any(self._image_stamps(located, limit=1))
        ):
            key += self._image_files(split.sources if split else [str(source)])

        def read(report: Callable[[str], None]) -> Iterator[Record]:
            records = read_records(located, self._settings, report)
            return split.side(records, held_out) if split else records

        try:
            data = whole = self._entry(key, lambda folder: self._build(folder, located, identity, read))
            if seq_len and whole.counts.longest_record > seq_len:
                data = self._entry([*key, seq_len], lambda folder: _fit(folder, whole, seq_len))
        except OSError as error:
            raise UserError(
                f"The tokens of {source} cannot be cached in {cache_folder()}: {error.strerror or error}. "
                "Set LOFTSHARD_CACHE to a writable folder with free space."
            ) from error
        data.counts = replace(data.counts, seq_len=seq_len or 0)
        data.notes = [note.replace(_SOURCE_MARK, located.location, 1) for note in data.notes]
        if not (split and (held_out or not data.counts.records)):
            self._check_usable(source, data)
        return data

    def _entry(self, key: list[Any], build: Callable[[Path], None]) -> TokenizedData:
        folder = self._entry_folder(key)
        if (data := open_store(folder)) is None:
            self._prepare()
            with lock(folder.with_suffix(".lock")):
                if (data := open_store(folder)) is None:
                    shutil.rmtree(folder, ignore_errors=True)  # Under the lock, one that is there is damaged.
                    with atomic_folder(folder) as partial:
                        partial.chmod(0o700)
                        build(partial)
                    data = open_store(folder)
        if data is None:
            raise OSError("what was written cannot be read back")
        mark_used(folder)
        return data

    def _entry_folder(self, key: list[Any]) -> Path:
        return self._folder / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]

    def _image_files(self, sources: Sequence[str]) -> list[str]:
        """For each source that names image files, a hash that changes whenever one of those may have."""
        for name in sources:
            if name not in self._stamps:
                digest, found = hashlib.sha256(), False
                for stamp in self._image_stamps(locate_data(name)):
                    digest.update(json.dumps(stamp).encode())
                    found = True
                self._stamps[name] = digest.hexdigest() if found else ""
        return [self._stamps[name] for name in sources if self._stamps[name]]

    def _image_stamps(self, source: DataSource, limit: int | None = None) -> Iterator[Any]:
        """Of the image files that its first `limit` records name."""
        if source.kind != "hub":
            for record in islice(read_records(source, self._settings, lambda _: None, to_learn=False), limit):
                yield from filter(None, (image.stamp() for image in record_images(record)))

    def _prepare(self) -> None:
        if not self._is_prepared:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            with suppress(OSError):  # It may hold entries that anyone can read, or be another user's.
                self._folder.chmod(0o700)
            remove_unused(self._folder)
            self._is_prepared = True

    @cached_property
    @explain_os_errors()
    def _key(self) -> list[Any]:
        folder, settings = self._tokenizer_folder, self._settings
        if not has_vocabulary(names := model_files_in(folder)):
            raise UserError(
                f"{folder} holds no tokenizer. Give the folder that `prep pack` wrote, from a source model that has "
                "its tokenizer's files."
            )
        options = {spec.name: getattr(settings, spec.name) for spec in options_of(RecordSettings)}
        options["chat_template"] = settings.chat_template == NO_TEMPLATE or given_template(settings)
        versions = [importlib.metadata.version(name) for name in ("transformers", "tokenizers")]
        files = {name: file_sha256(folder / name) for name in sorted(names)}
        return [ENCODER_VERSION, versions, files, options, settings.reads_pairs, settings.as_in_version_1]

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._tokenizer_folder, self._settings.trust_remote_code)

    def _build(
        self,
        folder: Path,
        source: DataSource,
        identity: str,
        read: Callable[[Callable[[str], None]], Iterator[Record]],
    ) -> None:
        # Parsing is far quicker than tokenizing: a fault in the last line should not take minutes to show.
        total = None if source.kind == "hub" else sum(1 for _ in read(lambda _: None))
        notes: list[str] = []
        tally: Counter[str] = Counter()
        encoder = Encoder(self._tokenizer, self._settings, notes.append, not self._settings.as_in_version_1)
        with Progress("Tokenizing", total, "record") as progress:
            written = write_examples(folder, _examples(progress.track(read(notes.append)), encoder, tally))
        if source.identity() != identity:
            raise UserError(f"{source.location} changed while it was read. Run again when it is complete.")
        write_counts(
            folder, Counts(**tally, **written), [_unnamed(note, source) for note in notes], encoder.opening
        )

    def _check_usable(self, source: str, data: TokenizedData) -> None:
        counts, notes = data.counts, "".join(f"\n{note}" for note in data.notes)
        if not counts.records:
            raise UserError(f"{source} holds no records. Check that it is the file you meant.{notes}")
        if counts.examples:
            return
        remedy = "Check the columns; for text with no prompt, use --text-column."
        if counts.dropped_long_prompt:
            remedy = "Raise --seq-len."
        elif counts.dropped_identical:
            remedy = "DPO learns from the difference between a pair's answers: check the columns."
        elif self._settings.reads_pairs and counts.dropped_empty:
            remedy = "Give each pair a prompt and two answers."
        elif not counts.dropped_empty:
            remedy = "Check the file's marks." if counts.dropped_marked else "Use another --chat-template."
        raise UserError(
            f"{source} has no usable example: all were dropped ({counts.drop_reasons()}). {remedy}{notes}"
        )


def _fit(folder: Path, whole: TokenizedData, seq_len: int) -> None:
    tally: Counter[str] = Counter()
    examples = map(whole.example, range(len(whole)))
    written = write_examples(
        folder, (cut for each in examples for cut in truncated(each, seq_len, whole.opening, tally))
    )
    kept = {
        name: written[name]
        for name in ("examples", "pairs", "tokens", "supervised_tokens", "images", "split_chats")
    }
    write_counts(folder, replace(whole.counts, **tally, **kept), whole.notes, whole.opening)


def _unnamed(note: str, source: DataSource) -> str:
    """The cache also serves a copy of the source, whose notes must not name the original."""
    names = "|".join(map(re.escape, (os.path.realpath(source.location), source.location)))
    return re.sub(f"^({names})(?=[:,/])", _SOURCE_MARK, note)


def _examples(records: Iterable[Record], encoder: Encoder, tally: Counter[str]) -> Iterator[Encoded]:
    for batch in _batches(records):
        for record, encoded in zip(batch, encoder.encode_batch(batch), strict=True):
            tally["records"] += 1
            if isinstance(record, Unlearned):
                tally["dropped_marked"] += 1
            elif not encoded.sequences:
                tally["dropped_unprinted" if encoded.omitted_messages else "dropped_empty"] += 1
            elif encoded.rejected and has_identical_sides(encoded):
                tally["dropped_identical"] += 1
            else:
                tally["omitted_messages"] += encoded.omitted_messages
                tally["quoting_special"] += encoded.quotes_special
                yield encoded


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    characters = 0
    for record in records:
        batch.append(record)
        characters += _characters(record)
        if len(batch) == _BATCH_RECORDS or characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def _characters(record: Record) -> int:
    if isinstance(record, Text):
        return len(record.text)
    if isinstance(record, Pair):
        return len(record.prompt) + len(record.completion)
    if isinstance(record, Preference):
        return _characters(record.chosen) + _characters(record.rejected)
    if isinstance(record, Segments):
        return sum(len(text) for text, _ in record.segments)
    messages = record.messages if isinstance(record, Chat) else ()
    held = sum(len(each.source) for each in record_images(record) if isinstance(each.source, bytes))
    text = sum(len(each["content"]) + len(each.get(REASONING) or "") for each in messages)
    return text + held // _IMAGE_BYTES_PER_CHARACTER


def mark_used(entry: Path) -> None:
    with suppress(OSError):  # A read-only cache still serves.
        os.utime(entry)


def remove_unused(folder: Path) -> None:
    for entry in folder.iterdir():
        with suppress(OSError, UserError):  # Another process may have locked the entry, or just removed it.
            if (match := _ENTRY.fullmatch(entry.name)) and _is_old(entry):
                with lock(folder / f"{match[1]}.lock", f"{entry} is in use."):
                    if _is_old(entry):
                        shutil.rmtree(entry)


def _is_old(entry: Path) -> bool:
    return time.time() - entry.stat().st_mtime > _UNUSED_SECONDS
