"""`RUN/adapter.safetensors`: the parameters that a run trained, to be loaded on top of its shards.

Each is unsharded and has the manifest's name and shape: a layer's flat `lora`, an embedding or head that was
trained in full, or a 16-bit layer's `packed`. It is not a PEFT adapter, and works only with the
quantized base that it was trained on. `train export` writes a PEFT adapter together with that base.

A checkpoint holds the same parameters, and so does `start.safetensors`: the weights that --init-from gave a run.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from loftshard.base.console import quoted
from loftshard.base.errors import UserError
from loftshard.format.checksummed import open_checksummed
from loftshard.format.reader import ModelFolder, find_replaced
from loftshard.format.safetensors_io import TensorFile
from loftshard.run.folder import ADAPTER_NAME, Run
from loftshard.run.record import RUN_FORMAT_VERSIONS
from loftshard.run.settings import StepChoice

if TYPE_CHECKING:
    from torch import Tensor


def run_metadata(model_id: str, step: int) -> dict[str, str]:
    """The header that adapters and checkpoints share."""
    return {"loftshard_run_version": str(RUN_FORMAT_VERSIONS[-1]), "model_id": model_id, "step": str(step)}


def check_run_metadata(file: TensorFile, shards: ModelFolder) -> None:
    version = file.metadata.get("loftshard_run_version")
    if version not in [*map(str, RUN_FORMAT_VERSIONS)]:
        raise UserError(
            f"{file.path} has run format version {version}, and this loftshard reads up to version "
            f"{RUN_FORMAT_VERSIONS[-1]}. Upgrade loftshard."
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


def open_adapter(run: Run, shards: ModelFolder, step: StepChoice = None) -> TensorFile | None:
    """The entries are the trained parameters, without a checkpoint's moments."""
    path = run.find_weights(step)
    if path is None:
        return None
    other = "write it again with `train --resume`" if path.name == ADAPTER_NAME else "choose another step"
    file = open_checksummed(path, f"Copy it again, or {other}.")
    check_run_metadata(file, shards)
    file.entries = {name: entry for name, entry in file.entries.items() if "/" not in name}
    run.note_choice(step)
    return file


class TrainedWeights:
    """The shards' parameters with a run's trained ones in their place. With no run, as `prep` wrote them."""

    def __init__(self, shards: ModelFolder, run: Run | None, step: StepChoice = None) -> None:
        self.shards = shards
        self._adapter = open_adapter(run, shards, step) if run else None
        self.trained = frozenset(self._adapter.entries) if self._adapter else frozenset()
        # By table, the token ids whose rows were trained, where the table itself was not. `read` includes them.
        self.rows: dict[str, list[int]] = {}
        self.step = int(self._adapter.metadata["step"]) if self._adapter else 0

    def read(self, name: str) -> "Tensor":
        """One whole parameter. A trained embedding or head is float32, where the shards' is bf16."""
        name = self.shards.manifest.parameter_by_name[name].name
        if not (self._adapter and name in self.trained):
            return self.shards.read(name)
        tensor = self._adapter.read(name)  # A checkpoint has it in the dtype in which it was trained.
        return tensor.bfloat16() if name.endswith(".packed") else tensor.float()
