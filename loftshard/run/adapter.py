"""`RUN/adapter.safetensors`: the parameters that a run trained, to be loaded on top of its shards.

Each is unsharded and has the manifest's name and shape: a layer's flat `lora`, an embedding or head that was
trained in full, or a 16-bit layer's `packed`. It is not a PEFT adapter, and works only with the
quantized base that it was trained on. `train export` writes a PEFT adapter together with that base.

A checkpoint holds the same parameters, and so does `start.safetensors`: the weights that --init-from gave a run.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from loftshard.base.console import note, quoted, warn
from loftshard.base.errors import FormatError, UserError
from loftshard.format.checksummed import open_checksummed
from loftshard.format.reader import ModelFolder
from loftshard.format.replaced import find_replaced
from loftshard.format.safetensors_io import TensorFile
from loftshard.run.best import best_step, held_out_losses
from loftshard.run.info import SETTINGS_NAME, recorded
from loftshard.run.settings import BEST

if TYPE_CHECKING:
    from torch import Tensor

ADAPTER_NAME = "adapter.safetensors"
START_NAME = "start.safetensors"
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


def checkpoints_of(run: Path) -> dict[int, Path]:
    """By step, newest first."""
    found = {path.stem.removeprefix("step-"): path for path in run.glob("checkpoints/step-*.safetensors")}
    return dict(sorted(((int(step), path) for step, path in found.items() if step.isdecimal()), reverse=True))


def best_checkpoint(run: Path) -> int | None:
    """The best step of those that have a checkpoint."""
    kept = checkpoints_of(run)
    return best_step({step: loss for step, loss in held_out_losses(run).items() if step in kept})


def find_weights(run: Path, step: str | None = None, flag: str = "--run") -> Path | None:
    """The file of a run's weights at a `--step`, by default its adapter. None stands for the shards' own."""
    if not run.exists():
        raise FormatError(f"The run folder {run} does not exist. Give {flag} the folder that `train` wrote.")
    adapter, kept = run / ADAPTER_NAME, checkpoints_of(run)
    step_flag = "--step" if flag == "--run" else "--init-step"
    if not (adapter.is_file() or kept or (run / SETTINGS_NAME).is_file()):
        raise _not_a_run(run, flag, step_flag)
    if not adapter.is_file() and step is None:
        other = f" Or choose a checkpoint, as with {step_flag} {max(kept)}." if kept else ""
        raise FormatError(
            f"{run} has no {ADAPTER_NAME}. Give {flag} the folder of a run that has ended, "
            f"or finish this one with `train --resume`.{other}"
        )
    if step is None:
        return adapter
    if step == BEST:
        if (best := best_checkpoint(run)) is None:
            raise UserError(
                f"{run} has no checkpoint with a held-out loss, so it has no best step. Leave {step_flag} out, "
                "or train with --eval-data or --eval-split."
            )
        return kept[best]
    if int(step) == 0:
        started_elsewhere = recorded(run).get("settings", {}).get("init_from")
        return run / START_NAME if started_elsewhere or (run / START_NAME).exists() else None
    if adapter.is_file() and int(step) not in kept:
        kept.setdefault(step_of(adapter), adapter)
    if int(step) not in kept:
        steps = ", ".join(map(str, sorted({0, *kept}))) + (f", or {BEST}" if best_checkpoint(run) else "")
        raise UserError(f"{run} has no checkpoint of step {step}. Give {step_flag} one of {steps}.")
    return kept[int(step)]


def _not_a_run(path: Path, flag: str, step_flag: str) -> FormatError:
    """Other trainers take the path of a checkpoint or of a PEFT adapter here."""
    for run in path.parents[:2]:
        steps = [step for step, file in checkpoints_of(run).items() if file == path]
        if steps or path in (run / ADAPTER_NAME, run / "checkpoints"):
            chosen = f" {step_flag} {steps[0]}" if steps else ""
            return FormatError(f"{path} is only a part of a run. Give {flag} {quoted(run)}{chosen}.")
    return FormatError(
        f"{path} is not a run: it has no {ADAPTER_NAME}. Give {flag} the folder that was the --out of `train`. "
        "Shards, exports and PEFT adapters do not serve."
    )


def step_of(weights: Path | None) -> int:
    """Of what `find_weights` has found."""
    return int(TensorFile(weights).metadata.get("step", 0)) if weights else 0


def open_adapter(run: Path, shards: ModelFolder, step: str | None = None) -> TensorFile | None:
    """The entries are the trained parameters, without a checkpoint's moments."""
    path = find_weights(run, step)
    if path is None:
        return None
    other = "write it again with `train --resume`" if path.name == ADAPTER_NAME else "choose another step"
    file = open_checksummed(path, f"Copy it again, or {other}.")
    check_run_metadata(file, shards)
    file.entries = {name: entry for name, entry in file.entries.items() if "/" not in name}
    found = int(file.metadata["step"])
    if step is None and max(checkpoints_of(run), default=0) > found:
        warn(
            f"{file.path} is from step {found}, and the run has newer checkpoints. Finish it with `train --resume`."
        )
    if step == BEST:
        best = best_step(held_out_losses(run))
        lost = "" if best == found else f" Step {best} was better, but has no checkpoint."
        note(f"Using step {found}, the best checkpoint of {run}.{lost}")
    return file


class TrainedWeights:
    """The shards' parameters with a run's trained ones in their place. With no run, as `prep` wrote them."""

    def __init__(self, shards: ModelFolder, run: Path | None, step: str | None = None) -> None:
        self.shards, self.run = shards, run
        self._adapter = open_adapter(run, shards, step) if run else None
        self.trained = frozenset(self._adapter.entries) if self._adapter else frozenset()
        self.step = int(self._adapter.metadata["step"]) if self._adapter else 0

    def read(self, name: str) -> "Tensor":
        """One whole parameter. A trained embedding or head is float32, where the shards' is bf16."""
        name = self.shards.manifest.parameter_by_name[name].name
        if not (self._adapter and name in self.trained):
            return self.shards.read(name)
        tensor = self._adapter.read(name)  # A checkpoint has it in the dtype in which it was trained.
        return tensor.bfloat16() if name.endswith(".packed") else tensor.float()
