"""`--format peft --base quantized`: a PEFT adapter, with the dequantized Q that it was trained on as its base model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from loftshard.base.documents import write_json
from loftshard.base.errors import UserError
from loftshard.data.tokenize.tokenizer import write_tokenizer
from loftshard.export.formats.base import ExportFormat
from loftshard.export.hf_weights import Packers, model_pieces
from loftshard.export.model_files import fits_beside_adapter, write_model_files
from loftshard.export.settings import ExportSettings
from loftshard.export.stream import Advance, Piece, total_bytes, write_file, write_model
from loftshard.export.weights import TrainedModel
from loftshard.format.layout import MatrixSpec
from loftshard.format.manifest import Manifest
from loftshard.format.reader import ModelFolder
from loftshard.format.safetensors_io import TensorEntry
from loftshard.hf.layer.mixers import find_mixers
from loftshard.hf.layer.moe import is_adopted
from loftshard.hf.towers import is_multimodal, tower_paths

BASE_FOLDER = "base"
CONFIG_NAME, WEIGHTS_NAME = "adapter_config.json", "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."

Factors = Callable[[MatrixSpec], tuple[Tensor, Tensor]]  # a matrix's A and B, in float32

# In a model with stacked experts, PEFT 0.21 takes a target module of one of these names for an expert of
# transformers 4, and silently adapts the stacks in its place. Shared experts have such names.
_OLD_EXPERT_NAMES = ("gate", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")

_USAGE = f"""\
This is a PEFT LoRA adapter, with its own base model in `{BASE_FOLDER}/`: {{base}}.
**Use the adapter only with that base.** It also corrects the base's quantization error, so on the original
model it loads without complaint and gives wrong results. To load it, with `DIR` as the path of this folder:

```python
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

model = AutoPeftModelForCausalLM.from_pretrained("DIR")
tokenizer = AutoTokenizer.from_pretrained("DIR/{BASE_FOLDER}")
```

`{CONFIG_NAME}` names the base by its absolute path. After moving this folder, set
`base_model_name_or_path` there to the new path of `{BASE_FOLDER}/`, or load the two yourself:

```python
from peft import PeftModel
from transformers import AutoModelForCausalLM

model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("DIR/{BASE_FOLDER}"), "DIR")
```
"""


class AdapterWithBaseFormat(ExportFormat):
    """It leaves `base_model` unset, since tools would load the adapter onto the model that it names."""

    library_name = "peft"

    def __init__(
        self,
        model: TrainedModel,
        settings: ExportSettings,
        packers: Packers | None = None,
        quantization_config: dict[str, Any] | None = None,
    ) -> None:
        """The last two are for a subclass whose base stays quantized."""
        super().__init__(model, settings)
        refused = refused_by_peft(model)
        self._matrices = [matrix for matrix in adapted_matrices(model) if matrix not in refused]
        if not self._matrices:
            raise unadaptable(refused[0])
        if refused:
            self.warnings = [
                f"PEFT refuses to adapt {len(refused)} of the matrices, such as {refused[0].label}, so their "
                f"adapters are merged into {BASE_FOLDER}/."
            ]
        self._base = model_pieces(model, merged={matrix.name for matrix in refused}, packers=packers)
        self._adapter = adapter_pieces(model, self._matrices, model.lora)
        self._quantization_config = quantization_config
        self.size_bytes = total_bytes([*self._base, *self._adapter])

    @classmethod
    def check(cls, shards: ModelFolder, settings: ExportSettings) -> None:
        if not any(matrix.lora_rank for matrix in shards.manifest.matrices):
            raise UserError(
                f"{shards.path} was prepared with --rank 0, so there is no adapter for --format "
                f"{settings.format} to export. Use --format merged."
            )

    def write(self, folder: Path, advance: Advance) -> None:
        model, settings = self.model, self.settings
        assert settings.out is not None
        final_base = settings.out.resolve() / BASE_FOLDER
        self.files = write_model_files(model, settings, folder / BASE_FOLDER, self._quantization_config)
        write_json(folder / CONFIG_NAME, adapter_config(model, self._matrices, str(final_base)))
        write_file(folder / WEIGHTS_NAME, self._adapter, advance)
        if (tokenizer := self.files.tokenizer) is not None and fits_beside_adapter(model, tokenizer):
            write_tokenizer(tokenizer, folder)
        write_model(folder / BASE_FOLDER, self._base, settings.max_shard_size, advance)

    def usage(self) -> str:
        return _USAGE.format(base=self._base_description())

    def _base_description(self) -> str:
        return f"the quantized weights that it was trained on, dequantized to {self.settings.dtype}"


def parameter_targets(manifest: Manifest) -> set[str]:
    """The adapted matrices that PEFT reaches through `target_parameters`, and not as modules."""
    if all(matrix.experts is None for matrix in manifest.matrices):
        return set()
    return {
        matrix.name
        for matrix in manifest.matrices
        if matrix.lora_rank and (matrix.experts is not None or _leaf(matrix.label) in _OLD_EXPERT_NAMES)
    }


def adapted_matrices(model: TrainedModel) -> list[MatrixSpec]:
    return [matrix for matrix in model.manifest.matrices if matrix.lora_rank]


def refused_by_peft(model: TrainedModel) -> list[MatrixSpec]:
    """The adapted matrices that PEFT will not load an adapter for, such as some Mamba mixers' output projections."""
    mixers = find_mixers(model.skeleton)
    in_mixers = [
        m
        for m in adapted_matrices(model)
        if model.skeleton.get_submodule(m.label.rpartition(".")[0]) in mixers
    ]
    refused = {leaf for leaf in {_leaf(m.label) for m in in_mixers} if not _peft_adapts(model, leaf)}
    return [matrix for matrix in in_mixers if _leaf(matrix.label) in refused]


