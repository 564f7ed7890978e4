"""Find out, by trying, which gate a stack of experts applies, so that a kernel can apply it instead."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from loftshard.hf.layer.moe import activate
from loftshard.kernels.moe.gate import Gate

_LARGE = 1e4  # beyond any clamp
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def probe_gate(experts: Any, width: int) -> Gate | None:
    """None if no `Gate` gives the module's results, or if its gate has parameters of its own."""
    if not experts.has_gate or any(not name.endswith("_proj_bias") for name, _ in experts.named_parameters()):
        return None
    sizes = torch.tensor([[0.1], [1.0], [10.0], [1000.0]], dtype=torch.float64, device="cpu")
    gate_up = sizes * torch.randn(4, 2 * width, generator=torch.Generator().manual_seed(0), device="cpu")
    expected = activate(experts, gate_up.clone())
    fitting = (g for g in _candidates(experts, width) if torch.allclose(g(gate_up), expected, 1e-5, 1e-7))
    return next(fitting, None)


def _candidates(experts: Any, width: int) -> Iterator[Gate]:
    yield Gate()
    yield Gate(_GELU_SLOPE, _GELU_SLOPE * 0.044715)
    # Otherwise the constants are read from the gate's values at four points (g, u).
    points = torch.tensor([[1, 0], [1, 1], [1, _LARGE], [1, -_LARGE]], dtype=torch.float64, device="cpu")
    for interleaved in (False, True):
        rows = points.repeat(1, width) if interleaved else points.repeat_interleave(width, 1)
        at_zero, at_one, highest, lowest = activate(experts, rows)[:, 0].tolist()
        sigmoid = at_one - at_zero
        with suppress(ArithmeticError, ValueError):
            slope, shift = math.log(sigmoid / (1 - sigmoid)), at_zero / sigmoid
            limit = round((highest - lowest) / (2 * sigmoid), 6)
            yield Gate(
                round(slope, 6), 0.0, round(shift, 6), limit if limit < _LARGE / 2 else None, interleaved
            )
