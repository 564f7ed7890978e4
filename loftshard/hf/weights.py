"""Convert between a checkpoint's keys and a model's parameters, in both directions, a few tensors at a time.

The two differ: transformers renames keys and stacks experts as it loads, and `save_pretrained` undoes
that, as other runtimes expect. `Checkpoint` drives the first, and `saved_groups` and `as_saved` the second.
Last comes what transformers changes in a quantized model.
"""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.quantizers.quantizers_utils import should_convert_module

from loftshard.base.console import warn
from loftshard.base.errors import UserError
from loftshard.hf.added_tokens import AddedTokens
from loftshard.hf.stored.experts import stack_experts
from loftshard.hf.stored.files import damaged, stored_tensors
from loftshard.hf.stored.low_precision import LEFTOVER_SCALE, decoded
from loftshard.hf.stored.quantization_config import USE_THE_ORIGINAL, read_quantization

_FULL_PRECISION = ("BF16", "F16", "F32", "F64")
# Older releases of transformers saved these constants, which every runtime computes for itself.
_LEGACY_BUFFER = re.compile(
    r"(^|\.)(inv_freq|(cos|sin)_cached|position_ids|masked_bias|(attn|attention)\.bias)$"
)
_TASK_HEADS = ("score", "classifier", "qa_outputs")

Shapes = dict[str, tuple[int, ...]]


def all_finite(tensor: Tensor) -> bool:
    # NaN and infinity both reach the extremes, which need no temporary of the tensor's size.
    return not tensor.numel() or all(map(torch.isfinite, tensor.aminmax()))


@dataclass
class _Conversion:
    """The stored tensors that make one of the model's, or several where a converter splits them."""

    first_name: str
    converter: Any  # None where the key is only renamed
    keys: list[tuple[str, str | None]] = field(default_factory=list)  # each with the pattern that it matched


class Checkpoint:
    """A source's tensors, under the names and shapes that the model has.

    What training does not use is in `carried`, under the checkpoint's own keys: tensors that the model has no
    place for, such as an MTP layer's, and those at or below the paths in `unused`, such as a vision tower's.
    """

    def __init__(
        self,
        model: Any,
        paths: Iterable[Path],
        aliases: dict[str, tuple[str, ...]],
        unused: Collection[str] = (),
    ) -> None:
        scheme = read_quantization(model.config.to_dict(), "The model")
        self._stored = decoded(stored_tensors(paths), scheme)
        formats = sorted({tensor.decoded_from for tensor in self._stored.values() if tensor.decoded_from})
        self.quantization = " and ".join(formats) or None  # what its low-precision weights were decoded from
        self._unused = tuple(f"{path}." for path in unused)
        self._model = model
        self._extensions: dict[str, Callable[[Tensor], Tensor]] = {}
        self._expected = model.state_dict()
        self._conversions, unexpected = self._match_keys()
        _refuse_other_parts(key for key, name in unexpected.items() if not self._is_unused(name))
        self._stack_loose_experts(unexpected)
        if scheme or self.quantization:
            unexpected = {key: name for key, name in unexpected.items() if not LEFTOVER_SCALE.search(key)}
        for name, others in aliases.items():
            self._resolve_tie(name, others)
        for name, _ in model.named_parameters():
            if not self._is_unused(name):
                self._check_header(name)
        self.carried = {
            key: self._stored[key]
            for key, name in unexpected.items()
            if self._is_unused(name) or not _LEGACY_BUFFER.search(key)
        }
        self._warn_of_unexpected({k: name for k, name in unexpected.items() if not self._is_unused(name)})

    def __contains__(self, name: str) -> bool:
        return name in self._conversions

    def read(self, name: str) -> Tensor:
        """One parameter or buffer, on the CPU, in the checkpoint's dtype. NaN and infinity are refused."""
        conversion = self._conversions[name]
        tensor = (
            self._read_key(conversion.keys[0][0])
            if conversion.converter is None
            else self._convert(conversion)[name]
        )
        self._check_shape(name, tuple(tensor.shape))
        return self._extensions[name](tensor) if name in self._extensions else tensor

    def add_rows(self, added: AddedTokens, tables: Iterable[str]) -> None:
        """From here on, those tables are read with the added tokens' rows."""
        self._extensions = dict.fromkeys(tables, added.extended)
        self.carried = {key: added.extended_copy(stored) for key, stored in self.carried.items()}

    def _is_unused(self, name: str) -> bool:
        """A base model's checkpoint has its keys without the prefix."""
        return any(
            f"{each}.".startswith(self._unused) for each in (name, f"{self._model.base_model_prefix}.{name}")
        )

    def _read_key(self, key: str) -> Tensor:
        tensor = self._stored[key].read()
        if tensor.is_floating_point() and not all_finite(tensor):
            raise damaged(self._stored[key].path, f"has NaN or infinite weights in {key}")
        return tensor

    def _convert(self, conversion: _Conversion) -> dict[str, Tensor]:
        converter = copy.deepcopy(conversion.converter)
        for key, pattern in conversion.keys:
            converter.add_tensor(conversion.first_name, key, pattern, partial(self._read_key, key))
        try:
            made = converter.convert(conversion.first_name, model=self._model, config=self._model.config)
        except RuntimeError as error:
            raise UserError(
                f"The stored tensors of {conversion.first_name} do not fit together ({error}). "
                "Download or copy the model again."
            ) from error
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def _match_keys(self) -> tuple[dict[str, _Conversion], dict[str, str]]:
        """The conversions by name, and the keys that the model has no place for, each with its renaming."""
        transforms = get_model_conversion_mapping(self._model)
        renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        converters = [t for t in transforms if isinstance(t, WeightConverter)]
        converter_of = {pattern: c for c in converters for pattern in c.source_patterns}
        prefix = self._model.base_model_prefix
        conversions: dict[str, _Conversion] = {}
        unexpected: dict[str, str] = {}
        for key in sorted(self._stored, key=dot_natural_key):  # or expert 10 would come before expert 2
            name, pattern = rename_source_key(key, renamings, converters, prefix, self._expected)
            if name not in self._expected and key in self._expected:
                name, pattern = key, None
            if name not in self._expected or self._is_unused(name):
                unexpected[key] = name
                continue
            conversion = conversions.setdefault(name, _Conversion(name, converter_of.get(pattern)))
            conversion.keys.append((key, pattern))
            targets = conversion.converter.target_patterns if conversion.converter else []
            for target in targets[1:]:
                conversions[name.replace(targets[0], target)] = conversion
        return conversions, unexpected

    def _stack_loose_experts(self, unexpected: dict[str, str]) -> None:
        key_of = {name: key for key, name in unexpected.items()}
        loose = {name: self._stored[key] for name, key in key_of.items()}
        for name, (stack, parts) in stack_experts(self._model, loose).items():
            if name not in self:
                self._stored[name], self._conversions[name] = stack, _Conversion(name, None, [(name, None)])
                for part in parts:
                    del unexpected[key_of[part]]

    def _warn_of_unexpected(self, unexpected: dict[str, str]) -> None:
        """Such as the last layers, if the config counts too few. transformers knows the harmless ones."""
        report = SimpleNamespace(missing_keys=set(), unexpected_keys=set(unexpected.values()))
        self._model._adjust_missing_and_unexpected_keys(report)
        if keys := [key for key, name in unexpected.items() if name in report.unexpected_keys]:
            warn(
                f"config.json has no place for {len(keys):,} of the checkpoint's tensors, such as {keys[0]}, "
                "so they are not trained, only copied to exports. Check that the config belongs to these weights."
            )

    def _resolve_tie(self, name: str, others: tuple[str, ...]) -> None:
        stored = [tied for tied in (name, *others) if tied in self]
        if stored[1:] and not torch.equal(self.read(stored[0]), self.read(stored[1])):
            raise UserError(
                f"config.json ties {stored[0]} to {stored[1]}, but the checkpoint holds different values for them. "
                'Set "tie_word_embeddings": false in config.json.'
            )
        if stored:
            self._conversions.setdefault(name, self._conversions[stored[0]])

    def _check_header(self, name: str) -> None:
        if name not in self:
            raise UserError(
                f"The checkpoint has no tensor for {name}. It is incomplete, already quantized, or not the model "
                "that config.json describes. Give --model a whole causal language model, with its head."
            )
        conversion = self._conversions[name]
        for key, _ in conversion.keys:
            entry = self._stored[key]
            if entry.dtype not in _FULL_PRECISION:
                raise UserError(
                    f"The model is already quantized: {key} is stored as {entry.dtype}, with no scales that "
                    f"loftshard can decode. {USE_THE_ORIGINAL}."
                )
            if conversion.converter is None:
                self._check_shape(name, entry.shape)

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        expected = tuple(self._expected[name].shape)
        if shape != expected:
            raise UserError(
                f"{name} has the shape {list(shape)} in the checkpoint, but config.json gives {list(expected)}. "
                "Use the config that belongs to these weights, and weights that are not yet quantized."
            )


