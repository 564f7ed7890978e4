"""The stock layer in plain PyTorch, with none of our kernels: what the checks compare with."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from loftshard.format.layout import MatrixSpec
from loftshard.hf.dry_run import replaced_forward
from loftshard.model.layer import LowBitLinear, QuantizedLayer
from loftshard.model.proof.gemms import plain_product


@contextmanager
def plain_matrices(layer: QuantizedLayer) -> Iterator[None]:
    """Stacked experts have a check of their own. Attention and mixers go by `Segments.plain`."""
    with ExitStack() as stack:
        for module in layer.module.modules():
            if isinstance(module, LowBitLinear):
                stack.enter_context(replaced_forward(module, partial(_linear, module)))
        yield


def _linear(module: LowBitLinear, x: Tensor) -> Tensor:
    own, spec, flat = module.layer.operands[module.spec.name], module.spec, x.reshape(-1, x.shape[-1])
    y = _Product.apply(flat, own.packed, spec)
    if own.lora_a is not None and own.lora_b is not None:
        y = y.addmm(flat @ own.lora_a.T, own.lora_b.T, alpha=spec.lora_scale)
    return (y if module.bias is None else y + module.bias).view(*x.shape[:-1], -1)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, spec: MatrixSpec) -> Tensor:
        ctx.matrix = packed, spec
        return plain_product(x, packed, spec, False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return plain_product(dy, *ctx.matrix, True), None, None  # type: ignore[call-arg]
