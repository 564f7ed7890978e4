"""Run a family's own code on a few tokens with stubs for weights, to see what its config and modules do not say."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D

from loftshard.base.errors import first_line
from loftshard.hf.layer.moe import holds_experts

TOKENS = 4


@dataclass(frozen=True)
class DryRun:
    """Exactly one field is set."""

    logits: Tensor | None = None  # [TOKENS, vocabulary]
    failure: str | None = None  # the exception that the model raised, as one line


def dry_run(meta_model: Any, last_token: int = TOKENS, **inputs: Tensor) -> DryRun:
    """One forward pass over one row of tokens. It leaves the model as it was."""
    ids = torch.tensor([[*range(1, TOKENS), last_token]], device="cpu")
    with torch.no_grad(), _stubbed(meta_model):
        try:
            return DryRun(logits=meta_model(input_ids=ids, use_cache=False, **inputs).logits[0].float())
        except Exception as error:  # A family's code may raise anything on stubs. The caller reports it.
            return DryRun(failure=f"{type(error).__name__}: {first_line(error)}")


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Calling `module` runs `forward` inside the block. Its hooks still run, and blocks may nest."""
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        if own is None:
            del module.forward
        else:
            module.forward = own


@contextmanager
def counting_calls(modules: Iterable[nn.Module]) -> Iterator[Counter[nn.Module]]:
    calls: Counter[nn.Module] = Counter()
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: calls.update([module])))
        yield calls


@contextmanager
def _stubbed(meta_model: nn.Module) -> Iterator[None]:
    """Every parameter is an overlapping view of one short vector, and every large GEMM merely copies."""
    modules = list(meta_model.modules())
    slots = [(module, *named) for module in modules for named in module.named_parameters(recurse=False)]
    longest = max(sum(parameter.shape) for _, _, parameter in slots)
    draws = torch.randn(longest, generator=torch.Generator().manual_seed(0), device="cpu")
    pools = {dtype: draws.to(dtype) for dtype in {parameter.dtype for _, _, parameter in slots}}
    with ExitStack() as undo:
        for module in modules:
            if isinstance(module, nn.Linear | Conv1D) and not _is_small_subclass(module):
                width = module.weight.shape[isinstance(module, Conv1D)]
                undo.enter_context(replaced_forward(module, partial(_repeat_to, width)))
            elif holds_experts(module):
                undo.enter_context(replaced_forward(module, lambda hidden_states, *_, **__: hidden_states))
        for module, name, parameter in slots:
            view = pools[parameter.dtype].as_strided(parameter.shape, (1,) * parameter.ndim)
            setattr(module, name, nn.Parameter(view, requires_grad=False))
            undo.callback(setattr, module, name, parameter)
        yield


def _is_small_subclass(linear: Any) -> bool:
    """Such as a router that returns its choices too. It runs as it is."""
    return type(linear) not in (nn.Linear, Conv1D) and linear.weight.numel() < 2**22


def _repeat_to(width: int, x: Tensor) -> Tensor:
    # Small, so that attention looks at every token and not only at the one most like its own.
    return (x / 4).tile(-(-width // x.shape[-1]))[..., :width].contiguous()
