"""`--format peft`: ΔW as an ordinary adapter for the source model, with one rank and a scale of 1."""

import shutil
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from loftshard.base.console import note
from loftshard.base.documents import write_json
from loftshard.base.errors import UserError
from loftshard.export import markdown
from loftshard.export.formats.base import ExportFormat
from loftshard.export.formats.peft import (
    CONFIG_NAME,
    KEY_PREFIX,
    WEIGHTS_NAME,
    AdapterWithBaseFormat,
    adapted_matrices,
    adapter_config,
    adapter_pieces,
    refused_by_peft,
    unadaptable,
)
from loftshard.export.model_files import GENERATION_NAME, place_adapter_tokenizer, write_model_files
from loftshard.export.settings import ExportSettings
from loftshard.export.source import open_source, require_same_config
from loftshard.export.stream import Advance, Piece, total_bytes, write_file
from loftshard.export.weights import TrainedModel
from loftshard.format.layout import MatrixSpec
from loftshard.format.manifest import SOURCE_VOCAB_SIZE
from loftshard.format.reader import ModelFolder
from loftshard.format.safetensors_io import TensorEntry, dtype_name
from loftshard.hf.added_tokens import token_tables
from loftshard.hf.source import SourceModel

_TOKENIZER_FOLDER = "tokenizer"
_VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values that its `max_lora_rank` may have

_USAGE = """\
This is a PEFT LoRA adapter for {base}: what training added, for that model's own weights.
To load it, with `DIR` as the path of this folder:

```python
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, GenerationConfig

model = AutoPeftModelForCausalLM.from_pretrained("DIR")
model.generation_config = GenerationConfig.from_pretrained("DIR")  # the stop tokens that it was trained with
tokenizer = AutoTokenizer.from_pretrained("{tokenizer}")
```

{serving}
"""


class AdapterFormat(ExportFormat):
    library_name = "peft"
    _base: str  # a hub id or an absolute path, from `find_source`
    _revision: str | None

    def __init__(self, model: TrainedModel, settings: ExportSettings) -> None:
        super().__init__(model, settings)
        self._whole = _saved_whole(model, settings)
        if refused := refused_by_peft(model):  # There is no base here to merge them into.
            raise unadaptable(refused[0])
        self._lora_rank = max(_rank_of_update(matrix) for matrix in adapted_matrices(model))
        self._matrices = [
            replace(m, lora_rank=self._lora_rank, lora_scale=1.0) for m in adapted_matrices(model)
        ]
        self._pieces = adapter_pieces(model, self._matrices, self._factors)
        self._pieces += [self._whole_piece(name) for name in self._whole]
        self._tokenizer_path = "DIR"
        self.size_bytes = total_bytes(self._pieces)

    @classmethod
    def check(cls, shards: ModelFolder, settings: ExportSettings) -> None:
        AdapterWithBaseFormat.check(shards, settings)

    def write(self, folder: Path, advance: Advance) -> None:
        config = adapter_config(self.model, self._matrices, self._base) | {"revision": self._revision}
        if self._whole:
            config["modules_to_save"] = list(dict.fromkeys(name.rpartition(".")[0] for name in self._whole))
            if any(self.model.manifest.parameter_by_name[name].aliases for name in self._whole):
                config["ensure_weight_tying"] = True
        write_json(folder / CONFIG_NAME, config)
        self._write_tokenizer(folder)
        write_file(folder / WEIGHTS_NAME, self._pieces, advance)
        note(f"It names {self._base} as its base model. {self._serving()}")

    def usage(self) -> str:
        base = markdown.code(self.base_model) if self.base_model else f"the model that `{CONFIG_NAME}` names"
        return _USAGE.format(base=base, tokenizer=self._tokenizer_path, serving=self._serving())

    def find_source(self) -> SourceModel | None:
        """The adapter needs none of its weights, so those of the hub's own commit are not downloaded to be checked."""
        model, settings, named = self.model, self.settings, self.model.manifest.source
        if named.revision and settings.model in (None, named.name):
            self.base_model, self._base, self._revision = named.name, named.name, named.revision
            return None
        quick = settings.model is None
        source = open_source(model.shards, settings.model, settings.run, settings.trust_remote_code, quick)
        require_same_config(source, model.skeleton.config)
        self._base, self._revision = source.location.name, source.location.revision
        self.base_model = self._base if self._revision else None
        return source

    def _factors(self, matrix: MatrixSpec) -> tuple[Tensor, Tensor]:
        trained = self.model.matrices[matrix.name]
        a, b = self.model.update(trained)
        return _refactored(a, trained.lora_scale * b, matrix.lora_rank)

    def _whole_piece(self, name: str) -> Piece:
        manifest = self.model.manifest
        rows, *rest = manifest.parameter_by_name[name].shape
        if manifest.added_tokens:
            # AutoPeftModel grows the base's tables to the tokenizer's size, with no padding.
            rows = min(
                rows, max(manifest.settings[SOURCE_VOCAB_SIZE], max(manifest.added_tokens.values()) + 1)
            )
        entry = TensorEntry(KEY_PREFIX + name, dtype_name(self.model.dtype), (rows, *rest))
        return Piece((entry,), lambda: [self.model.read(name, merged=True)[:rows]])

    def _write_tokenizer(self, folder: Path) -> None:
        """A config.json beside the adapter would make it look like a whole model."""
        apart = folder / _TOKENIZER_FOLDER
        tokenizer = write_model_files(self.model, self.settings, apart)
        shutil.copyfile(apart / GENERATION_NAME, folder / GENERATION_NAME)
        if tokenizer is None or place_adapter_tokenizer(self.model, tokenizer, folder):
            shutil.rmtree(apart)
        else:
            self._tokenizer_path = f"DIR/{_TOKENIZER_FOLDER}"
            note(
                f"The tokenizer is in {_TOKENIZER_FOLDER}/: beside the adapter, PEFT would resize the embeddings."
            )

    def _serving(self) -> str:
        enough = [size for size in _VLLM_RANKS if size >= self._lora_rank]
        if enough and not self._whole:
            return (
                f"The adapter's rank is {self._lora_rank}. vLLM needs `--enable-lora --max-lora-rank {enough[0]}` "
                "(`max_lora_rank` in Python)."
            )
        obstacle = "whole embeddings or a head" if self._whole else f"a rank above {_VLLM_RANKS[-1]}"
        return (
            f"The adapter's rank is {self._lora_rank}. vLLM loads no adapter with {obstacle}, at any "
            "`max_lora_rank`: for it, export `--format merged`."
        )


