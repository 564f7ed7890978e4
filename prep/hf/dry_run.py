"""Run a family's own code on a few tokens with no weights, to see what its config and modules do not say."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from prep.hf.moe import holds_experts

TOKENS = 4


def dry_run(skeleton: Any, last_token: int = TOKENS) -> Tensor | None:
    """The logits [TOKENS, vocabulary] of one row, or None if the model cannot run on stand-ins."""
    ids = torch.tensor([[*range(1, TOKENS), last_token]], device="cpu")
    with torch.no_grad(), _stand_ins(skeleton):
        try:
            return skeleton(input_ids=ids, use_cache=False).logits[0].float()
        except Exception:
            return None


def sees_later_tokens(skeleton: Any, first: Tensor | None) -> bool:
    """Whether another last token is seen to change the logits before it. `first` is a plain rehearsal's."""
    second = dry_run(skeleton, TOKENS + 1)
    if first is None or second is None:
        return False
    return bool((first[:-1] - second[:-1]).norm() > 1e-3 * first[:-1].norm())


@contextmanager
def counting_calls(modules: Iterable[nn.Module]) -> Iterator[Counter[nn.Module]]:
    calls: Counter[nn.Module] = Counter()
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: calls.update([module])))
        yield calls


@contextmanager
def _stand_ins(skeleton: nn.Module) -> Iterator[None]:
    """Every parameter is an overlapping view of one short vector, and every large product merely copies."""
    modules = list(skeleton.modules())
    slots = [(module, *named) for module in modules for named in module.named_parameters(recurse=False)]
    longest = max(sum(parameter.shape) for _, _, parameter in slots)
    draws = torch.randn(longest, generator=torch.Generator().manual_seed(0), device="cpu")
    pools = {dtype: draws.to(dtype) for dtype in {parameter.dtype for _, _, parameter in slots}}
    forwards: dict[nn.Module, Any] = {}
    for module in modules:
        if isinstance(module, nn.Linear | Conv1D) and not _is_small_subclass(module):
            forwards[module] = partial(_repeat_to, module.weight.shape[isinstance(module, Conv1D)])
        elif holds_experts(module):
            forwards[module] = lambda hidden_states, *_, **__: hidden_states
    try:
        for module, name, parameter in slots:
            view = pools[parameter.dtype].as_strided(parameter.shape, (1,) * parameter.ndim)
            setattr(module, name, nn.Parameter(view, requires_grad=False))
        for module, forward in forwards.items():
            module.forward = forward
        yield
    finally:
        for module, name, parameter in slots:
            setattr(module, name, parameter)
        for module in forwards:
            vars(module).pop("forward", None)


def _is_small_subclass(linear: Any) -> bool:
    """Such as a router that returns its choices too. It runs as it is."""
    return type(linear) not in (nn.Linear, Conv1D) and linear.weight.numel() < 2**22


def _repeat_to(width: int, x: Tensor) -> Tensor:
    # Small, so that attention looks at every token and not only at the one most like its own.
    return x.index_select(-1, torch.arange(width, device=x.device) % x.shape[-1]) / 4
