"""The stacked experts of an MoE layer, as transformers' experts interface describes them."""

import copy
from functools import partial
from typing import Any

import torch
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


def adopt_dense_experts(module: Any, experts_per_token: int) -> None:
    """Put a stack behind the interface, if it is one that takes every token once for each expert.

    Such a stack gets [experts × tokens, width], scaled by the router's scores, so all but the chosen rows are zero.
    With no bias those stay zero, and only the chosen ones need computing.
    """
    if holds_experts(module) or not _is_dense_stack(module):
        return
    count = len(module.gate_up_proj)

    def places(experts: Tensor) -> Tensor:
        tokens = len(experts) // experts_per_token
        return experts[:, 0] * tokens + torch.arange(tokens, device=experts.device).repeat(experts_per_token)

    def choose(_: nn.Module, args: tuple[Tensor]) -> tuple[Tensor, ...]:
        used = args[0].view(count, -1, args[0].shape[-1]).any(-1)
        experts = used.float().topk(experts_per_token, dim=0).indices.reshape(-1, 1)
        return args[0][places(experts)], experts, args[0].new_ones(experts.shape)

    def spread(_: nn.Module, args: tuple[Tensor, ...], rows: Tensor) -> Tensor:
        whole = rows.new_zeros(count * len(rows) // experts_per_token, rows.shape[-1])
        return whole.index_copy(0, places(args[1]), rows)

    module.has_gate, module.has_bias, module.is_transposed = True, False, True
    module._apply_gate, module.forward = partial(_gated, module), partial(_run_experts, module)
    module.register_forward_pre_hook(choose)
    module.register_forward_hook(spread)


def is_adopted(experts: nn.Module) -> bool:
    """Whether only `adopt_dense_experts` gave it the interface, which transformers' own model then lacks."""
    return "_apply_gate" in vars(experts)


def _is_dense_stack(module: Any) -> bool:
    """Try its `forward` on two small experts."""
    shapes = {name: parameter.ndim for name, parameter in module.named_parameters(recurse=False)}
    if shapes != {"gate_up_proj": 3, "down_proj": 3}:
        return False
    first, second, x = torch.linspace(-1, 1, 48, device="cpu").cos().view(3, 2, 8).unbind()
    probe = copy.copy(module)
    probe._parameters = {"gate_up_proj": first.view(2, 2, 4), "down_proj": second[:, :4].reshape(2, 2, 2)}
    probe.hidden_size, rows = 2, x.reshape(8, 2)
    experts = torch.arange(8, device="cpu")[:, None] // 4
    try:
        return torch.allclose(probe.forward(rows), _run_experts(probe, rows, experts, rows.new_ones(8, 1)))
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False


def _gated(module: Any, projected: Tensor) -> Tensor:
    gate, up = projected.chunk(2, dim=-1)
    return module.act_fn(gate) * up


def _run_experts(module: Any, rows: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    output = torch.zeros_like(rows)
    for expert in experts.unique():
        own = experts[:, 0] == expert
        output[own] = _gated(module, rows[own] @ module.gate_up_proj[expert]) @ module.down_proj[expert]
    return output * weights
