"""Any other child module as a part of the fused layer, such as an MoE block or a gated delta rule.

The family's own code runs under autograd, in a graph of its own, around the quantized matrices.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from loftshard.model.fused.part import Backward
from loftshard.model.fused.probe.stubs import first
from loftshard.model.fused.projections import Flat
from loftshard.model.fused.recipe import Call, StockRecipe, invoke
from loftshard.model.layer import QuantizedLayer, saving_by_reference


class StockPart:
    def __init__(self, layer: QuantizedLayer, recipe: StockRecipe, device: torch.device) -> None:
        self._layer, self._recipe, self._module = layer, recipe, layer.module.get_submodule(recipe.path)
        prefix = f"{layer.spec.name}.{recipe.path}."
        self._matrices = [matrix for matrix in layer.spec.matrices if matrix.name.startswith(prefix)]
        self._adapted = any(matrix.lora_rank for matrix in self._matrices)

    def __call__(
        self, x: Tensor, call: Call, flat: Flat, *, keep: bool, update: bool
    ) -> tuple[Tensor | None, Backward]:
        layer, shape = self._layer, call[0].shape
        leaf = x.view(shape).detach().requires_grad_(keep)
        seed = hash((flat.seed, self._matrices[0].codes_offset)) % 2**63
        with (
            torch.set_grad_enabled(keep),
            saving_by_reference(layer.parameters) if keep else nullcontext(),
            _seeded(x.device, seed) if flat.init is not None else nullcontext(),
            layer.using(self._matrices),
        ):
            y = first(invoke(self._module, self._recipe.bind(leaf, call))).view(shape)
        # The edge holds the graph, without the output's memory.
        edges = [get_gradient_edge(y)] if keep else []

        def backward(dy: Tensor, flat: Flat) -> tuple[Tensor, None]:
            trained = (
                [layer.module.get_parameter("lora")] if self._adapted and flat.d_lora is not None else []
            )
            dx, *d_lora = torch.autograd.grad(edges, [leaf, *trained], [dy.view(shape)])
            if flat.d_lora is not None and d_lora:
                flat.d_lora += d_lora[0]
            return dx.reshape(dy.shape).contiguous(), None

        return y.detach().reshape(x.shape).contiguous(), backward


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    """So that a recomputation draws the same dropout masks."""
    generator = (
        torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    )
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)
