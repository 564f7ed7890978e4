"""Recognize RMSNorm, whatever a family calls it."""

from typing import Any

import torch
from torch import Tensor, nn

from train.model.fused.probe.stubs import Mismatch, close, draw, draw_tokens, replaced_tensor, require
from train.model.fused.recipe import Norm


def probe_norm(layer: nn.Module, path: str, width: int) -> Norm:
    module: Any = layer.get_submodule(path)
    otherwise = f"{path} is not an RMSNorm over {width} values"
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    shapes = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    require(epsilon is not None and shapes in ({}, {"weight": (width,)}), otherwise)
    x, weight = draw_tokens(width), draw(width)
    if not shapes:
        candidates, output = [Norm(None, float(epsilon))], module(x.clone())
    else:
        candidates = [Norm(f"{path}.weight", float(epsilon), offset) for offset in (0.0, 1.0)]
        with replaced_tensor(module, "weight", weight):
            output = module(x.clone())
    for norm in candidates:
        if close(output, normalize(x, norm, weight)):
            return norm
    raise Mismatch(otherwise)


def normalize(x: Tensor, norm: Norm, weight: Tensor) -> Tensor:
    gain = None if norm.weight is None else weight + norm.offset
    return torch.nn.functional.rms_norm(x, x.shape[-1:], gain, norm.epsilon)


def looks_like_a_norm(module: nn.Module) -> bool:
    """Or like anything else that changes its input. Dropout, which is off, does not."""
    return bool(module.state_dict()) or hasattr(module, "variance_epsilon") or hasattr(module, "eps")
