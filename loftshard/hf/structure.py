"""The one description of a model's structure, read from its modules. No family is named here."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import Conv1D

from loftshard.base.errors import UserError
from loftshard.hf.dry_run import TOKENS, counting_calls, dry_run
from loftshard.hf.layer.mixers import find_mixers
from loftshard.hf.layer.moe import holds_experts
from loftshard.hf.meta_model import SUPPORTED
from loftshard.hf.text_config import TextConfig
from loftshard.hf.towers import Tower, is_multimodal

# Routers, biases and weights of an unknown kind stay in 16 bits. More than this, beside what is quantized, is
# a part of the model that was not understood.
_MOST_LEFT_OVER = 0.25
_GATE_RATIO = 32  # A matrix with this many inputs for each output is a gate, with an output for each head.


@dataclass(frozen=True)
class MatrixSite:
    """A weight that can be quantized. The fields mean what `MatrixSpec`'s do."""

    name: str
    rows: int
    columns: int
    experts: int | None = None
    transposed: bool = False
    may_be_narrow: bool = False

    @property
    def label(self) -> str:
        return self.name.removesuffix(".weight")

    def lora_rank(self, wanted: int) -> int:
        """A gate with one output for each head may be narrower than the other adapters' rank. It takes what fits."""
        return min(wanted, self.rows, self.columns) if self.may_be_narrow else wanted


@dataclass(frozen=True)
class LayerSite:
    name: str
    matrices: tuple[MatrixSite, ...]
    ordinary: tuple[str, ...]  # its parameters that stay in 16 bits: norms, biases, routers


@dataclass(frozen=True)
class ModelStructure:
    """Every parameter has one place here. All names are the model's, which a checkpoint's keys need not be."""

    text: TextConfig
    stack: str  # the list of decoder layers, such as "model.layers": the prefix of their parameters' names
    layers: tuple[LayerSite, ...]
    outer: tuple[str, ...]  # the parameters outside the layers: embeddings, final norm, head
    aliases: dict[str, tuple[str, ...]]  # a parameter's first name -> the other names tied to it
    buffers: tuple[str, ...]  # the buffers that a checkpoint holds


def read_structure(model: Any) -> ModelStructure:
    """Sort every parameter of a meta model, or refuse the model by naming what cannot be handled."""
    names_by_parameter: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_by_parameter.setdefault(id(parameter), []).append(name)
    aliases = {names[0]: tuple(names[1:]) for names in names_by_parameter.values() if names[1:]}
    stack_name, stack = _layer_stack(model)
    layers = tuple(
        _read_layer(model, f"{stack_name}.{index}")
        for index, layer in enumerate(stack)
        if not isinstance(layer, Tower)  # such as a layer that attends to an image
    )
    for name, others in aliases.items():
        if any(tied.startswith(f"{stack_name}.") for tied in (name, *others)):
            raise _refusal(model, f"shares weights between its layers ({name} and {others[0]})")
    outer = tuple(name for name, _ in model.named_parameters() if not name.startswith(f"{stack_name}."))
    text = TextConfig.of(model.config)
    if not text.has_attention_heads:
        raise _refusal(model, "has only recurrent or state-space layers, and no attention heads")
    _check_weights(model, layers)
    stored = model.state_dict().keys()
    buffers = tuple(name for name, _ in model.named_buffers() if name in stored)
    return ModelStructure(text, stack_name, layers, outer, aliases, buffers)


def _check_weights(model: Any, layers: tuple[LayerSite, ...]) -> None:
    """Nearly all the weights must be in the embeddings, a linear head, or matrices that can be quantized."""
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear):
        raise _refusal(model, f"has an output head that is not a linear layer ({type(head).__name__})")
    quantized = {matrix.name for layer in layers for matrix in layer.matrices}
    tables = {id(m.weight) for m in model.modules() if m is head or isinstance(m, nn.Embedding)}
    sizes = {name: p.numel() for name, p in model.named_parameters() if p.ndim > 1 and id(p) not in tables}
    left_over = {name: size for name, size in sizes.items() if name not in quantized}
    if sum(left_over.values()) > _MOST_LEFT_OVER * sum(sizes[name] for name in quantized):
        largest = max(left_over, key=left_over.__getitem__)
        raise _refusal(model, f"keeps many of its weights where they cannot be quantized (such as {largest})")


