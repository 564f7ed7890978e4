"""A job's data: one source or several, or one side of their --eval-split."""

import hashlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from loftshard.base.console import note
from loftshard.base.documents import read_json
from loftshard.base.errors import UserError
from loftshard.data.locate import split_weight
from loftshard.data.mixing import Mix, copies
from loftshard.data.read import read_records
from loftshard.data.record import Record, Tokens
from loftshard.data.settings import SAMPLE_PATH, USUAL_SEQ_LEN, DataSettings, RecordSettings
from loftshard.data.split import Split, Taken, Unseen
from loftshard.data.tokenize.cache import TokenCache
from loftshard.data.tokenize.counts import OF_EXAMPLES, Counts
from loftshard.data.tokenize.encode import Encoded, Encoder
from loftshard.data.tokenize.store import TokenizedData
from loftshard.data.tokenize.tasks import TokenizedTasks
from loftshard.data.tokenize.tokenizer import load_tokenizer

_BY_EXAMPLE = ("lengths", "label_counts", "sequence_counts", "needed_lengths", "is_text")


class JoinedData(TokenizedData):
    """The examples of several named sources, one source after another."""

    def __init__(self, parts: Sequence[tuple[str, TokenizedData]]) -> None:
        self.parts = parts
        self._data = [data for _, data in parts]
        self.counts = _total([data.counts for data in self._data])
        self.notes = list(dict.fromkeys(text for data in self._data for text in data.notes))
        self.fingerprint = hashlib.sha256(
            "".join(data.fingerprint for data in self._data).encode()
        ).hexdigest()
        for name in _BY_EXAMPLE:
            setattr(self, name, np.concatenate([getattr(data, name) for data in self._data]))
        self._firsts = np.cumsum([0, *map(len, self._data)])
        if any(data.mix for data in self._data):
            self.mix = Mix.joined((data.mix, len(data)) for data in self._data)

    def description(self, title: str) -> str:
        each = [f"  {name}: {data.counts.summary()}." for name, data in self.parts]
        return "\n".join([f"{title} in total: {self.counts.summary()}.", *each, *self.notes])

    def example(self, index: int) -> Encoded:
        part = int(np.searchsorted(self._firsts, index, side="right")) - 1
        return self._data[part].example(int(index - self._firsts[part]))

    def _scan(self) -> Iterator[Tokens]:
        for data in self._data:
            yield from data._scan()


class WeightedData(TokenizedData):
    """One source, as many times as its weight needs."""

    def __init__(self, data: TokenizedData, weight: float, seed: int) -> None:
        self._data, self.notes, self.fingerprint = data, data.notes, data.fingerprint
        times, counts = copies(len(data), weight), data.counts
        for name in _BY_EXAMPLE:
            setattr(self, name, np.tile(getattr(data, name), times))
        self.counts = replace(counts, **{name: times * getattr(counts, name) for name in OF_EXAMPLES})
        self._weigh(Mix.of(data.lengths, weight, seed))

    def example(self, index: int) -> Encoded:
        return self._data.example(index % len(self._data))

    def _scan(self) -> Iterator[Tokens]:
        return self._data._scan()


def _total(parts: list[Counts]) -> Counts:
    sums = {name: sum(getattr(part, name) for part in parts) for name in asdict(parts[0])}
    longest = max(part.longest_record for part in parts)
    return replace(Counts(**sums), seq_len=parts[0].seq_len, longest_record=longest)


