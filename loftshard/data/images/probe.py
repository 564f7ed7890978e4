"""Refuse a model whose images we cannot treat exactly.

One chat with two images goes through the tower's twin twice: as transformers gives it, with its pixels, and as we do.
Every decoder layer must then be given the same, but for a mask in which an image's tokens see each other both ways.
"""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loftshard.base.errors import UserError, first_line
from loftshard.data.batch import images_of_segments
from loftshard.data.images.image import Image
from loftshard.data.images.vision import Vision
from loftshard.data.record import IMAGE_MARK, IMAGES, Chat, images_in
from loftshard.data.tokenize.encode import Encoder
from loftshard.hf.vision.inputs import ImageInputs, showing
from loftshard.hf.vision.tower import VisionTower

_SIZES = (
    (280, 64),
    (96, 420),
)  # Narrow ones are the fewest tiles, where a processor cuts an image into those.
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
_ROUNDING = {torch.float32: 1e-3, torch.bfloat16: 0.15}  # between a tower's calls on other batches


class _Differs(Exception):
    pass


def open_vision(
    encoder: Encoder,
    text_model: Any,
    layers: Sequence[str],
    files: Iterable[Path],
    device: torch.device,
    dtype: torch.dtype,
) -> Vision:
    """`text_model` is from `build_meta_model`, with those `layers`. The `files` hold its towers' tensors."""
    processor = encoder.image_processor()
    vision = Vision(processor, VisionTower(text_model, processor.config, files, device, dtype))
    try:
        _probe(vision, encoder, layers)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A family's code may raise anything where it is not what we take it for.
        known = isinstance(error, _Differs | UserError)
        cause = first_line(error) if known else f"a trial raised {type(error).__name__}: {first_line(error)}"
        raise refusal(processor.config, cause) from error
    return vision


def refusal(config: Any, cause: str) -> UserError:
    return UserError(
        f"The model type {config.model_type!r} cannot be given images here exactly as transformers gives them "
        f"({cause}). Remove the records that have images, or use another model."
    )


def _probe(vision: Vision, encoder: Encoder, layers: Sequence[str]) -> None:
    tower, images = vision.tower, tuple(map(_noise, _SIZES))
    message = {"role": "user", "content": f"Compare{IMAGE_MARK * len(images)}in a word.", IMAGES: images}
    chat = Chat((message,), (), where="a trial chat")
    prompt, given = encoder.encode_prompt(chat), vision.processor(encoder.chat_prompt(chat), images)
    ids, placed = given["input_ids"], images_of_segments([images_in(prompt)], [0, len(prompt)])
    if ids[0].tolist() != list(prompt):
        raise _Differs("its processor gives an image other tokens within a chat than alone")
    # As one call of the tower, which is what the stock model makes. Its results are then the same to the bit.
    usual, vision.group_tokens = vision.group_tokens, len(prompt)
    ours = vision.inputs(ids, placed)
    vision.moves_positions = ours.offsets is not None
    if ours.offsets is not None and len(ours.offsets[..., -1].unique()) > 1:
        raise _Differs("text after an image has other positions on each axis")
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    with showing(tower.twin, ours):
        found = tower.layer_arguments(text | {"position_ids": torch.arange(len(prompt))[None]}, layers)
    expected = tower.layer_arguments(given, layers)
    vision.both_ways = [_compare(*calls, ours, tower.dtype) for calls in zip(found, expected, strict=True)][
        :-1
    ]
    if any(vision.both_ways):
        vision.type_names = [
            n for n in given.keys() - text.keys() if getattr(given[n], "shape", 0) == ids.shape
        ]
    # A tower in which one image changes another's features gets one at a time.
    alone = vision.inputs(ids, placed[-1:]).features
    is_apart = _distance(alone.flatten(), ours.features[-len(alone) :].flatten()) <= _ROUNDING[tower.dtype]
    vision.group_tokens = usual if is_apart else 0


def _compare(
    found: dict[str, Any], expected: dict[str, Any], images: ImageInputs, dtype: torch.dtype
) -> bool:
    """One layer's arguments. Returns whether its images see both ways."""
    for name in (found.keys() | expected.keys()) - {"attention_mask"}:
        ours, stock = (_tensors(each.get(name)) for each in (found, expected))
        alike = [each.shape for each in ours] == [each.shape for each in stock]
        if not (
            alike and all(_distance(*pair) <= _TOLERANCE[dtype] for pair in zip(ours, stock, strict=True))
        ):
            raise _Differs(f"its layers would get another `{name}`")
    length, device = next(iter(found.values())).shape[1], images.places.device
    visible, wanted = (_visible(each.get("attention_mask"), length, device) for each in (found, expected))
    if torch.equal(visible, wanted):
        return False
    for start, end in images.runs:
        visible[start:end, start:end] |= torch.ones_like(visible[start:end, start:end]).triu()
    if not torch.equal(visible, wanted):
        raise _Differs("its attention's mask is neither causal, nor two-way within each image")
    return True


def _noise(size: tuple[int, int]) -> Image:
    from PIL.Image import fromarray

    file = io.BytesIO()
    fromarray(np.random.RandomState(size).randint(256, size=(*size[::-1], 3), dtype=np.uint8)).save(
        file, "PNG"
    )
    return Image(file.getvalue())


def _tensors(value: Any) -> list[Tensor]:
    return [
        each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, Tensor)
    ]


def _distance(found: Tensor, expected: Tensor) -> float:
    """Relative, and in the row where it is largest. Integers must be equal."""
    if not expected.is_floating_point():
        return 0.0 if torch.equal(found, expected) else torch.inf
    errors = (found.float() - expected.float()).norm(dim=-1)
    return float((errors / expected.float().norm(dim=-1).clamp(min=1e-6)).max())


def _visible(mask: Any, length: int, device: torch.device) -> Tensor:
    """bool [queries, keys]. transformers leaves out a mask that is plainly causal."""
    if mask is None or mask.ndim < 4:
        return torch.ones(length, length, dtype=torch.bool, device=device).tril()
    return (mask if mask.dtype is torch.bool else mask == 0)[0, 0].clone()
