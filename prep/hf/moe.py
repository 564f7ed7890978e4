"""The stacked experts of an MoE layer, as transformers' experts interface describes them."""

from typing import Any

from torch import Tensor, nn


def holds_experts(module: nn.Module) -> bool:
    """Whether this is a stack of experts behind that interface, which sets these attributes."""
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "_apply_gate"))


def activate(experts: Any, projected: Tensor) -> Tensor:
    """What an expert does between its two matrices."""
    return experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)


def has_output_norm(experts: nn.Module) -> bool:
    """Whether each expert's output is normalized before the router's weight is applied."""
    return bool(getattr(experts, "has_post_expert_norm", False))


def normalize_output(experts: Any, rows: Tensor, expert_of_row: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(rows, expert_of_row)
