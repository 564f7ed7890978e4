"""Any other child module, or a whole layer, as a part of the fused layer, where it is not compiled.

The family's own code runs under autograd, in a graph of its own, around the quantized matrices.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from loftshard.format.layout import MatrixSpec
from loftshard.model.fused.part import Backward
from loftshard.model.fused.probe.stubs import first
from loftshard.model.fused.projections import Flat
from loftshard.model.fused.recipe import Call, StockRecipe, invoke
from loftshard.model.layer import QuantizedLayer, saving_by_reference

# From the result's gradient to those of the inputs that need one. It adds LoRA's to `Flat.d_lora`.
Gradients = Callable[[Tensor, Flat], Sequence[Tensor]]


class StockPart:
    def __init__(self, layer: QuantizedLayer, recipe: StockRecipe, device: torch.device) -> None:
        self._layer, self._recipe = layer, recipe
        self._code = layer.module.get_submodule(recipe.path) if recipe.path else layer.stock_forward
        prefix = f"{layer.spec.name}.{recipe.path}".rstrip(".")
        self._matrices = [matrix for matrix in layer.spec.matrices if matrix.name.startswith(f"{prefix}.")]

    def __call__(
        self, x: Tensor, call: Call, flat: Flat, *, keep: bool, update: bool
    ) -> tuple[Tensor | None, Backward]:
        shape = call[0].shape

        def run(leaf: Tensor) -> Tensor:
            # A whole layer may change its input in place, and that is what is kept for a recomputation.
            given = leaf if self._recipe.path else leaf.clone()
            return first(invoke(self._code, self._recipe.bind(given, call))).view(shape)

        y, gradients = differentiate(self._layer, self._matrices, run, [x.view(shape)], [True], flat, keep)

        def backward(dy: Tensor, flat: Flat) -> tuple[Tensor, None]:
            return gradients(dy.view(shape), flat)[0].reshape(dy.shape).contiguous(), None

        return y.reshape(x.shape).contiguous(), backward


def differentiate(
    layer: QuantizedLayer,
    matrices: Sequence[MatrixSpec],
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    wanted: Sequence[bool],
    flat: Flat,
    keep: bool,
) -> tuple[Tensor, Gradients]:
    """function(*inputs), which uses `matrices`; and, if it is to `keep` them, the gradients of the `wanted` inputs."""
    inputs = [
        each.detach().requires_grad_(keep and wants) for each, wants in zip(inputs, wanted, strict=True)
    ]
    with torch.set_grad_enabled(keep), ExitStack() as stack:
        if keep:
            stack.enter_context(saving_by_reference(layer.parameters))
        if matrices:
            stack.enter_context(layer.using(matrices))
        if matrices and flat.init is not None:
            stack.enter_context(
                _seeded(inputs[0].device, hash((flat.seed, matrices[0].codes_offset)) % 2**63)
            )
        y = function(*inputs)
    # Edges hold the graph. It needs the memory of neither the output nor the inputs, but for what it has saved.
    leaves = [x for x in inputs if x.requires_grad]
    edges, leaf_edges = (
        [get_gradient_edge(y)] if y.requires_grad else [],
        list(map(get_gradient_edge, leaves)),
    )
    y = y.detach()
    for leaf in leaves:
        leaf.data = leaf.new_empty(0)

    def gradients(dy: Tensor, flat: Flat) -> Sequence[Tensor]:
        trains = flat.d_lora is not None and any(matrix.lora_rank for matrix in matrices)
        trained = [get_gradient_edge(layer.module.get_parameter("lora"))] if trains else []
        found = torch.autograd.grad(edges, [*leaf_edges, *trained], [dy])
        if flat.d_lora is not None and trains:
            flat.d_lora += found[-1]
        return found[: len(leaf_edges)]

    return y, gradients


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    """So that a recomputation draws the same dropout masks."""
    on_host = device.type == "cpu"
    generator = (
        torch.default_generator
        if on_host
        else torch.get_device_module(device).default_generators[device.index]
    )
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)
