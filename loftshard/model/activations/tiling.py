"""Tiling for stock code: norms, MLPs and MoE blocks run on a tile of tokens at a time, each tile checkpointed.

They treat every token alone, so only their input has to exist whole. The fused layer tiles its own parts, in
`loftshard.model.fused.tiled`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from loftshard.hf.layer.mixers import find_mixers
from loftshard.model.layer import QuantizedLayer


def tile_stock_modules(body: nn.Module, layers: Sequence[QuantizedLayer], tokens: int | None) -> None:
    """Tile the children of `layers` and the other norms of `body`; or, with None, stop."""
    for module, using in _candidates(body, layers):
        if isinstance(module.forward, _Tiled):
            module.forward = module.forward.stock
        if tokens:
            module.forward = _Tiled(module.forward, using, tokens)


def _candidates(body: nn.Module, layers: Sequence[QuantizedLayer]) -> Iterator[tuple[nn.Module, Any]]:
    inside = {module for layer in layers for module in layer.module.modules()}
    yield from (
        (module, nullcontext) for module in body.modules() if module not in inside and _is_norm(module)
    )
    for layer in layers:
        for child in layer.module.children():
            if _is_norm(child):
                yield child, nullcontext
            elif next(child.children(), None) is not None and not find_mixers(child):
                yield child, partial(layer.using, layer.spec.matrices)


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


class _Tiled:
    """A module's `forward`. Only a call with nothing but the hidden states is tiled: attention takes a mask too."""

    def __init__(
        self, stock: Callable[..., Any], using: Callable[[], AbstractContextManager[Any]], tokens: int
    ) -> None:
        self.stock, self._using, self._tokens = stock, using, tokens

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or args[0].ndim != 3 or args[0].shape[:2].numel() <= self._tokens:
            return self.stock(*args, **kwargs)
        run = partial(checkpoint, self._run, use_reentrant=False) if torch.is_grad_enabled() else self._run
        tiles = [run(tile[None]) for tile in args[0].flatten(0, 1).split(self._tokens)]
        if isinstance(tiles[0], Tensor):
            return torch.cat(tiles, -2).view(*args[0].shape[:2], -1)
        # An MoE block may also return its router's scores, with a row for each token.
        output, *more = (
            None if each[0] is None else torch.cat(each, -2) for each in zip(*tiles, strict=True)
        )
        assert output is not None
        return output.view(*args[0].shape[:2], -1), *more

    def _run(self, tile: Tensor) -> Any:
        with self._using():  # Backward runs this again, when the layer's own call is over.
            return self.stock(tile)
