"""A and B as a PEFT adapter."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from prep.errors import UserError
from prep.format.layout import MatrixSpec
from prep.format.manifest import Manifest
from prep.format.reader import ModelFolder
from prep.format.safetensors_io import TensorEntry
from train.export.stream import Piece
from train.export.weights import TrainedModel

BASE_FOLDER = "base"
CONFIG_NAME, WEIGHTS_NAME = "adapter_config.json", "adapter_model.safetensors"

# In a model with stacked experts, PEFT 0.21 takes a target module of one of these names for an expert of
# transformers 4, and silently adapts the stacks in its place. Shared experts have such names.
_OLD_EXPERT_NAMES = ("gate", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


def require_adapters(shards: ModelFolder, format: str) -> None:
    if not any(matrix.lora_rank for matrix in shards.manifest.matrices):
        raise UserError(
            f"{shards.path} was prepared with --rank 0, so --format {format} has no adapter to hold. "
            "Use --format merged."
        )


def parameter_targets(manifest: Manifest) -> set[str]:
    """The adapted matrices that PEFT reaches through `target_parameters`, and not as modules."""
    if all(matrix.experts is None for matrix in manifest.matrices):
        return set()
    return {
        matrix.name
        for matrix in manifest.matrices
        if matrix.lora_rank and (matrix.experts is not None or _leaf(matrix.label) in _OLD_EXPERT_NAMES)
    }


def adapter_config(model: TrainedModel, base: Path) -> dict[str, Any]:
    """Only keys that need stating, so that the file does not depend on the installed PEFT."""
    parameters = parameter_targets(model.manifest)
    targets = {m.name if m.name in parameters else m.label: m for m in model.manifest.matrices if m.lora_rank}
    modules = [target for target in targets if target not in parameters]
    lora_rank, rank_pattern = _commonest({target: matrix.lora_rank for target, matrix in targets.items()})
    alpha, alpha_pattern = _commonest({target: _alpha(matrix) for target, matrix in targets.items()})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(base),
        "inference_mode": True,
        "init_lora_weights": True,  # with "loftq", PEFT would quantize the base again as it loads
        "r": lora_rank,
        "lora_alpha": alpha,
        "rank_pattern": rank_pattern,
        "alpha_pattern": alpha_pattern,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": not parameters and all(matrix.transposed for matrix in targets.values()),
        "target_modules": _shortened(modules, [name for name, _ in model.skeleton.named_modules()]),
    }
    if parameters:
        everything = [name for name, _ in model.skeleton.named_parameters()]
        config["target_parameters"] = _shortened(sorted(parameters), everything)
    return config


def adapter_pieces(model: TrainedModel) -> list[Piece]:
    pieces = []
    for matrix in model.manifest.matrices:
        if matrix.lora_rank:
            prefix = f"base_model.model.{_wrapper_path(model, matrix)}"
            width = (matrix.experts or 1) * matrix.lora_rank
            entries = (
                TensorEntry(f"{prefix}.lora_A.weight", "F32", (width, matrix.columns)),
                TensorEntry(f"{prefix}.lora_B.weight", "F32", (matrix.rows, width)),
            )
            pieces.append(Piece(entries, partial(_factors, model, matrix)))
    return pieces


def _factors(model: TrainedModel, matrix: MatrixSpec) -> tuple[Tensor, Tensor]:
    a, b = model.lora(matrix)
    if matrix.experts is None:
        return a, b
    # PEFT flattens A as [experts, lora_rank, columns], but B as [rows, lora_rank, experts].
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)


def _wrapper_path(model: TrainedModel, matrix: MatrixSpec) -> str:
    """PEFT wraps a module once for each adapted parameter, in their order, so the first lies deepest."""
    path = matrix.name.rpartition(".")[0]
    own = [name for name, _ in model.skeleton.get_submodule(path).named_parameters(path, recurse=False)]
    later = own[own.index(matrix.name) + 1 :]
    return path + ".base_layer" * sum(n in model.matrices and model.matrices[n].lora_rank > 0 for n in later)


def _alpha(matrix: MatrixSpec) -> float:
    alpha = float(f"{matrix.lora_scale * matrix.lora_rank:.12g}")
    return int(alpha) if alpha.is_integer() else alpha


def _commonest(values: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    """The commonest value, and a PEFT pattern for the others: by the last name, where that decides it."""
    default = Counter(values.values()).most_common(1)[0][0]
    by_leaf = defaultdict(set)
    for target, value in values.items():
        by_leaf[_leaf(target)].add(value)
    return default, {
        _leaf(target) if len(by_leaf[_leaf(target)]) == 1 else target: value
        for target, value in values.items()
        if value != default
    }


def _shortened(targets: list[str], everything: list[str]) -> list[str]:
    """Last names, such as q_proj, where they match nothing but targets; else whole paths."""
    ambiguous = {_leaf(name) for name in set(everything) - set(targets)}
    return sorted({target if _leaf(target) in ambiguous else _leaf(target) for target in targets})


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
