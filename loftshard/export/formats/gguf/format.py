"""`--format gguf`: a GGUF file for llama.cpp, and a Modelfile for Ollama."""

import json
import shlex
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from loftshard.base.console import note
from loftshard.base.documents import read_json
from loftshard.base.errors import UserError
from loftshard.data.chat.source import templates_in_force
from loftshard.data.settings import NO_TEMPLATE, RecordSettings
from loftshard.export.formats.base import ExportFormat, unquantized_warnings
from loftshard.export.formats.gguf.hyperparameters import Hyperparameters
from loftshard.export.formats.gguf.modelfile import modelfile
from loftshard.export.formats.gguf.prompting import Prompting
from loftshard.export.formats.gguf.tensors import TensorPlan
from loftshard.export.formats.gguf.vocabulary import Vocabulary
from loftshard.export.formats.gguf.writer import Metadata, import_gguf, write_gguf
from loftshard.export.low_bit import LowBitModel
from loftshard.export.model_files import write_model_files
from loftshard.export.settings import ExportSettings
from loftshard.export.source import hub_id, model_name
from loftshard.export.stream import Advance
from loftshard.export.weights import TrainedModel
from loftshard.format.reader import ModelFolder
from loftshard.hf.meta_model import load_config
from loftshard.hf.towers import tower_paths
from loftshard.quantize.grid import IQ4_NL, Q4_0, Q8_0, GridMatrix

_GRIDS = {grid.name: grid for grid in (Q8_0, IQ4_NL, Q4_0)}
_USAGE = """\
This is a GGUF model with its matrices in {type}. In this folder, run it with llama.cpp:

```
{command}
```
"""
_WITH_OLLAMA = """
or with Ollama:

```
ollama create my-model --file Modelfile
ollama run my-model
```
"""
_NOT_FOR_OLLAMA = (
    "Do not give this file to Ollama: its chat template has no equal among Go templates. Use llama.cpp."
)
_NO_TOWER = (
    "This file holds the language model alone. For images, also give llama.cpp the source model's own `--mmproj` "
    "file: training has not changed the tower."
)


class GgufFormat(ExportFormat):
    library_name = "gguf"

    def __init__(self, model: TrainedModel, settings: ExportSettings) -> None:
        super().__init__(model, settings)
        self._type = settings.gguf_quant.upper()
        self._file_name = f"model-{self._type}.gguf"
        self.base_model = hub_id(model.manifest)
        self._hyperparameters = Hyperparameters(model.skeleton.config)
        self._plan = TensorPlan(model, self._hyperparameters, self._type, self._codes)
        self.size_bytes = sum(tensor.size_bytes for tensor in self._plan.tensors)

        tokenizer, generation = self._trained_tokenizer()
        self._vocabulary = Vocabulary(tokenizer, self._hyperparameters.text_config.vocab_size)
        use_template = not model.run or model.run.chat_template != NO_TEMPLATE
        self._prompting = Prompting(tokenizer, generation, self._vocabulary, use_template)
        self._modelfile = modelfile(self._file_name, self._prompting)
        self.warnings = [
            *self._hyperparameters.warnings,
            *self._prompting.warnings,
            *([] if self._modelfile else [_NOT_FOR_OLLAMA]),
            *([_NO_TOWER] if tower_paths(model.skeleton) else []),
            *unquantized_warnings(self._plan.reasons),
        ]
        if self._plan.on_grid:
            self.low_bit = LowBitModel(model, settings, dict.fromkeys(self._plan.on_grid, _GRIDS[self._type]))

    @classmethod
    def check(cls, shards: ModelFolder, settings: ExportSettings) -> None:
        Hyperparameters(load_config(shards.path, settings.trust_remote_code))
        import_gguf()

    def write(self, folder: Path, advance: Advance) -> None:
        architecture, tensors = self._hyperparameters.architecture.name, self._plan.tensors
        write_gguf(folder / self._file_name, architecture, self._type, self._metadata(), tensors, advance)
        if self._modelfile:
            (folder / "Modelfile").write_text(self._modelfile, encoding="utf-8")
        if self._prompting.stop_texts:
            note(
                f"A GGUF file cannot hold all that ends an answer here. Serve it as: {self._server_command()}"
            )

    def usage(self) -> str:
        usage = _USAGE.format(type=self._type, command=self._server_command())
        return usage + _WITH_OLLAMA if self._modelfile else usage

    def _server_command(self) -> str:
        """llama-server reads escapes in these."""
        escaped = (json.dumps(text, ensure_ascii=False)[1:-1] for text in self._prompting.stop_texts)
        stops = (word for text in escaped for word in ("--reverse-prompt", text.replace("`", "\\x60")))
        return shlex.join(["llama-server", "--model", self._file_name, *stops])

    def _codes(self, name: str) -> GridMatrix:
        assert self.low_bit
        return self.low_bit.read(name)

    def _trained_tokenizer(self) -> tuple[Any, dict[str, Any]]:
        """The tokenizer and the generation config that any other export of this run would have."""
        with TemporaryDirectory() as folder:
            tokenizer = write_model_files(self.model, self.settings, Path(folder)).tokenizer
            generation = read_json(Path(folder) / "generation_config.json")
            if tokenizer is None:
                raise UserError(
                    f"A GGUF file needs a tokenizer, and {self.settings.shards} has none that loads. Prepare "
                    "the model again with its tokenizer's files, or export it with --format merged."
                )
            # A multimodal model may keep its template in the processor's files.
            tokenizer.chat_template = templates_in_force(tokenizer, RecordSettings())
        return tokenizer, generation

    def _metadata(self) -> Metadata:
        ggml = self._vocabulary.metadata | self._prompting.metadata
        return {
            "general.type": "model",
            "general.name": model_name(self.model.manifest),
            **self._hyperparameters.metadata,
            **{f"tokenizer.ggml.{key}": value for key, value in ggml.items()},
            **self._prompting.templates,
        }
