"""Stack experts that a checkpoint keeps as separate linear layers, where transformers has no conversion for it.

Quantizers split a model's stacked experts that way, since they work on linear layers.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from loftshard.hf.stored.files import StoredTensor

_EXPERT = re.compile(r"(.+)\.\d+\.(gate|up|down)_proj\.weight")
_PARTS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


def stack_experts(model: Any, loose: Mapping[str, StoredTensor]) -> dict[str, tuple[StoredTensor, list[str]]]:
    """For each of the model's stacks that these tensors make whole: the stack, and the names that it takes."""
    modules, stacks = dict(model.named_modules()), {}
    for path in dict.fromkeys(found[1] for name in loose if (found := _EXPERT.fullmatch(name))):
        module: Any = modules.get(path)
        if not hasattr(module, "is_transposed") or not getattr(module, "is_concatenated", True):
            continue
        for attribute, stack in module.named_parameters(recurse=False):
            names = [
                f"{path}.{expert}.{part}_proj.weight"
                for expert in range(len(stack))
                for part in _PARTS.get(attribute, ())
            ]
            shape = (stack.mT if module.is_transposed else stack).shape
            if names and all(name in loose for name in names):
                parts = [loose[name] for name in names]
                if {part.shape for part in parts} == {(shape[1] // len(_PARTS[attribute]), shape[2])}:
                    read = partial(_read, parts, shape, module.is_transposed)
                    whole = StoredTensor(parts[0].path, parts[0].dtype, tuple(stack.shape), read)
                    stacks[f"{path}.{attribute}"] = whole, names
    return stacks


def _read(parts: list[StoredTensor], shape: torch.Size, transposed: bool) -> Tensor:
    stack = torch.cat([part.read() for part in parts]).view(shape)
    return stack.mT.contiguous() if transposed else stack
