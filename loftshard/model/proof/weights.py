"""Random weights for a layer that has none yet."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from loftshard.format.codes import LARGEST_LEVEL
from loftshard.format.layout import LayerSpec
from loftshard.format.matrix import view_lora, view_matrix
from loftshard.model.fused.probe.stubs import replaced_tensor
from loftshard.model.layer import QuantizedLayer


@contextmanager
def random_weights(layer: QuantizedLayer, width: int, generator: torch.Generator) -> Iterator[None]:
    """Each matrix roughly keeps the size of its input, and its adapter is half as large as its codes."""
    dtype, device = layer.options.dtype, generator.device
    with ExitStack() as stack:
        stack.callback(layer.forget_parameters)
        for name, meta in list(layer.module.named_parameters()):
            if name == "packed":
                value = _packed(layer.spec, generator)
            elif name == "lora":
                value = _lora(layer.spec, dtype, generator)
            else:
                value = torch.randn(meta.shape, generator=generator, dtype=dtype, device=device)
                value *= meta.shape[-1] ** -0.5 if meta.ndim > 1 else 0.05
                if meta.ndim == 1 and not name.endswith("bias"):
                    value += (
                        1 if len(meta) == width else 0.25
                    )  # Larger gains on its heads make attention erratic.
            stack.enter_context(replaced_tensor(layer.module, name, value)).requires_grad_(name == "lora")
        layer.forget_parameters()
        yield


def _packed(layer: LayerSpec, generator: torch.Generator) -> Tensor:
    packed = torch.empty(layer.packed_bytes // 8, dtype=torch.int64, device=generator.device)
    packed.random_(-(2**63), None, generator=generator)
    for spec in layer.matrices:
        matrix, size = view_matrix(packed, spec), spec.columns**-0.5
        if matrix.block_scales is None:
            matrix.codes.view(torch.bfloat16).normal_(std=size, generator=generator)
        elif matrix.row_scales is None:
            matrix.block_scales.normal_(std=2 * size, generator=generator)
        else:
            matrix.block_scales.clamp_(min=-LARGEST_LEVEL)
            matrix.row_scales.uniform_(3, 5, generator=generator).mul_(size / LARGEST_LEVEL**2)
    return packed.view(torch.bfloat16)


def _lora(layer: LayerSpec, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    lora = torch.zeros(layer.lora_elements, dtype=dtype, device=generator.device)
    for spec in (spec for spec in layer.matrices if spec.lora_rank):
        a, b = view_lora(lora, spec)
        a.normal_(std=spec.columns**-0.5, generator=generator)
        b.normal_(std=0.5 * spec.lora_rank**-0.5 / spec.lora_scale, generator=generator)
    return lora
