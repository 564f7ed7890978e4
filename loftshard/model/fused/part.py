"""What the fused layer asks of the part inside each of its blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from loftshard.model.fused.projections import Flat
from loftshard.model.fused.recipe import Call

# Writes the LoRA gradients that need the part's input, which it is given again so that it need not be kept.
Finish = Callable[[Tensor], None]
# From the update's gradient, which it leaves alone, to the input's. It runs once, and spoils the activations.
# If there is a `Finish`, the input's gradient is a buffer of its own, which the caller may overwrite.
Backward = Callable[[Tensor, Flat], tuple[Tensor, Finish | None]]


@dataclass
class SharedHeads:
    """Stands in a call for the mapping through which layers share keys and values. Each is [tokens, heads, width].

    A layer that reads `heads` leaves their `gradients`. One that leaves `heads` is given the other layers' `gradients`.
    """

    heads: Sequence[Tensor] = ()
    gradients: Sequence[Tensor | None] = ()


class Part(Protocol):
    def __call__(
        self, x: Tensor, call: Call, flat: Flat, *, keep: bool, update: bool
    ) -> tuple[Tensor | None, Backward]:
        """From x to the update, both contiguous [tokens, width]. `call` is the layer's.

        `keep` says whether the backward will be used, and `update` whether the update will.
        """
