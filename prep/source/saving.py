"""How transformers would store a model: its checkpoint keys, and which layers it gives to bitsandbytes.

`save_pretrained` undoes the renaming and the stacking of experts that loading does, and other runtimes
expect the result. This module drives that machinery a few tensors at a time.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class SavedGroup:
    """The fewest of the model's tensors that can be saved alone: one, unless a checkpoint joins them."""

    names: tuple[str, ...]
    keys: Shapes  # what the checkpoint holds for them
    converted: bool = False  # split, joined or transposed, and not only renamed


def saved_groups(model: Any, shapes: Shapes) -> list[SavedGroup]:
    """Plan the checkpoint's keys, with no weights. `shapes` is one whole layer, or all outside the layers."""
    blanks = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    together = _tried(model, blanks)
    # With no way back, the model's own names serve: `from_pretrained` reads those too.
    if together is None or _same(together, blanks):
        return [SavedGroup((name,), {name: shape}) for name, shape in shapes.items()]
    unclaimed = _shapes(together)
    groups, joined = [], []
    for name, blank in blanks.items():
        alone = _tried(model, {name: blank})
        if alone and _shapes(alone).items() <= unclaimed.items():
            converted = any(tensor is not blank for tensor in alone.values())
            groups.append(SavedGroup((name,), {key: unclaimed.pop(key) for key in alone}, converted))
        else:
            joined.append(name)
    return [*groups, SavedGroup(tuple(joined), unclaimed, converted=True)] if joined else groups


def as_saved(model: Any, group: SavedGroup, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """The values of `group.keys`, in order, from those of `group.names`."""
    if not group.converted:
        return [tensors[group.names[0]]]
    saved = revert_weight_conversion(model, dict(tensors))
    return [saved[key] for key in group.keys]


def bitsandbytes_candidates(model: Any) -> list[str]:
    """The modules that transformers replaces with 4-bit layers. It leaves subclasses of `nn.Linear` alone."""
    return [
        name
        for name, module in model.named_modules()
        if type(module) is nn.Linear or isinstance(module, Conv1D)
    ]


def bitsandbytes_skips(model: Any, module_name: str, skip_list: Collection[str]) -> bool:
    """Whether a candidate stays as it is. The list's entries are patterns, and the model adds its own."""
    return not should_convert_module(module_name, [*skip_list, *(model._keep_in_fp32_modules or ())])


def _tried(model: Any, blanks: dict[str, Tensor]) -> dict[str, Tensor] | None:
    try:
        return revert_weight_conversion(model, dict(blanks))
    except (RuntimeError, ValueError, LookupError):  # not reversible, or a part of a joined tensor is absent
        return None


def _same(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(first[name] is second[name] for name in first)


def _shapes(tensors: dict[str, Tensor]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
