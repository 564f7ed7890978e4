"""What images change in a decoder's call. The model around it is called as for text, with no pixels."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, arange, nn

from loftshard.hf.towers import language_model


@dataclass(frozen=True)
class ImageInputs:
    """For one batch of [rows, length] tokens. Tensors are on the model's device."""

    places: Tensor  # int64 [features], among the flattened tokens
    features: Tensor  # [features, width], which take the place of those tokens' embeddings
    keywords: Mapping[str, Any]  # more for the decoder, such as deepstack's features from within the tower
    offsets: Tensor | None  # int64 [axes, rows, length]: M-RoPE's positions, less the plain ones
    runs: tuple[tuple[int, int], ...]  # the starts and ends of `places`' runs within each image
    # For the model's own masks, where a run's tokens see each other both ways. Ours take `runs`.
    token_types: Mapping[str, Tensor]


@contextmanager
def showing(model: Any, images: ImageInputs, then_steps: bool = False) -> Iterator[None]:
    """The model sees the images within this block.

    With `then_steps`, only its first call does. The later ones go on from each row's last token, as in `generate`.
    """
    calls = 0

    def show(decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        nonlocal calls
        is_step, calls = then_steps and calls > 0, calls + 1
        if not is_step:
            if (embedded := kwargs.get("inputs_embeds")) is None:
                embedded, args = model.get_input_embeddings()(args[0] if args else kwargs["input_ids"]), ()
                kwargs = kwargs | {"input_ids": None}
            merged = embedded.flatten(0, 1).index_copy(0, images.places, images.features.to(embedded.dtype))
            kwargs = kwargs | {"inputs_embeds": merged.view(embedded.shape), **images.keywords}
        if (offsets := images.offsets) is not None:
            if (plain := kwargs.get("position_ids")) is None:
                plain = arange(offsets.shape[2], device=offsets.device)
            plain = plain[0] if plain.ndim == 3 else plain
            kwargs = kwargs | {"position_ids": plain + (offsets[..., -1:] if is_step else offsets)}
        return args, kwargs

    with language_model(model).register_forward_pre_hook(show, with_kwargs=True):
        yield
