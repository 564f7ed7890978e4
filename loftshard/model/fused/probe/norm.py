"""Recognize RMSNorm, whatever a family calls it."""

import inspect
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from loftshard.hf.dry_run import TOKENS
from loftshard.model.fused.probe.stubs import Mismatch, close, draw, draw_tokens, replaced_tensor, require
from loftshard.model.fused.recipe import Norm


def probe_norm(layer: nn.Module, path: str, width: int) -> Norm:
    module: Any = layer.get_submodule(path)
    otherwise = f"{path} is not an RMSNorm over {width} values"
    epsilon = _epsilon(module)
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


def probe_gated_norm(layer: nn.Module, path: str) -> Norm | None:
    """For a module that computes norm(hidden_states) * silu(gate)."""
    module: Any = layer.get_submodule(path)
    epsilon = _epsilon(module)
    gated = list(inspect.signature(module.forward).parameters) == ["hidden_states", "gate"]
    if not gated or epsilon is None or list(module.state_dict()) != ["weight"] or module.weight.ndim != 1:
        return None
    width, norm = len(module.weight), Norm(f"{path}.weight", float(epsilon))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        x, gate, weight = draw_tokens(width), 10 * draw(1, TOKENS, width), draw(width)
    # A family's code may raise anything on stubs.
    with torch.no_grad(), replaced_tensor(module, "weight", weight), suppress(Exception):
        if close(module(x.clone(), gate.clone()), normalize(x, norm, weight) * nn.functional.silu(gate)):
            return norm
    return None


def normalize(x: Tensor, norm: Norm, weight: Tensor) -> Tensor:
    gain = None if norm.weight is None else weight + norm.offset
    return torch.nn.functional.rms_norm(x, x.shape[-1:], gain, norm.epsilon)


def _epsilon(module: nn.Module) -> Any:
    return getattr(module, "variance_epsilon", getattr(module, "eps", None))


def looks_like_a_norm(module: nn.Module) -> bool:
    """Or like anything else that changes its input. Dropout, which is off, does not."""
    return bool(module.state_dict()) or _epsilon(module) is not None
