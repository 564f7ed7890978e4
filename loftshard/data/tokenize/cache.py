"""Tokenize a data source once, into a cache that every rank and every later run shares.

An entry that has not been used for a month is removed. A run that has it open keeps reading it.
"""

import hashlib
import importlib.metadata
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from loftshard.base.atomic import atomic_folder, lock
from loftshard.base.cache import cache_folder
from loftshard.base.console import Progress
from loftshard.base.errors import UserError, explain_os_errors
from loftshard.base.options import options_of
from loftshard.data.chat.source import PROCESSOR_FILES, given_template
from loftshard.data.locate import DataSource, locate_data
from loftshard.data.read import read_records
from loftshard.data.record import REASONING, Chat, Pair, Preference, Record, Segments, Text
from loftshard.data.settings import NO_TEMPLATE, DataSettings, RecordSettings
from loftshard.data.split import Split
from loftshard.data.tokenize.encode import ENCODER_VERSION, Encoded, Encoder
from loftshard.data.tokenize.store import TokenizedData, open_store, write_counts, write_examples
from loftshard.data.tokenize.tokenizer import load_tokenizer
from loftshard.data.tokenize.truncate import Truncator
from loftshard.format.safetensors_io import file_sha256

_TOKENIZER_FILES = ("*token*.json", "*vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json")
# These change the tokens too. But from them alone, transformers may build an empty tokenizer and say nothing.
_SIDE_FILES = (
    "chat_template.*",
    "additional_chat_templates/*",
    "config.json",
    "generation_config.json",
    *PROCESSOR_FILES,
)
_SOURCE_MARK = "\0"
_BATCH_RECORDS = 256
_BATCH_CHARACTERS = 250_000
_UNUSED_SECONDS = 30 * 24 * 3600
# An entry, or the work folder of one. The cache's folder is the user's choice, and may hold other things.
_ENTRY = re.compile(r"\.?([0-9a-f]{32})(\.partial)?")


def tokenize(
    source: str,
    tokenizer_folder: Path,
    settings: DataSettings,
    split: Split | None = None,
    held_out: bool = False,
) -> TokenizedData:
    """The examples of `source`, or of one side of a `split`, which may have none.

    Of several processes that call this at once, one does the work.
    """
    located = locate_data(str(source))
    identity = located.identity()
    content = json.dumps([identity, split.identity, held_out]) if split else identity
    folder = cache_folder() / "tokens" / _key(content, tokenizer_folder, settings)

    def read(report: Callable[[str], None]) -> Iterator[Record]:
        records = read_records(located, settings, report)
        return split.side(records, held_out) if split else records

    data = open_store(folder)
    if data is None:
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            remove_unused(folder.parent)
            with lock(folder.with_suffix(".lock")):
                data = open_store(folder) or _build(
                    folder, located, identity, read, tokenizer_folder, settings
                )
        except OSError as error:
            raise UserError(
                f"The tokens of {source} cannot be cached in {cache_folder()}: {error.strerror or error}. "
                "Set LOFTSHARD_CACHE to a writable folder with free space."
            ) from error
    mark_used(folder)
    data.notes = [note.replace(_SOURCE_MARK, located.location, 1) for note in data.notes]
    counts, notes = data.counts, "".join(f"\n{note}" for note in data.notes)
    if split and (held_out or not counts.records):
        return data
    if not counts.records:
        raise UserError(f"{source} holds no records. Check that it is the file you meant.{notes}")
    if not counts.examples:
        remedy = "Check the columns; for text with no prompt, use --text-column."
        if counts.dropped_long_prompt:
            remedy = "Raise --seq-len."
        elif counts.dropped_identical:
            remedy = "DPO learns from the difference between a pair's answers: check the columns."
        elif settings.reads_pairs and counts.dropped_empty:
            remedy = "Give each pair a prompt and two answers."
        elif not counts.dropped_empty:
            remedy = "Check the file's marks." if counts.dropped_marked else "Use another --chat-template."
        raise UserError(
            f"{source} has no usable example: all were dropped ({counts.drop_reasons()}). {remedy}{notes}"
        )
    return data


@explain_os_errors()
def _key(identity: str, tokenizer_folder: Path, settings: DataSettings) -> str:
    def matching(patterns: tuple[str, ...]) -> set[Path]:
        return {path for pattern in patterns for path in tokenizer_folder.glob(pattern) if path.is_file()}

    if not matching(_TOKENIZER_FILES):
        raise UserError(
            f"{tokenizer_folder} holds no tokenizer. Give the folder that `prep pack` wrote, from a source "
            "model that has its tokenizer's files."
        )
    files = matching(_TOKENIZER_FILES + _SIDE_FILES)
    # `settings` may be of a subclass, whose other options must not matter.
    options = {spec.name: getattr(settings, spec.name) for spec in options_of(RecordSettings)}
    options["chat_template"] = settings.chat_template == NO_TEMPLATE or given_template(settings)
    parts = [
        ENCODER_VERSION,
        [importlib.metadata.version(name) for name in ("transformers", "tokenizers")],
        identity,
        {path.name: file_sha256(path) for path in sorted(files)},
        options,
        settings.seq_len,
        settings.reads_pairs,
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _build(
    folder: Path,
    source: DataSource,
    identity: str,
    read: Callable[[Callable[[str], None]], Iterator[Record]],
    tokenizer_folder: Path,
    settings: DataSettings,
) -> TokenizedData:
    """Runs under the entry's lock, so a folder that it finds is damaged."""
    shutil.rmtree(folder, ignore_errors=True)
    with atomic_folder(folder) as partial:
        # Parsing is far quicker than tokenizing: a fault in the last line should not take minutes to show.
        total = None if source.kind == "hub" else sum(1 for _ in read(lambda _: None))
        notes: list[str] = []
        tokenizer = load_tokenizer(tokenizer_folder, settings.trust_remote_code)
        encoder = Encoder(tokenizer, settings, notes.append)
        truncator = Truncator(settings.seq_len, encoder.opening)
        records = read(notes.append)
        with Progress("Tokenizing", total, "record") as progress:
            write_examples(partial, _examples(progress.track(records), encoder, truncator))
        if source.identity() != identity:
            raise UserError(f"{source.location} changed while it was read. Run again when it is complete.")
        write_counts(partial, truncator.counts, [_unnamed(note, source) for note in notes])
    data = open_store(folder)
    if data is None:
        raise OSError("what was written cannot be read back")
    return data


def _unnamed(note: str, source: DataSource) -> str:
    """The cache also serves a copy of the source, whose notes must not name the original."""
    names = "|".join(map(re.escape, (os.path.realpath(source.location), source.location)))
    return re.sub(f"^({names})(?=[:,/])", _SOURCE_MARK, note)


def _examples(records: Iterable[Record], encoder: Encoder, truncator: Truncator) -> Iterator[Encoded]:
    for batch in _batches(records):
        for record, encoded in zip(batch, encoder.encode_batch(batch), strict=True):
            yield from truncator.examples(record, encoded)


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
    return sum(len(each["content"]) + len(each.get(REASONING) or "") for each in messages)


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
