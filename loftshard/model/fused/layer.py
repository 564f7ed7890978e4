"""A whole decoder layer as one autograd function, composed from its recipe, with its backward written out.

Backward overwrites activations with their gradients. It gets a part's normed input back from the kernel that
differentiates the norm, so that is never kept. A recomputation stops short of the last matrix if it can.
"""

from collections.abc import MutableMapping
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from loftshard.kernels.rms_norm import RmsNorm
from loftshard.model.fused.attention import Attention
from loftshard.model.fused.experts import Experts
from loftshard.model.fused.latent_attention import LatentAttention
from loftshard.model.fused.layer_input import LayerInput
from loftshard.model.fused.mlp import Mlp
from loftshard.model.fused.part import Backward, Part, SharedHeads
from loftshard.model.fused.projections import Flat
from loftshard.model.fused.recipe import (
    AttentionRecipe,
    Call,
    ExpertsRecipe,
    LatentAttentionRecipe,
    LayerInputRecipe,
    LayerRecipe,
    MlpRecipe,
    Norm,
    StockRecipe,
)
from loftshard.model.fused.stock import StockPart
from loftshard.model.fused.tiled import Tiled
from loftshard.model.layer import QuantizedLayer

_PARTS: dict[type, Any] = {
    AttentionRecipe: Attention,
    LatentAttentionRecipe: LatentAttention,
    MlpRecipe: Mlp,
    LayerInputRecipe: LayerInput,
    ExpertsRecipe: Experts,
    StockRecipe: StockPart,
}


@dataclass(frozen=True)
class _Block:
    before: RmsNorm | None
    part: Part
    after: RmsNorm | None
    multiplier: float


# What a block keeps: its input, its part's backward, and the input of the norm after that.
_Kept = tuple[Tensor, Backward, Tensor | None]


