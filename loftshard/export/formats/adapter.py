"""`--format peft`: ΔW as an ordinary adapter for the source model, with a scale of 1."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from loftshard.base.console import note
from loftshard.base.documents import write_json
from loftshard.base.errors import UserError
from loftshard.data.tokenize.tokenizer import write_tokenizer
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
from loftshard.export.formats.servers import serving_advice
from loftshard.export.model_files import (
    GENERATION_NAME,
    fits_beside_adapter,
    write_model_files,
)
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

With `BASE` as that model:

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
        # SGLang needs one rank throughout. Stacked experts, which it cannot take anyway, keep their smaller one.
        adapted = adapted_matrices(model)
        self._lora_rank = max(map(_rank_of_update, adapted))
        experts_rank = max((_rank_of_update(matrix) for matrix in adapted if matrix.experts), default=0)
        self._matrices = [
            replace(m, lora_rank=experts_rank if m.experts else self._lora_rank, lora_scale=1.0)
            for m in adapted
        ]
        self._rows = {name: ids for name, ids in model.weights.rows.items() if name not in self._whole}
        self._pieces = adapter_pieces(model, self._matrices, self._factors)
        self._pieces += [*map(self._whole_piece, self._whole), *map(self._rows_piece, self._rows)]
        self._tokenizer_path = "DIR"
        self._serving: list[str] = []
        self.size_bytes = total_bytes(self._pieces)

    @classmethod
    def check(cls, shards: ModelFolder, settings: ExportSettings) -> None:
        AdapterWithBaseFormat.check(shards, settings)

    def write(self, folder: Path, advance: Advance) -> None:
        write_json(folder / CONFIG_NAME, self._config())
        self._write_tokenizer(folder)
        write_file(folder / WEIGHTS_NAME, self._pieces, advance)
        has_tables = bool(self._whole or self._rows)
        self._serving = serving_advice(
            self.model, self._matrices, has_tables, self.files.has_new_stops, self._tokenizer_path
        )
        note(
            "\n".join([f"Its base model, BASE, is {self._base}. DIR is {self.settings.out}.", *self._serving])
        )

    def usage(self) -> str:
        base = markdown.code(self.base_model) if self.base_model else f"the model that `{CONFIG_NAME}` names"
        serving = "\n".join(f"- {line}" for line in self._serving)
        return _USAGE.format(base=base, tokenizer=self._tokenizer_path, serving=serving)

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

    def _rows_piece(self, name: str) -> Piece:
        """Despite its name in PEFT, the tensor holds the rows themselves."""
        ids, width = self._rows[name], self.model.manifest.parameter_by_name[name].shape[1]
        key = f"{KEY_PREFIX}{name.rpartition('.')[0]}.token_adapter.trainable_tokens_delta"
        return Piece(
            (TensorEntry(key, "F32", (len(ids), width)),), lambda: [self.model.weights.read(name)[ids]]
        )

    def _config(self) -> dict[str, Any]:
        config = adapter_config(self.model, self._matrices, self._base)
        # Spelled so that vLLM, which matches the names of modules, does not take a shared expert for a stack.
        smaller = {
            ".".join(m.name.split(".")[-2:]): m.lora_rank
            for m in self._matrices
            if m.lora_rank != self._lora_rank
        }
        config |= {"r": self._lora_rank, "lora_alpha": self._lora_rank, "revision": self._revision}
        config |= {"rank_pattern": smaller, "alpha_pattern": smaller}
        if self._whole:
            config["modules_to_save"] = list(dict.fromkeys(name.rpartition(".")[0] for name in self._whole))
            if any(self.model.manifest.parameter_by_name[name].aliases for name in self._whole):
                config["ensure_weight_tying"] = True
        if self._rows:
            config["trainable_token_indices"] = {
                name.rpartition(".")[0]: ids for name, ids in self._rows.items()
            }
        return config

    def _write_tokenizer(self, folder: Path) -> None:
        """A config.json beside the adapter would make it look like a whole model."""
        with TemporaryDirectory(dir=folder) as name:
            self.files = write_model_files(self.model, self.settings, Path(name))
            Path(name, GENERATION_NAME).rename(folder / GENERATION_NAME)
            if (tokenizer := self.files.tokenizer) is None:
                return
            if not fits_beside_adapter(self.model, tokenizer):
                folder, self._tokenizer_path = folder / _TOKENIZER_FOLDER, f"DIR/{_TOKENIZER_FOLDER}"
                note(
                    f"The tokenizer is in {_TOKENIZER_FOLDER}/: beside the adapter, PEFT would resize the embeddings."
                )
            write_tokenizer(tokenizer, folder)


def _saved_whole(model: TrainedModel, settings: ExportSettings) -> list[str]:
    """The embeddings and the head, where they are not the source's, under every name that they have."""
    manifest, trained = model.manifest, model.weights.trained
    if any(layer.packed_name in trained for layer in manifest.layers):
        raise UserError(
            f"{model.run} trained whole matrices, which no adapter can hold. Use --format merged."
        )
    extended = token_tables(model.skeleton, settings.trust_remote_code) if manifest.added_tokens else ()
    # PEFT 0.21 drops the bias of a head that has trainable tokens.
    has_bias = getattr(model.skeleton.get_output_embeddings(), "bias", None) is not None
    whole = {*trained, *extended, *(model.weights.rows if has_bias else ())}
    changed = (parameter for parameter in manifest.ordinary_parameters if parameter.name in whole)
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
