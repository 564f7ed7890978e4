"""`RUN/adapter.safetensors`: the parameters that a run trained, to be loaded on top of its shards.

Each is unsharded and has the manifest's name and shape: a layer's flat `lora`, an embedding or head that was
trained in full, or a 16-bit layer's `packed`. It is not a PEFT adapter, and works only with the
quantized base that it was trained on. `train export` writes a PEFT adapter together with that base.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from prep.console import quoted, warn
from prep.errors import FormatError, UserError
from prep.format.reader import ModelFolder
from prep.format.replaced import find_replaced
from prep.format.safetensors_io import TensorFile
from train.run.checksummed import open_checksummed

if TYPE_CHECKING:
    from torch import Tensor

ADAPTER_NAME = "adapter.safetensors"
SETTINGS_NAME = "settings.json"
RUN_FORMAT_VERSION = 1


def run_metadata(model_id: str, step: int) -> dict[str, str]:
    """The header that adapters and checkpoints share."""
    return {"loftshard_run_version": str(RUN_FORMAT_VERSION), "model_id": model_id, "step": str(step)}


def check_run_metadata(file: TensorFile, shards: ModelFolder) -> None:
    version = file.metadata.get("loftshard_run_version")
    if version != str(RUN_FORMAT_VERSION):
        raise UserError(
            f"{file.path} has run format version {version}, and this loftshard reads up to version "
            f"{RUN_FORMAT_VERSION}. Upgrade loftshard."
        )
    if file.metadata["model_id"] != shards.manifest.model_id:
        raise UserError(
            f"{file.path} was trained on another base model than {shards.path}, and works only with that one. "
            f"{own_shards_remedy(shards.path, file.metadata['model_id'])}."
        )


def own_shards_remedy(given: Path, model_id: str) -> str:
    if kept := find_replaced(given, model_id):
        return f"Those shards were replaced, and kept: give --shards {quoted(kept)}"
    return "Give --shards the folder that it was trained on, or one resharded from it"


def checkpoints_of(run: Path) -> list[Path]:
    """Newest first."""
    return sorted(run.glob("checkpoints/step-*.safetensors"), reverse=True)


def open_adapter(run: Path, shards: ModelFolder) -> TensorFile:
    if not run.is_dir():
        raise FormatError(f"The run folder {run} does not exist. Give --run the folder that `train` wrote.")
    if not (run / ADAPTER_NAME).is_file():
        raise FormatError(
            f"{run} has no {ADAPTER_NAME}. Give --run the folder of a run that has ended, "
            "or finish this one with `train --resume`."
        )
    file = open_checksummed(run / ADAPTER_NAME, "Copy it again, or write it again with `train --resume`.")
    check_run_metadata(file, shards)
    step = int(file.metadata["step"])
    if any(path.stem > f"step-{step:08d}" for path in checkpoints_of(run)):
        warn(
            f"{file.path} is from step {step}, and the run has newer checkpoints. Finish it with `train --resume`."
        )
    return file


class TrainedWeights:
    """The shards' parameters with a run's trained ones in their place. With no run, as `prep` wrote them."""

    def __init__(self, shards: ModelFolder, run: Path | None) -> None:
        self.shards, self.run = shards, run
        self._adapter = open_adapter(run, shards) if run else None
        self.trained = frozenset(self._adapter.entries) if self._adapter else frozenset()
        self.step = int(self._adapter.metadata["step"]) if self._adapter else 0

    def read(self, name: str) -> "Tensor":
        """One whole parameter. A trained embedding or head is float32, where the shards' is bf16."""
        name = self.shards.manifest.parameter_by_name[name].name
        return self._adapter.read(name) if self._adapter and name in self.trained else self.shards.read(name)
