"""Calibrate on records with images. Each is a batch of its own, and the tower runs on them once, before any layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor

from loftshard.data.batch import BatchImage
from loftshard.data.images.image import Image, digest_of
from loftshard.data.images.probe import open_vision
from loftshard.data.record import IMAGE_MARK, IMAGES, Chat, Preference, Record, Task, Tokens, images_in
from loftshard.data.tokenize.encode import Encoder
from loftshard.hf.source import SourceModel
from loftshard.quantize.calibration.layerwise import CalibrationBatch, compute_dtype

_AFTER_FIRST_IMAGE = 2048  # the most tokens of a record that are kept after it


class ImageRecord(NamedTuple):
    """In a form that can be sent to the other processes."""

    ids: list[int]
    spans: list[tuple[int, int]]
    contents: list[Tensor]  # each image's bytes

    @classmethod
    def of(cls, sequence: Tokens) -> Self:
        images = images_in(sequence)
        limit = images[0].end + _AFTER_FIRST_IMAGE
        limit = next((each.start for each in images if each.start < limit < each.end), limit)
        kept = [each for each in images if each.end <= limit]
        contents = [torch.frombuffer(bytearray(each.image.read()), dtype=torch.uint8) for each in kept]
        return cls(sequence.ids[:limit].tolist(), [(each.start, each.end) for each in kept], contents)

    @property
    def images(self) -> list[BatchImage]:
        contents = [each.numpy().tobytes() for each in self.contents]
        return [
            BatchImage(start, end, len(self.ids), Image(content, digest=digest_of(content)))
            for (start, end), content in zip(self.spans, contents, strict=True)
        ]


def without_images(record: Record) -> Record:
    if isinstance(record, Preference):
        return without_images(record.chosen)
    if isinstance(record, Task):
        return replace(record, prompt=cast(Chat, without_images(record.prompt)))
    assert isinstance(record, Chat)
    messages = (
        {
            **{key: each[key] for key in each if key != IMAGES},
            "content": each["content"].replace(IMAGE_MARK, ""),
        }
        for each in record.messages
    )
    return replace(record, messages=tuple(messages))


def image_batches(
    source: SourceModel, encoder: Encoder, records: Sequence[ImageRecord], device: torch.device
) -> list[CalibrationBatch]:
    layers = [layer.name for layer in source.structure.layers]
    vision = open_vision(
        encoder, source.meta_model, layers, source.weight_files, device, compute_dtype(device)
    )
    rows = [torch.tensor([record.ids]) for record in records]
    return [
        CalibrationBatch(ids.to(device), images=vision.inputs(ids, record.images))
        for ids, record in zip(rows, records, strict=True)
    ]
