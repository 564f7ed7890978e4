"""Sequences as the tensors of one forward pass: in rows, or as a prefix tree."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from loftshard.data.images.image import Image, PlacedImage
from loftshard.data.prefix_tree import PrefixTree, build_tree, keys_of
from loftshard.data.record import images_in

# A sequence's token ids, and whether each is a label.
Example = tuple[np.ndarray, np.ndarray]

# Padding is known by its place and never by its id, so any id serves and EOS stays a label.
_PAD_ID = 0


class BatchImage(NamedTuple):
    """An image among a batch's flattened tokens. Those from `end` to `reach` follow it in some sequence."""

    start: int
    end: int
    reach: int
    image: Image


class Sampled(NamedTuple):
    """Of labels that the model wrote itself. The tensors have a float32 for each."""

    temperature: float
    advantages: torch.Tensor
    logprobs: torch.Tensor  # as the sampler found them


@dataclass(frozen=True)
class MicroBatch:
    input_ids: torch.Tensor  # [B, L] int64, padded on the right to the longest row
    position_ids: torch.Tensor  # [B, L] int64, from 0 in each sequence
    cu_seqlens: torch.Tensor  # [n + 1] int32 segment starts over B·L; a row's padding is a segment
    label_positions: torch.Tensor  # int64 indices into B·L of the positions whose next token is a label
    targets: torch.Tensor  # int64, those next tokens
    examples: list[int] = field(default_factory=list)  # their indices in the data, in order
    # Of preference pairs: how many labels each side has, in order. A side may be several sequences.
    side_labels: list[int] = field(default_factory=list)
    # Where sequences fork from shared prefixes, B is 1 and the segments are this tree's nodes.
    tree: PrefixTree | None = None
    # Where a shared token is a label of several sequences: one of each distinct label, and each label's among those.
    repeats: tuple[torch.Tensor, torch.Tensor] | None = None
    images: Sequence[BatchImage] = ()  # in the order of their tokens
    sampled: Sampled | None = None

    def distinct(self, by_label: torch.Tensor) -> torch.Tensor:
        """Values on the host, without those of the repeated labels."""
        return by_label[self.repeats[0]] if self.repeats else by_label

    def for_each_label(self, distinct: torch.Tensor) -> torch.Tensor:
        """The reverse, under autograd and on any device."""
        if not self.repeats:
            return distinct
        return take_rows(distinct[:, None], self.repeats[1].to(distinct.device, non_blocking=True))[:, 0]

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
    # Where the model wrote the step's labels: figures about them, and an example, for the logs.
    details: dict[str, float] = field(default_factory=dict)
    sample: dict[str, Any] | None = None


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
        images=images_of_segments(list(map(images_in, segments)), cu_seqlens.tolist()),
    )


def images_of_segments(images: Sequence[Sequence[PlacedImage]], bounds: Sequence[int]) -> list[BatchImage]:
    """Each segment's images. `bounds` has the segments' starts, and then their total."""
    return [
        BatchImage(bounds[index] + start, bounds[index] + end, bounds[index + 1], image)
        for index, own in enumerate(images)
        for start, end, image in own
    ]


def collate_tree(
    sequences: Sequence[Example],
    examples: Sequence[int] = (),
    side_labels: Sequence[int] = (),
    longest: int = sys.maxsize,
) -> MicroBatch:
    """The labels that `collate` gives, in the same order, with shared prefixes once. See `build_tree`."""
    tree, by_sequence = build_tree(list(map(keys_of, sequences)), longest)
    places, ids = np.concatenate(by_sequence), np.empty(tree.bounds[-1], dtype=np.int64)
    ids[places] = np.concatenate([each for each, _ in sequences])
    labels = np.flatnonzero(np.concatenate([each for _, each in sequences]) & (tree.depths[places] > 0))
    # A label is known by its own token, which has only one before it.
    own, last = places[labels], np.full(len(ids), -1)
    last[own] = np.arange(len(own))
    distinct, among = last[last >= 0], np.cumsum(last >= 0)[own] - 1
    images = {
        int(at[start]): BatchImage(
            int(at[start]), int(at[end - 1]) + 1, int(tree.lasts[at[end - 1]]) + 1, image
        )
        for sequence, at in zip(sequences, by_sequence, strict=True)
        for start, end, image in images_in(sequence)
    }
    return MicroBatch(
        input_ids=torch.from_numpy(ids)[None],
        position_ids=torch.from_numpy(tree.depths)[None],
        cu_seqlens=torch.from_numpy(tree.bounds.astype(np.int32)),
        label_positions=torch.from_numpy(places[labels - 1]),
        targets=torch.from_numpy(ids[own]),
        examples=list(examples),
        side_labels=list(side_labels),
        tree=tree if (tree.parents >= 0).any() else None,
        repeats=(torch.from_numpy(distinct), torch.from_numpy(among)) if len(distinct) < len(own) else None,
        images=[images[start] for start in sorted(images)],
    )


def take_rows(rows: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """For indices that repeat. On a GPU, `index_select` would add their gradients in any order, rounding each sum."""
    return torch.nn.functional.embedding(indices, rows)


def filler() -> MicroBatch:
    """A pass with no labels, for a rank that has no row left but must join the others' collectives."""
    # Two tokens, because some models take a single token for a step of generation.
    return collate([[_padding(2)]])


def _padding(length: int) -> Example:
    return np.full(length, _PAD_ID, dtype=np.int64), np.zeros(length, dtype=bool)
