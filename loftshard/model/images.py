"""Let the quantized model see images. Each rank holds the frozen tower whole, so it makes no collective call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from loftshard.base.errors import UserError
from loftshard.data.images.probe import open_vision, refusal
from loftshard.data.tokenize.encode import Encoder
from loftshard.format.reader import ModelFolder
from loftshard.hf.layer.rope import fixed_rope_length
from loftshard.hf.vision.inputs import ImageInputs, showing
from loftshard.model.attention import Segments, TwoWayRuns
from loftshard.model.compute import ModelOptions
from loftshard.model.fused.recipe import Call


class ModelImages:
    def __init__(
        self,
        causal_lm: Any,
        calls: Sequence[Call],
        folder: ModelFolder,
        options: ModelOptions,
        encoder: Encoder,
    ) -> None:
        """`calls` has each layer's in a dry run. They are empty if the model needs transformers' own attention."""
        if (carried := folder.carried()) is None:
            raise UserError(
                f"{folder.path} holds no vision tower, since its source's weights had none. Run `prep` on the whole "
                "model, or remove the records that have images."
            )
        layers = [layer.name for layer in folder.manifest.layers]
        self.vision = vision = open_vision(
            encoder, causal_lm, layers, [carried.path], options.device, options.dtype
        )
        self._causal_lm, windows = causal_lm, {True: set[int | None](), False: set[int | None]()}
        for call, both_ways in zip(calls, vision.both_ways, strict=True):
            windows[both_ways].update(each.window for each in call.values() if isinstance(each, Segments))
        self._two_way = frozenset(windows[True])
        if (any(vision.both_ways) or vision.moves_positions) and not all(calls):
            raise refusal(
                causal_lm.config, "it needs transformers' own attention, with masks or positions for images"
            )
        if windows[True] & windows[False]:
            raise refusal(
                causal_lm.config, "only some layers of one kind let an image's tokens see both ways"
            )
        if vision.moves_positions and fixed_rope_length(causal_lm):
            raise refusal(
                causal_lm.config, "its RoPE has several axes, and also depends on a sequence's length"
            )

    @contextmanager
    def shown(self, inputs: ImageInputs, segments: Segments | None) -> Iterator[Segments | None]:
        if segments and self._two_way:
            segments = replace(
                segments, two_way=TwoWayRuns.of(inputs.runs, self._two_way, inputs.places.device)
            )
        with showing(self._causal_lm, inputs):
            yield segments
