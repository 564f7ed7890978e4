"""Sample from the model that is being trained: the same codes and the same unmerged adapter, between two steps.

Where the packed model fits each rank, its weights are gathered once, and ranks decode with no collective. Where it
does not, each layer is gathered for each token, so all ranks must make equally many forward passes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from loftshard.base.console import note
from loftshard.decode.decoder import Decoder
from loftshard.decode.request import Completion, Request
from loftshard.decode.sampling import Sampling
from loftshard.model.memory_estimate import DECODING_BYTES
from train.memory.room import spare_memory_bytes
from train.zero.engine import Engine

_STREAMED = "the packed model does not fit one device, so each layer is gathered for each token"


class Policy:
    def __init__(self, temperature: float) -> None:
        self._sampling = Sampling(temperature)
        self._decoders: dict[bool, Decoder] = {}  # by whether the weights are whole

    def complete(self, engine: Engine, requests: Sequence[Request]) -> list[Completion]:
        """In the requests' order. Every rank calls this, with its own requests or none."""
        model, world = engine.partitions.model, engine.partitions.world
        whole = min(world.each(fits_whole(engine))) > 0
        if is_new := whole not in self._decoders:
            self._decoders[whole] = Decoder(model, why_stock=None if whole else _STREAMED)
        decoder = self._decoders[whole]
        # Steps of a few tokens gain nothing from 8 bits, and evaluation shares the CUDA graphs.
        with model.without_eight_bit(), engine.all_gathered() if whole else _in_lockstep(engine):
            completions = sorted(decoder.decode(requests, self._sampling), key=lambda each: each.index)
        if is_new and world.is_main:
            note(f"Decoding: {decoder.path}.")
        return completions


def fits_whole(engine: Engine) -> bool:
    world, needed = engine.partitions.world, engine.streamed_bytes
    return not needed or needed + DECODING_BYTES * (world.device.type != "cpu") <= spare_memory_bytes(world)


@contextmanager
def _in_lockstep(engine: Engine) -> Iterator[None]:
    """Before each pass, the ranks count those that still decode. One that is done makes idle passes until all are."""
    world = engine.partitions.world

    def announce(*_: Any) -> None:
        world.sum(1)

    with engine.evaluating() as model:
        with model.causal_lm.register_forward_pre_hook(announce):
            yield
        while world.sum(0)[0]:
            model.causal_lm(
                input_ids=torch.zeros((1, 2), dtype=torch.int64, device=world.device), use_cache=True
            )