def check_forward(model: Any, layers: tuple[LayerSite, ...]) -> None:
    """Each layer must run once, and another last token must leave the logits before it as they were.

    It is for a model that is about to be prepared. Stored shards open without it.
    """
    with counting_calls(model.get_submodule(layer.name) for layer in layers) as calls:
        first = dry_run(model)
    if max(calls.values(), default=0) > 1:
        raise _refusal(model, "runs some layers more than once in a pass")
    second = dry_run(model, last_token=TOKENS + 1)
    if first.logits is None or second.logits is None:
        raise UserError(
            f"The model type {model.config.model_type!r} cannot be shown to be a causal decoder: a dry run on the "
            f"CPU without weights failed ({first.failure or second.failure}). Check config.json, or upgrade "
            "transformers. If transformers knows this type, leave out --trust-remote-code."
        )
    if (first.logits[:-1] - second.logits[:-1]).norm() > 1e-3 * first.logits[:-1].norm():
        raise _refusal(model, "lets each token see the later ones, as an encoder does")
    if is_multimodal(model.config):
        _check_positions(model, first.logits)


def _check_positions(model: Any, logits: torch.Tensor) -> None:
    """A wrapper must count positions from 0, as training does for each packed example."""
    if "position_ids" in inspect.signature(model.forward).parameters:
        counted = dry_run(model, position_ids=torch.arange(TOKENS, device="cpu")[None]).logits
        if counted is None or (counted - logits).norm() > 0.02 * logits.norm():
            raise _refusal(model, "does not count its positions from 0")


def _layer_stack(model: Any) -> tuple[str, nn.ModuleList]:
    stacks = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    stacks = [(name, stack) for name, stack in stacks if len(stack)]
    if not stacks:
        raise _refusal(model, "has no list of decoder layers")
    return max(stacks, key=lambda item: sum(parameter.numel() for parameter in item[1].parameters()))


def _read_layer(model: Any, layer_name: str) -> LayerSite:
    layer = model.get_submodule(layer_name)
    routers = _routers(layer)
    in_mixers = {module for mixer in find_mixers(layer) for module in mixer.modules()}
    matrices = []
    for path, module in layer.named_modules(prefix=layer_name):
        own = dict(module.named_parameters(recurse=False))
        if module in routers:
            continue
        if isinstance(module, nn.Linear):
            if not multiplies_plainly(module):  # such as a grouped projection, which stays in 16 bits
                continue
            rows, columns = module.out_features, module.in_features
            narrow = module in in_mixers or rows * _GATE_RATIO <= columns
            matrices.append(MatrixSite(f"{path}.weight", rows, columns, may_be_narrow=narrow))
        elif isinstance(module, Conv1D):
            columns, rows = module.weight.shape
            matrices.append(MatrixSite(f"{path}.weight", rows, columns, transposed=True))
        elif holds_experts(module):
            stacks = {name: weight for name, weight in own.items() if _true_dimensions(weight) > 2}
            matrices += [
                _expert_site(f"{path}.{name}", w, bool(module.is_transposed)) for name, w in stacks.items()
            ]
    if not matrices:
        raise _refusal(model, f"has a layer with no linear weights ({layer_name})")
    taken = {matrix.name for matrix in matrices}
    ordinary = tuple(name for name, _ in layer.named_parameters(prefix=layer_name) if name not in taken)
    return LayerSite(layer_name, tuple(matrices), ordinary)


def _expert_site(name: str, weight: torch.Tensor, transposed: bool) -> MatrixSite:
    experts, rows, columns = (weight.mT if transposed else weight).shape
    return MatrixSite(name, rows, columns, experts, transposed)


def _routers(layer: nn.Module) -> set[nn.Module]:
    """Linear layers beside a set of experts that give one output for each expert or one in all, or are so named."""
    found: set[nn.Module] = set()
    for block in layer.modules():
        experts = getattr(block, "experts", None)
        if not isinstance(experts, nn.Module):
            continue
        count = len(next(experts.parameters())) if holds_experts(experts) else len(list(experts.children()))
        for name, child in block.named_children():
            linears = [module for module in child.modules() if isinstance(module, nn.Linear)]
            scores = child is not experts and len(linears) == 1 and linears[0].out_features in (1, count)
            if scores or name == "router":
                found.update(linears)
    return found


def multiplies_plainly(linear: nn.Linear) -> bool:
    """Try a subclass with its own `forward` on a small weight."""
    if type(linear).forward is nn.Linear.forward:
        return True
    probe = copy.copy(linear)
    weight, inputs = torch.arange(6.0).view(2, 3) - 2, torch.arange(12.0).view(1, 4, 3) - 5
    probe._parameters = {"weight": nn.Parameter(weight, requires_grad=False), "bias": None}
    try:
        return torch.equal(probe.forward(inputs), inputs @ weight.T)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False


def _true_dimensions(weight: torch.Tensor) -> int:
    return sum(size > 1 for size in weight.shape)


def _refusal(model: Any, cause: str) -> UserError:
    return UserError(f"The model type {model.config.model_type!r} {cause}. {SUPPORTED}")
