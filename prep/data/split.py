"""Hold out a seeded share of the records of several sources.

A record's side depends on a hash of its texts. So it is the same in any order, file format and world size, the
copies of a record stay together, and no long text or preference pair is cut in two.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any

import numpy as np

from prep.data.locate import locate_data
from prep.data.read import read_records
from prep.data.record import Record
from prep.data.settings import RecordSettings
from prep.errors import UserError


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
        return [sorted(locate_data(source).identity() for source in self.sources), self.share, self.seed]

    def side(self, records: Iterable[Record], held_out: bool) -> Iterator[Record]:
        for record in records:
            place = self._hash(record)
            if (place is not None and place <= self._highest_held_out) == held_out:
                yield record

    @cached_property
    def _highest_held_out(self) -> int:
        hashes = np.sort(np.concatenate([self._hashes(source) for source in self.sources]))
        wanted = hashes[: max(round(self.share * len(hashes)), 1)]
        held_out = wanted[wanted < hashes.max(initial=0)]  # One record at least is left to train on.
        if not len(held_out):
            raise UserError(
                f"--eval-split needs two different records, and {', '.join(self.sources)} has fewer. "
                "Give more data, or leave --eval-split out."
            )
        return int(held_out[-1])

    def _hashes(self, source: str) -> np.ndarray:
        hashes = map(self._hash, read_records(source, self.settings, lambda _: None))
        found = np.fromiter((each for each in hashes if each is not None), dtype=np.int64)
        if not len(found):
            raise UserError(f"{source} holds no records to learn. Check that it is the file you meant.")
        return found

    def _hash(self, record: Record) -> int | None:
        """None for a record with no text, which is dropped and so must not take a held-out place."""
        if not (text := "\0".join(_texts(record))):
            return None
        digest = hashlib.sha256(f"{self.seed}\0{text}".encode(errors="surrogatepass")).digest()
        return int.from_bytes(digest[:7], "big")


def _texts(value: Any) -> Iterator[str]:
    """No field's name and no empty field, so that a new field leaves the split of an existing run as it is."""
    if isinstance(value, str):
        yield from filter(None, [value.strip()])
        return
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value) if field.compare]
    elif isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    for item in value if isinstance(value, list | tuple) else ():
        yield from _texts(item)
