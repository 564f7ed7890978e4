"""A part that treats every token alone, run on a tile of tokens at a time.

Only its input is kept. Backward recomputes each tile and differentiates it at once, so the wide activations of an
MLP never exist for the whole sequence.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from loftshard.model.fused.part import Backward, Part
from loftshard.model.fused.projections import Flat
from loftshard.model.fused.recipe import Call


@dataclass(frozen=True)
class Tiled:
    part: Part
    tokens: int  # in a tile

    def __call__(
        self, x: Tensor, call: Call, flat: Flat, *, keep: bool, update: bool
    ) -> tuple[Tensor | None, Backward]:
        if len(x) <= self.tokens:
            return self.part(x, call, flat, keep=keep, update=update)
        tiles = [slice(start, start + self.tokens) for start in range(0, len(x), self.tokens)]
        y = torch.empty_like(x) if update else None
        if y is not None:
            for tile in tiles:
                own = replace(flat, first_token=tile.start, held=None)
                y[tile] = self.part(x[tile], call, own, keep=False, update=True)[0]  # type: ignore[assignment]

        def backward(dy: Tensor, flat: Flat) -> tuple[Tensor, None]:
            dx = torch.empty_like(x)
            total = None if flat.d_lora is None else torch.zeros_like(flat.d_lora, dtype=torch.float32)
            for tile in tiles:
                d_lora = None if flat.d_lora is None else torch.zeros_like(flat.d_lora)
                own = replace(flat, first_token=tile.start, held={}, d_lora=d_lora)
                dx[tile] = self._gradient(x[tile], dy[tile], call, own)
                if total is not None and d_lora is not None:
                    total += d_lora
            if total is not None and flat.d_lora is not None:
                flat.d_lora += total
            return dx, None

        return y, backward

    def _gradient(self, x: Tensor, dy: Tensor, call: Call, flat: Flat) -> Tensor:
        dx, finish = self.part(x, call, flat, keep=True, update=False)[1](dy, flat)
        if finish:
            finish(x)
        return dx
