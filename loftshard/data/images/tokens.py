"""Put images into a chat's text before it is tokenized, and find them in its tokens afterwards.

The processor's text for an image may start or end with white space, which merges with the chat's own.
"""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from loftshard.base.errors import UserError
from loftshard.data.chat.labels import Labelled
from loftshard.data.images.image import Image, PlacedImage
from loftshard.data.images.processor import Expansion, ImageProcessor, find_images
from loftshard.data.record import Chat, Span


class ChatImages:
    """One chat's images. Each text of the chat starts as the chat does, so it holds the first few of them."""

    def __init__(
        self, chat: Chat, processor: ImageProcessor, known: Mapping[Image, tuple[Image, Expansion]]
    ) -> None:
        self._where, self._placeholder, self._token_id = chat.where, processor.placeholder, processor.token_id
        self._images, self._expansions = zip(*(known[image] for image in chat.images), strict=True)

    def check(self, whole: str) -> None:
        """`whole` is the text of all the chat's messages."""
        if (count := whole.count(self._placeholder)) != len(self._images):
            remedy = (
                "Use a --chat-template that prints a part of the type `image` in each role that has one."
                if count < len(self._images)
                else "Remove that token from the messages' text."
            )
            raise UserError(
                f"{self._where}: the record has {len(self._images)} image(s), but its text from the chat template "
                f"has {count} of the model's placeholder {self._placeholder!r}. {remedy}"
            )

    def expanded(self, labelled: Labelled) -> Labelled:
        first, *others = labelled.text.split(self._placeholder)
        texts, width = [each.text for each in self._expansions[: len(others)]], len(self._placeholder)
        ends = list(itertools.accumulate(len(piece) + width for piece in (first, *others[:-1])))[
            : len(others)
        ]
        growth = [0, *itertools.accumulate(len(text) - width for text in texts)]

        def moved(spans: Sequence[Span]) -> list[Span]:
            return [
                (
                    start + growth[bisect.bisect_right(ends, start)],
                    end + growth[bisect.bisect_right(ends, end)],
                )
                for start, end in spans
            ]

        text = first + "".join(image + piece for image, piece in zip(texts, others, strict=True))
        return replace(labelled, text=text, spans=moved(labelled.spans), holes=moved(labelled.holes))

    def placed(self, ids: np.ndarray) -> tuple[PlacedImage, ...]:
        placed = find_images(ids, self._images, [each.ids for each in self._expansions])
        inside = sum(np.count_nonzero(ids[start:end] == self._token_id) for start, end, _ in placed)
        if inside != np.count_nonzero(ids == self._token_id):
            raise UserError(
                f"{self._where}: the model's token for an image stands where no image is. Remove it from the text."
            )
        return tuple(placed)
