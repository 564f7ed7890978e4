"""Fit stored examples to a sequence length, and count all that is cut or dropped."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from loftshard.data.record import Tokens, images_in, sequence_of
from loftshard.data.tokenize.encode import Encoded


def truncated(example: Encoded, seq_len: int, opening: Sequence[int], tally: Counter[str]) -> list[Encoded]:
    """What becomes of an example. A long plain text is split, so that none of it is lost, and any other is cut.

    Each of a chat's sequences may have `seq_len` tokens. So may each side of a preference pair, in all its
    sequences together, since a pair goes through the model in one pass.
    """
    if example.is_text and len(ids := example.sequences[0].ids) > seq_len:
        windows = [Encoded([each], is_text=True) for each in _windows(ids, seq_len, opening)]
        tally["split"] += 1
        return windows
    if example.rejected:
        kept = Encoded(_cut(example.sequences, seq_len), _cut(example.rejected, seq_len))
        is_useless = not (kept.sequences and kept.rejected) or has_identical_sides(kept)
    else:
        kept = Encoded(
            [cut for each in example.sequences for cut in _cut([each], seq_len)], is_text=example.is_text
        )
        is_useless = not kept.sequences
    if is_useless:
        tally["dropped_long_prompt"] += 1
        return []
    before, after = (sum(len(ids) for ids, _ in each.sequences + each.rejected) for each in (example, kept))
    tally.update(truncated=after < before, truncated_tokens=before - after)
    return [kept]


def has_identical_sides(pair: Encoded) -> bool:
    both = zip(pair.sequences, pair.rejected, strict=False)
    return len(pair.sequences) == len(pair.rejected) and all(np.array_equal(a.ids, b.ids) for a, b in both)


def _cut(sequences: Sequence[Tokens], room: int) -> list[Tokens]:
    kept = []
    for sequence in sequences:
        (ids, supervised), images = sequence, images_in(sequence)
        end = next(
            (each.start for each in images if each.start < room < each.end), room
        )  # An image stays whole.
        if supervised[:end].any():
            kept.append(
                sequence_of(ids[:end], supervised[:end], (each for each in images if each.end <= end))
            )
            room -= len(kept[-1].ids)
    return kept


def _windows(ids: np.ndarray, seq_len: int, opening: Sequence[int]) -> Iterator[Tokens]:
    """Each later one opens with BOS, or else with the token before it, so every token is a label exactly once."""
    opening = opening if len(opening) < seq_len else []
    given = max(len(opening), 1)
    yield Tokens(ids[:seq_len], np.arange(seq_len) >= given)
    for start in range(seq_len, len(ids), seq_len - given):
        window = np.concatenate([opening or ids[start - 1 : start], ids[start : start + seq_len - given]])
        yield Tokens(window, np.arange(len(window)) >= given)
