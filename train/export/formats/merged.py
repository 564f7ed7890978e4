"""`--format merged`: an ordinary transformers model, whose matrices are Q + sBA."""

from pathlib import Path

from train.export.formats.base import ExportFormat
from train.export.hf_weights import model_pieces
from train.export.model_files import write_model_files
from train.export.settings import ExportSettings
from train.export.stream import Advance, total_bytes, write_model
from train.export.weights import TrainedModel

_USAGE = """\
This is a full model in {dtype}, with the LoRA adapter merged into the dequantized weights.
To load it, with `DIR` as the path of this folder:

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("DIR")
tokenizer = AutoTokenizer.from_pretrained("DIR")
```
"""


class MergedFormat(ExportFormat):
    library_name = "transformers"

    def __init__(self, model: TrainedModel, settings: ExportSettings) -> None:
        super().__init__(model, settings)
        self._weights = model_pieces(model, merged=True)
        self.size_bytes = total_bytes(self._weights)
        if model.manifest.source.revision:  # The hub accepts only its own ids, never a local path.
            self.base_model = model.manifest.source.name

    def write(self, folder: Path, advance: Advance) -> None:
        write_model_files(self.model, self.settings, folder)
        write_model(folder, self._weights, self.settings.max_shard_bytes, advance)

    def usage(self) -> str:
        return _USAGE.format(dtype=self.settings.dtype)