class FusedLayer:
    """Computes with the layer's dropout, 8-bit type and tiling as they were when it was made."""

    def __init__(self, layer: QuantizedLayer, recipe: LayerRecipe, device: torch.device) -> None:
        self._layer, self._recipe, module = layer, recipe, layer.module
        self._sharing, self._adds = recipe.sharing, recipe.whole is None
        # Parameters, never views of them: ZeRO-3 frees their data between forward and backward.
        self._packed: Tensor = module.get_parameter("packed")
        self._lora: Tensor | None = getattr(module, "lora", None)
        self._init: Tensor | None = getattr(module, "lora_start", None) if layer.dropout else None

        def norm(found: Norm | None) -> RmsNorm | None:
            return (
                RmsNorm(recipe.width, found.epsilon, layer.tensor(found.weight), found.offset)
                if found
                else None
            )

        def part(found: Any) -> Part:
            whole = _PARTS[type(found)](layer, found, device)
            if isinstance(found, StockRecipe) and found.compiled:
                from loftshard.model.compiled.part import CompiledPart

                return CompiledPart(layer, found.compiled, whole, device)
            by_token = isinstance(found, MlpRecipe | ExpertsRecipe)
            return Tiled(whole, layer.tile_tokens) if by_token and layer.tile_tokens else whole

        self._blocks = [
            _Block(norm(b.before), part(b.part), norm(b.after), b.multiplier) for b in recipe.blocks
        ]

    def __call__(self, call: Call) -> Tensor:
        keep = torch.is_grad_enabled() and call[0].requires_grad and not self._layer.recompute
        seed = 0 if self._init is None else int(torch.randint(2**62, (), device="cpu"))
        # Backward keeps the call. A mapping in it would keep later layers' graphs, which keep this one: for ever.
        given, call = call, {key: {} if isinstance(v, MutableMapping) else v for key, v in call.items()}
        if (sharing := self._sharing) is None:
            return _LayerFunction.apply(call[0], self._lora, self, call, seed, keep, SharedHeads())[0]
        # The mapping holds them as [rows, heads, length, width].
        mapping = given[sharing.mapping]
        shared = call[sharing.mapping] = SharedHeads()
        read = (
            [heads.transpose(1, 2).flatten(0, 1) for heads in mapping[sharing.entry]] if sharing.reads else []
        )
        output, *left = _LayerFunction.apply(call[0], self._lora, self, call, seed, keep, shared, *read)
        if left:
            mapping[sharing.entry] = tuple(
                heads.unflatten(0, output.shape[:2]).transpose(1, 2) for heads in left
            )
        return output

    def forward(self, call: Call, seed: int, keep: bool) -> tuple[Tensor, list[_Kept]]:
        x, update, kept = self._run(call, self._gathered(seed), keep, finish=True)
        assert update is not None
        # Not a view, which autograd would not let a later layer change in place.
        output = (update + x if self._adds else update).view(call[0].shape).detach()
        if self._recipe.scalar:
            output *= getattr(self._layer.module, self._recipe.scalar)
        return output, kept

    def backward(
        self, call: Call, seed: int, kept: list[_Kept], dy: Tensor, trains: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of the input and of `lora`. It empties `kept`, and recomputes if that is empty."""
        flat = self._gathered(seed)
        if trains and flat.lora is not None:
            flat.d_lora = torch.zeros_like(flat.lora)
        if not kept:
            flat.held = {}
            kept = self._run(call, flat, keep=True, finish=self._blocks[-1].after is not None)[2]
        if self._recipe.scalar:
            dy = dy * getattr(self._layer.module, self._recipe.scalar).to(dy.dtype)
        for block in reversed(self._blocks):
            dy = self._block_backward(block, kept, dy, flat)
        return dy, flat.d_lora

    def _gathered(self, seed: int) -> Flat:
        lora, init = (None if flat is None else flat.data for flat in (self._lora, self._init))
        # A kernel would misread any other without a word.
        assert lora is None or lora.dtype is self._layer.options.dtype, "LoRA's factors must keep their dtype"
        return Flat(self._packed, lora, seed, init)

    def _run(
        self, call: Call, flat: Flat, keep: bool, finish: bool
    ) -> tuple[Tensor, Tensor | None, list[_Kept]]:
        """The last block's input and, if it is to `finish`, its update; and what backward needs."""
        x, update, kept = call[0].detach().flatten(0, 1).contiguous(), None, []
        for block in self._blocks:
            if update is None:
                normed = block.before.forward(x) if block.before else x
            elif block.before:
                x, normed = block.before.add_and_forward(x, update)
            else:
                x = normed = x + update
            del update
            wanted = finish or block is not self._blocks[-1]
            update, backward = block.part(normed, call, flat, keep=keep, update=wanted)
            if keep:
                kept.append((x, backward, update if block.after else None))
            del normed, backward
            if update is not None and block.after:
                update = block.after.forward(update)
            if update is not None and block.multiplier != 1:
                update = update * block.multiplier
        return x, update, kept

    def _block_backward(self, block: _Block, kept: list[_Kept], dy: Tensor, flat: Flat) -> Tensor:
        x, backward, update = kept.pop()
        gradient = dy if block.multiplier == 1 else dy * block.multiplier
        if block.after and update is not None:
            gradient = block.after.backward(update, gradient)
        del update
        gradient, finish = backward(gradient, flat)
        if not self._adds:
            return gradient
        dx = block.before.backward(x, gradient, dy, finish is not None) if block.before else gradient + dy
        if finish:
            finish(gradient if block.before else x)
        return dx


class _LayerFunction(torch.autograd.Function):
    """Keys and values that the layer reads are its last inputs, and those that it leaves are its last outputs."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, lora: Tensor | None, layer: FusedLayer, call: Call, seed: int, keep: bool,
        shared: SharedHeads, *read: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        ctx.save_for_backward(hidden, *read)
        ctx.set_materialize_grads(False)
        ctx.layer, ctx.call, ctx.seed, ctx.shared = layer, {**call, 0: None}, seed, shared
        ctx.context = copy_context()  # A recomputed stock part must see the same, in autograd's thread.
        shared.heads = [heads.detach() for heads in read]
        output, ctx.kept = layer.forward(call, seed, keep)
        # Aliases, because the graph would never be freed if `kept` held an output itself.
        left, shared.heads = [] if read else [heads.detach() for heads in shared.heads], ()
        return output, *left

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor | None, *d_left: Tensor | None) -> tuple[Tensor | None, ...]:
        (hidden, *read), shared = ctx.saved_tensors, ctx.shared
        dy = (torch.zeros_like(hidden) if d_output is None else d_output).flatten(0, 1).contiguous()
        shared.heads, shared.gradients = [heads.detach() for heads in read], d_left
        dx, d_lora = ctx.context.run(
            ctx.layer.backward, {**ctx.call, 0: hidden}, ctx.seed, ctx.kept, dy, ctx.needs_input_grad[1]
        )
        d_read = [shared.gradients[index].view(heads.shape) for index, heads in enumerate(read)]
        shared.heads = shared.gradients = ()
        return dx.view(hidden.shape), d_lora, None, None, None, None, None, *d_read
