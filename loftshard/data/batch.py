"""Rows of sequences as the tensors of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

# A sequence's token ids, and whether each is a label.
Example = tuple[np.ndarray, np.ndarray]

# Padding is known by its place and never by its id, so any id serves and EOS stays a label.
_PAD_ID = 0


@dataclass(frozen=True)
class MicroBatch:
    input_ids: torch.Tensor  # [B, L] int64, padded on the right to the longest row
    position_ids: torch.Tensor  # [B, L] int64, from 0 in each segment
    cu_seqlens: torch.Tensor  # [n + 1] int32 segment starts over B·L; a row's padding is a segment
    label_positions: torch.Tensor  # int64 indices into B·L of the positions whose next token is a label
    targets: torch.Tensor  # int64, those next tokens
    examples: list[int] = field(default_factory=list)  # their indices in the data, in order
    # Of preference pairs: how many labels each side has, in order. A side may be several sequences.
    side_labels: list[int] = field(default_factory=list)

    @property
    def label_edges(self) -> np.ndarray:
        """int64 [sides + 1]: where each side's labels start in `targets`."""
        return np.cumsum([0, *self.side_labels])


@dataclass(frozen=True)
class Step:
    """One rank's share of an optimizer step. The counts are over all ranks, and leave out padding."""

    micro_batches: tuple[MicroBatch, ...]
    label_count: int
    token_count: int
    example_count: int = 0


def collate(
    rows: Sequence[Sequence[Example]], examples: Sequence[int] = (), side_labels: Sequence[int] = ()
) -> MicroBatch:
    widths = [sum(len(ids) for ids, _ in row) for row in rows]
    width = max(widths)
    segments: list[Example] = []
    for row, used in zip(rows, widths, strict=True):
        segments += row
        if used < width:
            segments.append(_padding(width - used))
    ids = np.concatenate([ids for ids, _ in segments]).astype(np.int64)
    supervised = np.concatenate([supervised for _, supervised in segments])
    lengths = np.array([len(ids) for ids, _ in segments])
    cu_seqlens = np.concatenate([[0], np.cumsum(lengths)])
    positions = np.arange(len(ids)) - np.repeat(cu_seqlens[:-1], lengths)
    labels = np.flatnonzero(supervised & (positions > 0))
    return MicroBatch(
        input_ids=torch.from_numpy(ids).view(len(rows), width),
        position_ids=torch.from_numpy(positions).view(len(rows), width),
        cu_seqlens=torch.from_numpy(cu_seqlens.astype(np.int32)),
        label_positions=torch.from_numpy(labels - 1),
        targets=torch.from_numpy(ids[labels]),
        examples=list(examples),
        side_labels=list(side_labels),
    )


def filler() -> MicroBatch:
    """A pass with no labels, for a rank that has no row left but must join the others' collectives."""
    # Two tokens, because some models take a single token for a step of generation.
    return collate([[_padding(2)]])


def _padding(length: int) -> Example:
    return np.full(length, _PAD_ID, dtype=np.int64), np.zeros(length, dtype=bool)
