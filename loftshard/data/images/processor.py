"""Images through the model's own processor: the text and the tokens that stand for each, and the tower's inputs."""

import copy
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from loftshard.base.errors import UserError, first_line, import_extra
from loftshard.data.images.image import Image, PlacedImage, digest_of

THREADS = min(os.cpu_count() or 1, 8)  # Pillow and NumPy release the GIL.
_BETWEEN = " and "  # Text parts the images of one call, so that each has a position before it and after it.
_MOST_SIZES = 4096


class Expansion(NamedTuple):
    """What the processor puts in the place of an image's placeholder."""

    text: str
    # Of that text, from its first added token through its last. Those are the same wherever the text stands.
    ids: np.ndarray


@dataclass(frozen=True)
class Pixels:
    """The processor's output for one sequence that holds some images."""

    inputs: dict[str, Any]
    images: list[PlacedImage]


class ImageProcessor:
    def __init__(self, folder: Path, tokenizer: Any) -> None:
        import_extra("PIL.Image", "images", "Reading images", "pillow")
        from loftshard.hf.vision.processor import load_processor

        self.config, self._processor = load_processor(folder, copy.deepcopy(tokenizer))
        self._added = [index for token, index in tokenizer.get_added_vocab().items() if token.strip()]
        # What a chat template prints for an image, and the token that each of its features replaces.
        self.placeholder = str(getattr(self._processor, "image_token", None) or "")
        self.token_id: int = getattr(self.config, "image_token_id", -1)
        if not self.placeholder or self.token_id in (None, -1):
            raise UserError(
                f"The model type {self.config.model_type!r} has no token that stands for an image, so it cannot be "
                "trained on images here. Remove them from the data."
            )
        self._by_size: dict[tuple[int, int], Expansion] = {}

    def __call__(self, text: str, images: Sequence[Image]) -> dict[str, Any]:
        """What stock transformers gives the model for one text, which has a placeholder for each image."""
        return self._run(self._processor, text, [each.decode() for each in images], images[0])

    def expanded(self, images: Iterable[Image]) -> dict[Image, tuple[Image, Expansion]]:
        """Each image with its digest. All are decoded, so that a damaged one is found now."""
        distinct = list(dict.fromkeys(images))
        if len(self._by_size) > _MOST_SIZES:
            self._by_size = {}
        threads = ThreadPoolExecutor(THREADS)
        try:
            return dict(zip(distinct, threads.map(self._expand, distinct), strict=True))
        finally:
            threads.shutdown(cancel_futures=True)

    def pixels(self, images: Sequence[Image], ids: Sequence[np.ndarray]) -> Pixels:
        """For images that were tokenized as `ids`."""
        inputs = self(_BETWEEN + (self.placeholder + _BETWEEN) * len(images), images)
        placed = find_images(inputs["input_ids"][0].numpy(), images, ids)
        if len(placed) < len(images):
            raise images[len(placed)].fault(
                "gets other tokens from the model's processor beside other images than it gets alone. This model "
                "cannot be trained on images exactly: remove them from the data."
            )
        return Pixels(inputs, placed)

    def _expand(self, image: Image) -> tuple[Image, Expansion]:
        """An expansion depends only on the size. `pixels` would notice if it did not."""
        content = image.read()
        decoded = image.decode(content)
        if decoded.size not in self._by_size:
            processor = copy.copy(self._processor)
            processor.tokenizer = listener = _Listener(processor.tokenizer)
            ids = self._run(processor, self.placeholder, [decoded], image)["input_ids"][0].numpy()
            added = np.flatnonzero(np.isin(ids, self._added))
            if self.token_id not in ids[added]:
                raise image.fault(
                    "gets no tokens from the model's processor. Check its size, and the processor's files."
                )
            self._by_size[decoded.size] = Expansion(listener.text, ids[added[0] : added[-1] + 1])
        return replace(image, digest=digest_of(content)), self._by_size[decoded.size]

    def _run(self, processor: Any, text: str, decoded: list[Any], first: Image) -> dict[str, Any]:
        try:
            return dict(
                processor(
                    text=[text],
                    images=[decoded],
                    add_special_tokens=False,
                    return_tensors="pt",
                    # Or an image that is 1 or 3 pixels high would be taken to have its channels first.
                    **(
                        {"input_data_format": "channels_last"} if {1, 3} & {e.height for e in decoded} else {}
                    ),
                )
            )
        except Exception as error:  # Such as for an extreme aspect ratio.
            raise first.fault(
                f"is refused by the model's processor ({first_line(error)}). Resize it, or remove the record."
            ) from error


def find_images(
    sequence: np.ndarray, images: Sequence[Image], ids: Sequence[np.ndarray]
) -> list[PlacedImage]:
    """Where the images' `ids` stand in a sequence, in order, as far as it holds them."""
    placed, done = [], 0
    places = cache(lambda token: np.flatnonzero(sequence == token))
    for image, own in zip(images, ids, strict=True):
        starts = map(int, (found := places(own[0]))[np.searchsorted(found, done) :])
        start = next((each for each in starts if np.array_equal(sequence[each : each + len(own)], own)), None)
        if start is None:
            break
        placed.append(PlacedImage(start, done := start + len(own), image))
    return placed


class _Listener:
    """A tokenizer that keeps the last text that it was given."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.text = tokenizer, ""

    def __call__(self, text: str | list[str], **options: Any) -> Any:
        self.text = text if isinstance(text, str) else text[0]
        return self._tokenizer(text, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)