def _peft_adapts(model: TrainedModel, leaf: str) -> bool:
    """Try it on one small layer of that name, under the model's config."""
    from peft import LoraConfig, inject_adapter_in_model

    probe: Any = nn.ModuleDict({leaf: nn.Linear(1, 1)})
    probe.config = model.skeleton.config
    try:
        inject_adapter_in_model(LoraConfig(r=1, target_modules=[leaf]), probe)
    except ValueError:
        return False
    return True


def unadaptable(matrix: MatrixSpec) -> UserError:
    return UserError(
        f"PEFT refuses to adapt {matrix.label} in this kind of model, so it could not load the adapter. Use "
        f"--format merged; or prepare the model again, with a --target-modules that leaves out {_leaf(matrix.label)}."
    )


def adapter_config(model: TrainedModel, matrices: Sequence[MatrixSpec], base: str) -> dict[str, Any]:
    """Only the keys that are needed, so that the file does not depend on the installed PEFT."""
    parameters = parameter_targets(model.manifest)
    targets = {m.name if m.name in parameters else m.label: m for m in matrices}
    modules = [target for target in targets if target not in parameters]
    lora_rank, rank_pattern = _default_and_pattern(
        {target: matrix.lora_rank for target, matrix in targets.items()}
    )
    alpha, alpha_pattern = _default_and_pattern(
        {target: _alpha(matrix) for target, matrix in targets.items()}
    )
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "inference_mode": True,
        "init_lora_weights": True,  # with "loftq", PEFT would quantize the base again as it loads
        "r": lora_rank,
        "lora_alpha": alpha,
        "rank_pattern": rank_pattern,
        "alpha_pattern": alpha_pattern,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": not parameters and all(matrix.transposed for matrix in targets.values()),
        "target_modules": _shortened(model, modules, model.skeleton.named_modules()),
    }
    if parameters:
        config["target_parameters"] = _shortened(model, parameters, model.skeleton.named_parameters())
    family = type(model.skeleton)
    if is_multimodal(model.skeleton.config) and family.__module__.startswith("transformers."):
        # For a causal LM, AutoPeftModel would build the language model alone, whose modules have other paths.
        config |= {
            "task_type": None,
            "auto_mapping": {"base_model_class": family.__name__, "parent_library": "transformers"},
        }
    return config


def adapter_pieces(model: TrainedModel, matrices: Sequence[MatrixSpec], factors: Factors) -> list[Piece]:
    pieces = []
    for matrix in matrices:
        prefix = f"{KEY_PREFIX}{_wrapper_path(model, matrix)}"
        width = (matrix.experts or 1) * matrix.lora_rank
        # Nothing tells PEFT that such a stack is transposed, so it gets the factors of the transpose.
        swapped = is_adopted(model.skeleton.get_submodule(matrix.name.rpartition(".")[0]))
        rows, columns = (matrix.columns, matrix.rows) if swapped else (matrix.rows, matrix.columns)
        entries = (
            TensorEntry(f"{prefix}.lora_A.weight", "F32", (width, columns)),
            TensorEntry(f"{prefix}.lora_B.weight", "F32", (rows, width)),
        )
        pieces.append(Piece(entries, partial(_flattened, factors, matrix, swapped)))
    return pieces


def _flattened(factors: Factors, matrix: MatrixSpec, swapped: bool) -> tuple[Tensor, Tensor]:
    a, b = factors(matrix)
    if swapped:
        a, b = b.mT, a.mT
    if matrix.experts is None:
        return a, b
    # PEFT flattens A as [experts, lora_rank, columns], but B as [rows, lora_rank, experts].
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)


def _wrapper_path(model: TrainedModel, matrix: MatrixSpec) -> str:
    """PEFT wraps a module once for each adapted parameter, in their order, so the first is innermost."""
    path = matrix.name.rpartition(".")[0]
    own = [name for name, _ in model.skeleton.get_submodule(path).named_parameters(path, recurse=False)]
    later = own[own.index(matrix.name) + 1 :]
    return path + ".base_layer" * sum(n in model.matrices and model.matrices[n].lora_rank > 0 for n in later)


def _alpha(matrix: MatrixSpec) -> float:
    alpha = float(f"{matrix.lora_scale * matrix.lora_rank:.12g}")
    return int(alpha) if alpha.is_integer() else alpha


def _default_and_pattern(values: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    """The most common value, and a PEFT pattern for the rest: keyed by leaf name where that is unambiguous."""
    default = Counter(values.values()).most_common(1)[0][0]
    by_leaf = defaultdict(set)
    for target, value in values.items():
        by_leaf[_leaf(target)].add(value)
    return default, {
        _leaf(target) if len(by_leaf[_leaf(target)]) == 1 else target: value
        for target, value in values.items()
        if value != default
    }


def _shortened(
    model: TrainedModel, targets: Collection[str], everything: Iterable[tuple[str, Any]]
) -> list[str]:
    """Leaf names, such as q_proj, where they match only targets; else full paths. A tower may have any leaf."""
    if tower_paths(model.skeleton):
        return sorted(targets)
    ambiguous = {_leaf(name) for name, _ in everything if name not in targets}
    return sorted({target if _leaf(target) in ambiguous else _leaf(target) for target in targets})


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