def _refuse_other_parts(unexpected: Iterable[str]) -> None:
    """Tensors that show the checkpoint to be something other than a causal LM, whatever its config says."""
    for key in unexpected:
        if key.partition(".")[0] in _TASK_HEADS:
            raise UserError(
                f"The checkpoint is a classifier or a reward model, not a causal language model: it has the head "
                f"{key}. Give --model the language model that it was made from."
            )
        if ".base_layer." in key:
            raise UserError(
                f"The checkpoint was saved with a PEFT adapter still in its layers ({key}). Merge it with PEFT's "
                "`merge_and_unload`, save the result, and give --model that."
            )


@dataclass(frozen=True)
class SavedGroup:
    """The fewest of the model's tensors that can be saved alone: one, unless a checkpoint joins them."""

    names: tuple[str, ...]
    keys: Shapes  # what the checkpoint holds for them
    converted: bool = False  # split, joined or transposed, and not only renamed


def saved_groups(model: Any, shapes: Shapes) -> list[SavedGroup]:
    """Plan the checkpoint's keys, with no weights. `shapes` is one whole layer, or all outside the layers."""
    metas = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    saved = _reverted(model, metas)
    # With no way back, the model's own names serve: `from_pretrained` reads those too.
    if saved is None or _same(saved, metas):
        return [SavedGroup((name,), {name: shape}) for name, shape in shapes.items()]
    unclaimed = _shapes(saved)
    groups, joined = [], []
    for name, meta in metas.items():
        alone = _reverted(model, {name: meta})
        if alone and _shapes(alone).items() <= unclaimed.items():
            converted = any(tensor is not meta for tensor in alone.values())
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


def _reverted(model: Any, metas: dict[str, Tensor]) -> dict[str, Tensor] | None:
    try:
        return revert_weight_conversion(model, dict(metas))
    except (RuntimeError, ValueError, LookupError):  # not reversible, or a part of a joined tensor is absent
        return None


def _same(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(first[name] is second[name] for name in first)


def _shapes(tensors: dict[str, Tensor]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def replaced_when_quantized(model: Any, quant_method: str) -> str | None:
    """A class, if the model has one, for which transformers builds other modules when it loads such a model."""
    for name in dict.fromkeys(type(module).__name__ for module in model.modules()):
        if quant_method in MODULES_TO_PATCH_FOR_QUANTIZATION.get(name, {}).get("quantization_methods", ()):
            return name
    return None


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
