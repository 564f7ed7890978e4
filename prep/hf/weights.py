"""Read a checkpoint's tensors under the names and shapes that the model has.

Checkpoint keys are not parameter names: transformers renames them and stacks experts as it loads.
This module drives that same machinery one tensor at a time; `saving` drives it the other way.

How transformers would store a model: its checkpoint keys, and which layers it gives to bitsandbytes.

`save_pretrained` undoes the renaming and the stacking of experts that loading does, and other runtimes
expect the result. This module drives that machinery a few tensors at a time.
"""

import copy
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from prep.console import warn
from prep.errors import UserError
from prep.format.safetensors_io import TensorFile

_FULL_PRECISION = ("BF16", "F16", "F32", "F64")


def all_finite(tensor: Tensor) -> bool:
    # NaN and infinity both reach the extremes, which need no temporary of the tensor's size.
    return not tensor.numel() or all(map(torch.isfinite, tensor.aminmax()))


@dataclass
class _Recipe:
    """The stored tensors that make one of the model's, or several where a converter splits them."""

    first_name: str
    converter: Any  # None where the key is only renamed
    keys: list[tuple[str, str | None]] = field(default_factory=list)  # each with the pattern that it matched


class Checkpoint:
    def __init__(self, model: Any, paths: Iterable[Path], aliases: dict[str, tuple[str, ...]]) -> None:
        files = [TensorFile(path, "Download or copy the model again.") for path in paths]
        self._file_of = {key: file for file in files for key in file.entries}
        self._model = model
        self._expected = model.state_dict()
        self._recipes, strays = self._match_keys()
        for name, others in aliases.items():
            self._resolve_tie(name, others)
        for name, _ in model.named_parameters():
            self._check_header(name)
        self._warn_of_strays(strays)

    def __contains__(self, name: str) -> bool:
        return name in self._recipes

    def read(self, name: str) -> Tensor:
        """One parameter or buffer, on the CPU, in the checkpoint's dtype. NaN and infinity are refused."""
        recipe = self._recipes[name]
        tensor = (
            self._read_key(recipe.keys[0][0]) if recipe.converter is None else self._convert(recipe)[name]
        )
        self._check_shape(name, tuple(tensor.shape))
        return tensor

    def _read_key(self, key: str) -> Tensor:
        file = self._file_of[key]
        tensor = file.read(key)
        if tensor.is_floating_point() and not all_finite(tensor):
            raise file.fault(f"has NaN or infinite weights in {key}")
        return tensor

    def _convert(self, recipe: _Recipe) -> dict[str, Tensor]:
        converter = copy.deepcopy(recipe.converter)
        for key, pattern in recipe.keys:
            converter.add_tensor(recipe.first_name, key, pattern, partial(self._read_key, key))
        try:
            made = converter.convert(recipe.first_name, model=self._model, config=self._model.config)
        except RuntimeError as error:
            raise UserError(
                f"The stored tensors of {recipe.first_name} do not fit together ({error}). "
                "Download or copy the model again."
            ) from error
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def _match_keys(self) -> tuple[dict[str, _Recipe], dict[str, str]]:
        """The recipes by name, and the keys that the model has no place for, each with its renaming."""
        transforms = get_model_conversion_mapping(self._model)
        renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        converters = [t for t in transforms if isinstance(t, WeightConverter)]
        converter_of = {pattern: c for c in converters for pattern in c.source_patterns}
        prefix = self._model.base_model_prefix
        recipes: dict[str, _Recipe] = {}
        strays: dict[str, str] = {}
        for key in sorted(self._file_of, key=dot_natural_key):  # or expert 10 would come before expert 2
            name, pattern = rename_source_key(key, renamings, converters, prefix, self._expected)
            if name not in self._expected and key in self._expected:
                name, pattern = key, None
            if name not in self._expected:
                strays[key] = name
                continue
            recipe = recipes.setdefault(name, _Recipe(name, converter_of.get(pattern)))
            recipe.keys.append((key, pattern))
            targets = recipe.converter.target_patterns if recipe.converter else []
            for target in targets[1:]:
                recipes[name.replace(targets[0], target)] = recipe
        return recipes, strays

    def _warn_of_strays(self, strays: dict[str, str]) -> None:
        """Such as the last layers, if the config counts too few. transformers knows the harmless ones."""
        report = SimpleNamespace(missing_keys=set(), unexpected_keys=set(strays.values()))
        self._model._adjust_missing_and_unexpected_keys(report)
        if keys := [key for key, name in strays.items() if name in report.unexpected_keys]:
            warn(
                f"config.json has no place for {len(keys):,} of the checkpoint's tensors, such as {keys[0]}, "
                "so the model is built without them. Check that the config belongs to these weights."
            )

    def _resolve_tie(self, name: str, others: tuple[str, ...]) -> None:
        stored = [tied for tied in (name, *others) if tied in self]
        if stored[1:] and not torch.equal(self.read(stored[0]), self.read(stored[1])):
            raise UserError(
                f"config.json ties {stored[0]} to {stored[1]}, but the checkpoint holds different values for them. "
                'Set "tie_word_embeddings": false in config.json.'
            )
        if stored:
            self._recipes.setdefault(name, self._recipes[stored[0]])

    def _check_header(self, name: str) -> None:
        if name not in self:
            raise UserError(
                f"The checkpoint has no tensor for {name}. It is incomplete, already quantized, or not the model "
                "that config.json describes. Give --model a whole 16- or 32-bit causal language model."
            )
        recipe = self._recipes[name]
        for key, _ in recipe.keys:
            entry = self._file_of[key].entries[key]
            if entry.dtype not in _FULL_PRECISION:
                raise UserError(
                    f"The model is already quantized: {key} is stored as {entry.dtype}. "
                    "Give --model the original 16- or 32-bit weights."
                )
            if recipe.converter is None:
                self._check_shape(name, entry.shape)

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        expected = tuple(self._expected[name].shape)
        if shape != expected:
            raise UserError(
                f"{name} has the shape {list(shape)} in the checkpoint, but config.json gives {list(expected)}. "
                "Use the config that belongs to these weights, and weights that are not yet quantized."
            )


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
    sync_errors = _tried(model, blanks)
    # With no way back, the model's own names serve: `from_pretrained` reads those too.
    if sync_errors is None or _same(sync_errors, blanks):
        return [SavedGroup((name,), {name: shape}) for name, shape in shapes.items()]
    unclaimed = _shapes(sync_errors)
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
