"""Stacked experts, as transformers' experts interface describes them. Its private `_apply_gate` is used only here."""

from typing import Any

from torch import Tensor, nn


def holds_experts(module: nn.Module) -> bool:
    """Whether this is a stack of experts behind that interface, which sets these attributes."""
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "_apply_gate"))


def activate(experts: Any, projected: Tensor) -> Tensor:
    """What an expert does between its two matrices."""
    return experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)