@dataclass(frozen=True)
class Sources:
    """With a `split`, only the records on the side that `held_out` says."""

    names: Sequence[str]
    split: Split | Unseen | None = None
    held_out: bool = False
    weights: Sequence[float] = ()  # one for each name, or none
    seed: int = 0

    def records(
        self, settings: RecordSettings, report: Callable[[str], None] = note
    ) -> list[Iterator[Record]]:
        """One stream for each source, to calibrate on or to answer."""
        streams = [read_records(name, settings, report, to_learn=False) for name in self.names]
        return [self.split.side(stream, self.held_out) if self.split else stream for stream in streams]

    def tokenize(self, tokenizer_folder: Path, settings: DataSettings) -> TokenizedData:
        """With no --seq-len, no chat or pair is cut. `counts.seq_len` has the length that was chosen."""
        if settings.reads_tasks:
            return self._some_tasks(tokenizer_folder, settings)
        cache = TokenCache(tokenizer_folder, settings)
        if not (seq_len := settings.seq_len):
            limit = _most_positions(tokenizer_folder, settings.trust_remote_code)
            seq_len = self._needed_length(self._examples(cache, None), limit)
        return self._examples(cache, seq_len)

    def whole(self, tokenizer_folder: Path, settings: DataSettings) -> TokenizedData:
        """The examples before any is cut or split, to choose a length by. `tokenize` then finds them cached."""
        if settings.reads_tasks:
            return self._tasks(tokenizer_folder, settings)
        return self._examples(TokenCache(tokenizer_folder, settings), None)

    def _tasks(self, tokenizer_folder: Path, settings: DataSettings) -> TokenizedTasks:
        notes, trust = list[str](), settings.trust_remote_code
        parts = zip(
            self.records(settings, notes.append), self.weights or [1.0] * len(self.names), strict=True
        )
        encoder = Encoder(load_tokenizer(tokenizer_folder, trust), settings, notes.append)
        positions = _most_positions(tokenizer_folder, trust)
        return TokenizedTasks(parts, self.seed, encoder, settings, positions, notes)

    def _some_tasks(self, tokenizer_folder: Path, settings: DataSettings) -> TokenizedTasks:
        if len(data := self._tasks(tokenizer_folder, settings)):
            return data
        counts, side = data.counts, " to hold out" * self.held_out
        remedy = "Raise --seq-len" if counts.dropped_long_prompt else "Check that it is the file you meant"
        raise UserError(
            f"{', '.join(self.names)} has no usable prompt{side} ({counts.drop_reasons() or 'no records'}). {remedy}."
        )

    def _needed_length(self, whole: TokenizedData, limit: int) -> int:
        needed = whole.needed_lengths[~whole.is_text]
        if too_long := int((needed > limit).sum()):
            raise UserError(
                f"{', '.join(self.names)} has {too_long:,} example(s) longer than the model's {limit:,} positions, "
                f"with up to {needed.max():,} tokens. Remove or split them, or use a model with a longer context. "
                f"Or give --seq-len {limit}, which cuts off their ends, with the stop token."
            )
        return max(int(needed.max(initial=0)), min(USUAL_SEQ_LEN, limit))

    def _examples(self, cache: TokenCache, seq_len: int | None) -> TokenizedData:
        parts = [(name, cache.examples(name, seq_len, self.split, self.held_out)) for name in self.names]
        for index, weight in enumerate(self.weights if seq_len else ()):
            if weight != 1:
                name, part = parts[index]
                parts[index] = f"{name}@{weight:g}", WeightedData(part, weight, self.seed)
        data = parts[0][1] if len(parts) == 1 else JoinedData(parts)
        if isinstance(self.split, Unseen) and seq_len and not len(data):
            raise UserError(
                f"No example of {', '.join(self.names)} is left ({data.counts.summary()}). Raise --seq-len."
            )
        if isinstance(self.split, Split) and not len(data):
            side, remedy = ("to evaluate on", "Raise") if self.held_out else ("to train on", "Lower")
            remedy = "Raise --seq-len" if data.counts.dropped_long_prompt else f"{remedy} it"
            raise UserError(
                f"--eval-split {self.split.share:g} leaves no usable example {side} ({data.counts.summary()}). "
                f"{remedy}, or see why with `train data`."
            )
        if isinstance(self.split, Split) and self.held_out:
            data.notes = []  # The other side has given them.
        return data


def _most_positions(folder: Path, trust_remote_code: bool) -> int:
    if not (path := folder / "config.json").is_file():
        return sys.maxsize
    # Most configs say it plainly, which spares a cached data set the import of transformers.
    config = read_json(path)
    if type(limit := config.get("max_position_embeddings")) is not int or "text_config" in config:
        from loftshard.hf.meta_model import load_config
        from loftshard.hf.text_config import TextConfig

        limit = TextConfig.of(load_config(folder, trust_remote_code)).max_positions
    return limit if limit and limit > 1 else sys.maxsize


def training_sources(
    data: Sequence[str],
    eval_data: Sequence[str],
    eval_split: float | None,
    seed: int,
    settings: RecordSettings,
    unseen: bool = False,
    taken: bool = False,
) -> list[Sources]:
    """What a run trains on and then, if there is any, what it holds out.

    Of `eval_data`, that is all of it, or only the `unseen` records, or those that are `taken` out of `data`.
    """
    names, weights = zip(*map(split_weight, data or [str(SAMPLE_PATH)]), strict=True)
    trained = Sources(names, weights=weights, seed=seed)
    if eval_data and taken:
        parted = Taken(names, eval_data, settings, seed)
        return [replace(trained, split=parted), Sources(eval_data, parted, held_out=True)]
    if eval_data:
        return [trained, Sources(eval_data, Unseen(names, eval_data, settings) if unseen else None, unseen)]
    if not eval_split:
        return [trained]
    split = Split(names, settings, eval_split, seed)
    return [replace(trained, split=split), Sources(names, split, held_out=True)]
