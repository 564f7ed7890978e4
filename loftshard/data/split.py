"""Hold out a seeded share of the records of several sources; or keep given held-out data apart from them.

A record's side depends on a hash of its prompt, or of its texts if it has none. So it is the same in any order, file
format and world size, the answers to one prompt stay together, and no long text or preference pair is cut in two.
Two files may write one record differently, so those are compared by its `_likeness`.
"""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any

import numpy as np

from loftshard.base.errors import UserError
from loftshard.data.images.image import Image, digest_of
from loftshard.data.locate import locate_data
from loftshard.data.read import read_records
from loftshard.data.record import IMAGES, REASONING, Chat, Pair, Preference, Record, Task
from loftshard.data.settings import RecordSettings

_ANSWERS_TO_A_PROMPT = 16  # Sampled answers and ranked pairs seldom come in larger groups.
_TAKEN_SHARE = 0.05

Hashes = tuple[int, int] | None  # of a record's prompt and of all of it; None if it has no text


@dataclass(frozen=True)
class Split:
    """The held-out records are those with the lowest hashes."""

    sources: Sequence[str]
    settings: RecordSettings
    share: float
    seed: int

    @cached_property
    def identity(self) -> list[Any]:
        """Changes whenever a record's side may have."""
        sources = sorted(locate_data(source).identity() for source in self.sources)
        return [sources, self.share, self.seed, _ANSWERS_TO_A_PROMPT]

    def side(self, records: Iterable[Record], held_out: bool) -> Iterator[Record]:
        for record in records:
            if self._is_held_out(record) == held_out:
                yield record

    def _is_held_out(self, record: Record) -> bool:
        if (hashes := _hashes(record, self.seed)) is None:
            return False
        (prompt, whole), (common_prompts, highest) = hashes, self._boundary
        return (whole if prompt in common_prompts else prompt) <= highest

    @cached_property
    def _boundary(self) -> tuple[set[int], int]:
        """The prompts whose records are placed one by one, and the highest hash that is held out.

        Such a prompt, as "Write a poem.", has so many answers that holding them all out would miss the share by far.
        """
        prompts, wholes = _all_hashes(_hashes, self.sources, self.settings, self.seed).T
        count = max(round(self.share * len(prompts)), 1)
        distinct, sizes = np.unique(prompts, return_counts=True)
        common = distinct[sizes > max(min(max(count, _ANSWERS_TO_A_PROMPT), len(prompts) // 3), 1)]
        hashes = np.sort(np.where(np.isin(prompts, common), wholes, prompts))
        held_out = hashes[:count][hashes[:count] < hashes[-1]]  # One record at least is left to train on.
        if not len(held_out):
            raise UserError(
                f"--eval-split needs two different records, and {', '.join(self.sources)} has fewer. "
                "Give more data, or leave --eval-split out."
            )
        return set(common.tolist()), int(held_out[-1])


@dataclass(frozen=True)
class Unseen:
    """Of given held-out data, the records that `Split` would not have put with any of the `trained` ones."""

    trained: Sequence[str]
    held_out: Sequence[str]
    settings: RecordSettings

    @cached_property
    def identity(self) -> list[Any]:
        sides = (self.trained, self.held_out)
        return [
            [sorted(locate_data(name).identity() for name in side) for side in sides],
            _ANSWERS_TO_A_PROMPT,
        ]

    @property
    def sources(self) -> Sequence[str]:
        return (*self.trained, *self.held_out)

    def side(self, records: Iterable[Record], held_out: bool) -> Iterator[Record]:
        for record in records:
            hashes = _likeness(record)
            if (hashes is None or hashes[1] not in self._seen) == held_out:
                yield record

    @cached_property
    def _seen(self) -> set[int]:
        """By the hash of the whole record. Where no prompt is new, it is the answers that are meant to be held out."""
        trained, held_out = (
            _all_hashes(_likeness, side, self.settings) for side in (self.trained, self.held_out)
        )
        distinct, sizes = np.unique(trained[:, 0], return_counts=True)
        is_copy = np.isin(held_out[:, 1], trained[:, 1])
        is_alike = is_copy | np.isin(held_out[:, 0], distinct[sizes <= _ANSWERS_TO_A_PROMPT])
        return set(held_out[is_copy if is_alike.all() else is_alike, 1].tolist())


@dataclass(frozen=True)
class Taken(Unseen):
    """For held-out data that is all among the `trained` records, and so has to be taken out of those.

    All of it is taken, unless it is more than half of them. Then a share is, as `Split` would choose it.
    """

    seed: int

    @cached_property
    def identity(self) -> list[Any]:
        return [*super().identity, _TAKEN_SHARE, self.seed]

    def side(self, records: Iterable[Record], held_out: bool) -> Iterator[Record]:
        common, taken = self._choice
        for record in records:
            prompt, whole = _likeness(record, self.seed) or (None, None)
            if ((whole if prompt in common else prompt) in taken) == held_out:
                yield record

    @cached_property
    def _choice(self) -> tuple[set[int], set[int]]:
        """The prompts whose records are placed one by one, and the hashes that are held out."""
        sides = [
            _all_hashes(_likeness, side, self.settings, self.seed) for side in (self.trained, self.held_out)
        ]
        distinct, sizes = np.unique(sides[0][:, 0], return_counts=True)
        common = distinct[sizes > max(min(_ANSWERS_TO_A_PROMPT, len(sides[0]) // 3), 1)]
        trained, held_out = (np.where(np.isin(each[:, 0], common), each[:, 1], each[:, 0]) for each in sides)
        if np.isin(trained, held_out).mean() > 0.5:
            held_out = np.sort(held_out)[: max(round(_TAKEN_SHARE * len(held_out)), 1)]
        if np.isin(trained, held_out).all():
            raise UserError(
                "--data and --eval-data have the same single record, which cannot be both trained on and held out. "
                "Give more data, or leave --eval-data out."
            )
        return set(common.tolist()), set(held_out.tolist())


def count_copies(records: Iterable[Record], others: Iterable[Record]) -> tuple[int, int]:
    """How many of `records` are among `others`, and how many there are."""
    counts = Counter(filter(None, map(_likeness, map(_as_in_sft, records))))
    total = counts.total()
    return sum(
        counts.pop(hashes, 0) for hashes in filter(None, map(_likeness, map(_as_in_sft, others)))
    ), total


def _all_hashes(
    hashes_of: Callable[[Record, int], Hashes],
    sources: Sequence[str],
    settings: RecordSettings,
    seed: int = 0,
) -> np.ndarray:
    """int64 [records, 2]."""
    found = []
    for source in sources:
        hashes = (
            hashes_of(each, seed) for each in read_records(source, settings, lambda _: None, to_learn=False)
        )
        found.append(np.fromiter(filter(None, hashes), dtype=(np.int64, 2)))
        if not len(found[-1]):
            raise UserError(f"{source} holds no records to learn. Check that it is the file you meant.")
    return np.concatenate(found)


def _hashes(record: Record, seed: int) -> Hashes:
    """Stored runs' splits depend on these."""
    record = _as_in_sft(record)
    prompt, whole = ("\0".join(_texts(each)) for each in (_prompt(record), record))
    return _both(prompt, whole, seed)


def _likeness(record: Record, seed: int = 0) -> Hashes:
    """The same for columns and for a chat, with any spacing and any ids in its messages."""
    prompt, whole = (" ".join("\0".join(_texts(each)).split()) for each in (_prompt(record), _said(record)))
    return _both(prompt, whole, seed)


def _both(prompt: str, whole: str, seed: int) -> Hashes:
    """A record with no text is dropped, and must not take a held-out place."""
    return (_hash(prompt or whole, seed), _hash(whole, seed)) if whole else None


def _as_in_sft(record: Record) -> Record:
    """So that SFT and GRPO hold out the same records of a file."""
    return record.answered if isinstance(record, Task) and record.reference else record


def _said(record: Record) -> Any:
    """All that the model reads of a record. Under GRPO that is the prompt, however its answer is written."""
    if isinstance(record, Task):
        return _said(record.prompt)
    if isinstance(record, Preference):
        return [_said(record.chosen), _said(record.rejected)]
    if isinstance(record, Pair):
        return [record.system, record.prompt, record.completion]
    if not isinstance(record, Chat):
        return record
    return [
        (
            each.get(REASONING),
            each["content"],
            each.get(IMAGES),
            [c["function"] for c in each.get("tool_calls", ())],
        )
        for each in record.messages
    ]


def _hash(text: str, seed: int) -> int:
    digest = hashlib.sha256(f"{seed}\0{text}".encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:7], "big")


def _prompt(record: Record) -> list[Any]:
    """What stands before the first answer, which is the same whether it is written as columns or as a chat."""
    if isinstance(record, Task):
        return _prompt(record.prompt)
    if isinstance(record, Preference):
        return _prompt(record.chosen)
    if isinstance(record, Pair):
        return [record.system, record.prompt]
    messages = record.messages if isinstance(record, Chat) else ()
    asked = itertools.takewhile(lambda each: each["role"] != "assistant", messages)
    return [(each["content"], each.get(IMAGES)) for each in asked]


def _texts(value: Any) -> Iterator[str]:
    """No field's name and no empty field, so that a new field leaves the split of an existing run as it is."""
    if isinstance(value, str):
        yield from filter(None, [value.strip()])
        return
    if isinstance(value, Image):
        value = [digest_of(value.read())]
    elif is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value) if field.compare]
    elif isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    for item in value if isinstance(value, list | tuple) else ():
        yield from _texts(item)
