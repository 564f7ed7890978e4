"""Truncate or split encoded records to the sequence length, and count all that is cut or dropped."""

from collections import Counter
from collections.abc import Iterator

from loftshard.data.record import Record, Text, Unlearned
from loftshard.data.tokenize.counts import Counts
from loftshard.data.tokenize.encode import Encoded


class Truncator:
    """A long conversation or pair is truncated. A long plain text is split, so that none of it is lost."""

    def __init__(self, seq_len: int, opening: list[int]) -> None:
        self._seq_len = seq_len
        self._opening = opening if len(opening) < seq_len else []
        self._tally: Counter[str] = Counter()

    @property
    def counts(self) -> Counts:
        return Counts(self._seq_len, **self._tally)

    def examples(self, record: Record, encoded: Encoded) -> list[Encoded]:
        """The record's examples. Each sequence has at most `seq_len` tokens and at least one label."""
        tally, length = self._tally, len(encoded.ids)
        tally["records"] += 1
        if encoded.rejected_start:
            return self._counted(self._pair(encoded))
        tally["longest_record"] = max(tally["longest_record"], length)
        first = Encoded(encoded.ids[: self._seq_len], encoded.supervised[: self._seq_len])
        if not any(first.supervised):
            tally[_drop_reason(record, encoded)] += 1
            return []
        tally["omitted_messages"] += encoded.omitted_messages
        examples = [first]
        if length > self._seq_len and isinstance(record, Text):
            tally["split"] += 1
            examples += self._later_windows(encoded.ids)
        elif length > self._seq_len:
            tally["truncated"] += 1
            tally["truncated_tokens"] += length - self._seq_len
        return self._counted(examples)

    def _pair(self, pair: Encoded) -> list[Encoded]:
        """Each of a preference pair's two sequences may have `seq_len` tokens. One that compares nothing is dropped."""
        tally, ids, supervised, middle = self._tally, pair.ids, pair.supervised, pair.rejected_start
        tally["longest_record"] = max(tally["longest_record"], middle, len(ids) - middle)
        chosen, rejected = slice(min(middle, self._seq_len)), slice(middle, middle + self._seq_len)
        if ids[:middle] == ids[middle:]:
            tally["dropped_identical"] += 1
            return []
        if ids[chosen] == ids[rejected] or not (any(supervised[chosen]) and any(supervised[rejected])):
            tally["dropped_long_prompt"] += 1
            return []
        kept = ids[chosen] + ids[rejected]
        tally["pairs"] += 1
        tally["omitted_messages"] += pair.omitted_messages
        tally["truncated"] += len(kept) < len(ids)
        tally["truncated_tokens"] += len(ids) - len(kept)
        return [Encoded(kept, supervised[chosen] + supervised[rejected], rejected_start=chosen.stop)]

    def _counted(self, examples: list[Encoded]) -> list[Encoded]:
        for example in examples:
            self._tally["examples"] += 1
            self._tally["tokens"] += len(example.ids)
            self._tally["supervised_tokens"] += sum(example.supervised)
        return examples

    def _later_windows(self, ids: list[int]) -> Iterator[Encoded]:
        """Each opens with BOS, or else with the token before it, so every token is a label exactly once."""
        room = self._seq_len - max(len(self._opening), 1)
        for start in range(self._seq_len, len(ids), room):
            given, learned = self._opening or ids[start - 1 : start], ids[start : start + room]
            yield Encoded(given + learned, [False] * len(given) + [True] * len(learned))


def _drop_reason(record: Record, encoded: Encoded) -> str:
    """The field of `Counts` that counts it."""
    if any(encoded.supervised):
        return "dropped_long_prompt"
    if isinstance(record, Unlearned):
        return "dropped_marked"
    return "dropped_unprinted" if encoded.omitted_messages else "dropped_empty"