def _saved_whole(model: TrainedModel, settings: ExportSettings) -> list[str]:
    """The embeddings and the head, where they are not the source's, under every name that they have."""
    manifest, trained = model.manifest, model.weights.trained
    if any(layer.packed_name in trained for layer in manifest.layers):
        raise UserError(
            f"{model.run} trained whole matrices, which no adapter can hold. Use --format merged."
        )
    extended = token_tables(model.skeleton, settings.trust_remote_code) if manifest.added_tokens else ()
    changed = (p for p in manifest.ordinary_parameters if p.name in trained or p.name in extended)
    modules = {
        name.rpartition(".")[0] for parameter in changed for name in (parameter.name, *parameter.aliases)
    }
    # PEFT replaces whole modules, so a head's bias goes with its weight.
    return [name for name in manifest.parameter_by_name if name.rpartition(".")[0] in modules]


def _rank_of_update(matrix: MatrixSpec) -> int:
    """A 16-bit matrix starts as ordinary LoRA does, from B₀ = 0."""
    return min(matrix.lora_rank * (2 if matrix.quantized else 1), matrix.rows, matrix.columns)


def _refactored(a: Tensor, b: Tensor, lora_rank: int) -> tuple[Tensor, Tensor]:
    """The same product BA from its SVD, padded with zeros to `lora_rank`. Leading dimensions are a batch.

    No two directions of these factors cancel, so rounding them to bf16 errs only in proportion to BA itself.
    """
    left, left_core = torch.linalg.qr(b.double())
    right, right_core = torch.linalg.qr(a.double().mT)
    u, singular_values, vh = torch.linalg.svd(left_core @ right_core.mT, full_matrices=False)
    roots = singular_values.sqrt().unsqueeze(-1)
    extra = lora_rank - roots.shape[-2]  # If negative, it drops directions that are zero.
    a, b = (roots * vh @ right.mT).float(), (left @ u * roots.mT).float()
    return pad(a, (0, 0, 0, extra)), pad(b, (0, extra))
