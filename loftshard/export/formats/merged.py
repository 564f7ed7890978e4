"""`--format merged`: an ordinary transformers model, whose matrices are W + ΔW or Q + sBA."""

from pathlib import Path

from loftshard.export.formats.base import ExportFormat
from loftshard.export.hf_weights import model_pieces
from loftshard.export.model_files import write_model_files
from loftshard.export.settings import ExportSettings
from loftshard.export.source import hub_id
from loftshard.export.stream import Advance, total_bytes, write_model
from loftshard.export.weights import TrainedModel

_USAGE = """\
This is a full model in {dtype}, with {contents}.
To load it, with `DIR` as the path of this folder:

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("DIR")
tokenizer = AutoTokenizer.from_pretrained("DIR")
```

**Do not quantize it by plain rounding**, as `load_in_4bit` and `llama-quantize` do: that can undo much of the
fine-tuning. For a low-bit model, use `train export --format gguf` or `--format compressed-tensors`, which calibrate.
"""


class MergedFormat(ExportFormat):
    library_name = "transformers"

    def __init__(self, model: TrainedModel, settings: ExportSettings) -> None:
        super().__init__(model, settings)
        self._weights = model_pieces(model, merged=model.matrices)
        self.size_bytes = total_bytes(self._weights)
        self.base_model = hub_id(model.manifest)

    def write(self, folder: Path, advance: Advance) -> None:
        self.files = write_model_files(self.model, self.settings, folder)
        write_model(folder, self._weights, self.settings.max_shard_size, advance)

    def usage(self) -> str:
        contents = "the LoRA adapter merged into the dequantized weights"
        if self.settings.on_original:
            contents = "what training added merged into the source model's own weights"
        return _USAGE.format(dtype=self.settings.dtype, contents=contents)
