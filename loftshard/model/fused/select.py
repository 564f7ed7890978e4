"""Let the fused layer take over wherever it computes exactly what the stock layer does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from loftshard.hf.dry_run import TOKENS
from loftshard.kernels.dispatch import why_not_triton
from loftshard.model.attention import Segments
from loftshard.model.compute import LayerPath
from loftshard.model.fused.gated_norms import swap_gated_norms
from loftshard.model.fused.probe.layer import probe_layer
from loftshard.model.fused.recipe import (
    AttentionRecipe,
    Block,
    Call,
    LatentAttentionRecipe,
    LayerRecipe,
    StockRecipe,
    as_call,
)
from loftshard.model.layer import QuantizedLayer


def fuse(layers: Sequence[QuantizedLayer], given: Sequence[Call]) -> tuple[LayerPath, ...]:
    """Call this once the matrices are swapped. Returns the path that each layer takes in a training step.

    Each layer is `given` its call in a dry run with attention over `cu_seqlens`; an empty one, if there was none.
    """
    recipes = [_recipe(layer, call) for layer, call in zip(layers, given, strict=True)]
    sites = [
        (layer, part, call)
        for layer, recipe, call in zip(layers, recipes, given, strict=True)
        if not isinstance(recipe, str) and layer.options.compile and not _trains_weights(layer)
        for part in _stock_parts(recipe)
    ]
    if sites:
        from loftshard.model.compiled.choose import compile_stock_code  # The compiler is slow to import.

        found = {id(site[1]): part for site, part in zip(sites, compile_stock_code(sites), strict=True)}
        recipes = [r if isinstance(r, str) else _with_parts(r, found) for r in recipes]
    return tuple(_install(*each) for each in zip(layers, recipes, given, strict=True))


def _recipe(layer: QuantizedLayer, call: Call) -> LayerRecipe | str:
    options = layer.options
    if not options.fuse:
        return "fusion is turned off"
    if reason := why_not_triton(options.device):
        return reason
    if layer.full_weights and options.dtype is not torch.bfloat16:
        # `packed` is then held widened, and the fused layer reads it as stored.
        return "its full weights are trained"
    if not call:
        return "it uses transformers' own attention"
    recipe, shape = probe_layer(layer, call), call[0].shape
    if isinstance(recipe, str) and shape[:-1] == (1, TOKENS):
        whole = StockRecipe("", {key: key for key in call}, {}, frozenset(call), recipe)
        return LayerRecipe(shape[-1], (Block(None, whole, None, 1.0),), None)
    return recipe


def _stock_parts(recipe: LayerRecipe) -> list[StockRecipe]:
    return [block.part for block in recipe.blocks if isinstance(block.part, StockRecipe)]


def _with_parts(recipe: LayerRecipe, by_id: Mapping[int, StockRecipe]) -> LayerRecipe:
    return replace(
        recipe, blocks=tuple(replace(b, part=by_id.get(id(b.part), b.part)) for b in recipe.blocks)
    )


def _trains_weights(layer: QuantizedLayer) -> bool:
    spec = layer.spec
    return any(name.startswith(f"{spec.name}.") and name != spec.lora_name for name in layer.options.trained)


def _install(layer: QuantizedLayer, recipe: LayerRecipe | str, call: Call) -> LayerPath:
    if isinstance(recipe, str):
        return LayerPath("stock", recipe)
    for part in (parts := _stock_parts(recipe)):
        swap_gated_norms(layer, part.path)
    if recipe.whole and not recipe.whole.compiled:
        return LayerPath("stock", recipe.whole.reason)
    # Installed even where training cannot use it: evaluation has no gradients.
    layer.fused = _Gate(layer, recipe, call)
    if _trains_weights(layer):
        return LayerPath("stock", "its full weights are trained")
    children = frozenset(name for name, _ in layer.module.named_children())
    if recipe.whole:
        return LayerPath("compiled", compiled_parts=children)
    if not parts:
        return LayerPath("fused", fused_parts=children)
    names = " and ".join(f"compiled {part.path}" if part.compiled else part.path for part in parts)
    reason = "; ".join(part.reason for part in parts if not part.compiled) or None
    compiled = frozenset(part.path for part in parts if part.compiled)
    return LayerPath(f"fused around {names}", reason, children - {part.path for part in parts}, compiled)


class _Gate:
    """Passes on the calls that the fused layer can serve, and returns None for the others."""

    def __init__(self, layer: QuantizedLayer, recipe: LayerRecipe, probed: Call) -> None:
        self._layer, self._recipe, self._keys = layer, recipe, frozenset(probed)
        self._segments = [key for key, value in probed.items() if isinstance(value, Segments)]
        attention = [
            b.part for b in recipe.blocks if isinstance(b.part, AttentionRecipe | LatentAttentionRecipe)
        ]
        self._angles = {part.angles: part.angle_width for part in attention if part.angles is not None}
        self._fused: dict[tuple[Any, ...], Callable[[Call], Tensor]] = {}  # by `mode` below

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer, call = self._layer, as_call(args, kwargs)
        if not self._is_like_the_probed(call) or (torch.is_grad_enabled() and self._trains_more(call)):
            return None
        whole = self._recipe.whole
        if whole and layer.tile_tokens and call[0].shape[:2].numel() > layer.tile_tokens:
            return None  # The stock layer's children are tiled.
        if (mode := (layer.eight_bit, layer.dropout, layer.tile_tokens)) not in self._fused:
            from loftshard.model.fused.layer import FusedLayer

            self._fused[mode] = FusedLayer(layer, self._recipe, call[0].device)
        output, extra = self._fused[mode](call), whole.compiled.code.extra_outputs if whole else None
        return output if extra is None else (output, *[None] * extra)

    def __repr__(self) -> str:
        return repr(self._recipe)

    def forget_parameters(self) -> None:
        self._fused.clear()

    def _is_like_the_probed(self, call: Call) -> bool:
        return (
            call[0].dtype is self._layer.options.dtype
            and call.keys() >= self._keys
            and all(isinstance(call[key], Segments) for key in self._segments)
            and all(call[key][0].shape[1:] == (call[0].shape[1], n) for key, n in self._angles.items())
            and not any(isinstance(value, Cache) for value in call.values())
        )

    def _trains_more(self, call: Call) -> bool:
        """Whether anything but the hidden states and `lora` needs a gradient."""
        served = call[0], getattr(self._layer.module, "lora", None)
        return any(
            isinstance(value, Tensor) and value.requires_grad and not any(value is own for own in served)
            for value in (*self._layer.parameters, *call.values())
        )
