"""From a batch's images to what its decoder is given: decoded ahead in threads, and through the tower a few at a time.

An image's features, and its positions from its first token on, do not depend on where it stands. So each different
image of a batch runs once, in a short sequence of its own. probe.py checks that on the user's model.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loftshard.data.batch import BatchImage, MicroBatch
from loftshard.data.images.image import Image
from loftshard.data.images.lookahead import Lookahead
from loftshard.data.images.processor import THREADS, ImageProcessor, Pixels
from loftshard.hf.vision.inputs import ImageInputs
from loftshard.hf.vision.tower import VisionTower

_GROUP_TOKENS = 2048  # in one call of the tower, unless one image has more


@dataclass(frozen=True)
class _Wanted:
    digest: str
    image: Image = field(compare=False)
    ids: np.ndarray = field(compare=False)


@dataclass(frozen=True)
class _Seen:
    """One image after the tower."""

    features: Tensor
    deeper: dict[str, list[Tensor]]  # by the decoder's keyword, more values for each feature
    markers: list[str]  # the decoder's keywords that say which tokens are features
    offsets: Tensor | None  # [axes, tokens + 1]. The last holds for all that follows the image.


class Vision:
    def __init__(self, processor: ImageProcessor, tower: VisionTower) -> None:
        self.processor, self.tower = processor, tower
        # The probe sets these four.
        self.group_tokens = _GROUP_TOKENS
        self.both_ways: Sequence[bool] = ()  # by layer: whether an image's tokens see its later ones
        self.type_names: Sequence[str] = ()  # the inputs by which the stock model learns that
        self.moves_positions = False  # M-RoPE
        self._pixels = Lookahead(self._process, THREADS)

    def expect(self, batches: Iterable[MicroBatch]) -> None:
        """Start to decode the images of the batches that come next."""
        self._pixels.expect(group for each in batches for group in self._groups(each.input_ids, each.images))

    def inputs(self, ids: Tensor, images: Sequence[BatchImage]) -> ImageInputs:
        """`ids` are [rows, length], on the host."""
        groups, seen, device = self._groups(ids, images), dict[str, _Seen](), self.tower.device
        for index, group in enumerate(groups):
            if group not in self._pixels.expected:
                self._pixels.expect(groups[index:])
            seen.update(
                zip((each.digest for each in group), self._see(self._pixels.take(group)), strict=True)
            )
        own, flat = [seen[each.image.digest] for each in images], ids.flatten().numpy()
        by_image = [each.start + self._features_among(flat[each.start : each.end]) for each in images]
        places = torch.from_numpy(np.concatenate(by_image)).to(device, non_blocking=True)
        marked = (
            torch.zeros(len(flat), dtype=torch.bool, device=device)
            .index_fill_(0, places, True)
            .view(ids.shape)
        )
        deeper = {
            name: [torch.cat(depth) for depth in zip(*(each.deeper[name] for each in own), strict=True)]
            for name in own[0].deeper
        }
        offsets = None if own[0].offsets is None else _offsets(images, own, len(flat)).unflatten(1, ids.shape)
        return ImageInputs(
            places,
            torch.cat([each.features for each in own]),
            deeper | dict.fromkeys(own[0].markers, marked),
            offsets,
            tuple(run for each in by_image for run in _runs(each)),
            {name: marked.long() for name in self.type_names},
        )

    def _groups(self, ids: Tensor, images: Sequence[BatchImage]) -> list[tuple[_Wanted, ...]]:
        flat, groups, room = ids.flatten().numpy(), list[list[_Wanted]](), 0
        for wanted in dict.fromkeys(_Wanted(e.image.digest, e.image, flat[e.start : e.end]) for e in images):
            if len(wanted.ids) > room:
                groups.append([])
                room = self.group_tokens
            groups[-1].append(wanted)
            room -= len(wanted.ids)
        return list(map(tuple, groups))

    def _process(self, group: tuple[_Wanted, ...]) -> Pixels:
        return self.processor.pixels([each.image for each in group], [each.ids for each in group])

    def _features_among(self, ids: np.ndarray) -> np.ndarray:
        return np.flatnonzero(ids == self.processor.token_id)

    def _see(self, pixels: Pixels) -> list[_Seen]:
        ids, given = pixels.inputs["input_ids"][0].numpy(), self.tower.decoder_arguments(pixels.inputs)
        counts = [len(self._features_among(ids[start:end])) for start, end, _ in pixels.images]
        places = torch.from_numpy(self._features_among(ids)).to(self.tower.device, non_blocking=True)
        features = given["inputs_embeds"][0].index_select(0, places).split(counts)
        deeper = {
            name: [depth.split(counts) for depth in value]
            for name, value in given.items()
            if isinstance(value, list | tuple)
            and value
            and all(_has_rows(each, len(places)) for each in value)
        }
        markers = [
            name
            for name, value in given.items()
            if name != "attention_mask" and _has_rows(value, 1) and value.dtype is torch.bool
        ]
        positions, offsets = given.get("position_ids"), None
        if positions is not None and positions.ndim == 3:
            offsets = positions[:, 0] - torch.arange(len(ids), device=positions.device)
        return [
            _Seen(
                features[index],
                {name: [depth[index] for depth in depths] for name, depths in deeper.items()},
                markers,
                None if offsets is None else offsets[:, start : end + 1] - offsets[:, start - 1 : start],
            )
            for index, (start, end, _) in enumerate(pixels.images)
        ]


def _has_rows(value: Any, count: int) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2 and len(value) == count


def _offsets(images: Sequence[BatchImage], seen: Sequence[_Seen], tokens: int) -> Tensor:
    """[axes, tokens]. An image takes fewer positions than it has tokens, so it moves all that follows it."""
    own = [each.offsets for each in seen if each.offsets is not None]
    total = own[0].new_zeros((len(own[0]), tokens))
    for image, offsets in zip(images, own, strict=True):
        total[:, image.start : image.end] += offsets[:, :-1]
        total[:, image.end : image.reach] += offsets[:, -1:]
    return total


def _runs(places: np.ndarray) -> list[tuple[int, int]]:
    runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs]
