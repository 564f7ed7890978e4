"""A run's folder, for those who read it: its record, its checkpoints, and the weights that --step chooses."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from loftshard.base.console import note, quoted
from loftshard.base.errors import FormatError, UserError
from loftshard.data.settings import NO_TEMPLATE, RecordSettings
from loftshard.format.hub import HUB_PREFIX
from loftshard.format.safetensors_io import TensorFile
from loftshard.run.logs import EVAL_NAME, METRICS_NAME, SAMPLES_NAME, best_step, read_log
from loftshard.run.record import CHAT_TEMPLATE_NAME, SETTINGS_NAME, RunRecord, read_record
from loftshard.run.settings import StepChoice

ADAPTER_NAME = "adapter.safetensors"
START_NAME = "start.safetensors"
_OWN_FILES = (
    *(SETTINGS_NAME, CHAT_TEMPLATE_NAME, METRICS_NAME, EVAL_NAME, "*.safetensors", "*.id", "answers-*.jsonl"),
    *(SAMPLES_NAME, "checkpoints", "tensorboard", "wandb"),
)

AnyRecordSettings = TypeVar("AnyRecordSettings", bound=RecordSettings)


class Run:
    """A command makes one and passes it on, so that the record is read once. Errors name the given flags."""

    def __init__(self, path: Path, flag: str = "--run", step_flag: str = "--step") -> None:
        self.path, self._flag, self._step_flag = path, flag, step_flag

    def __str__(self) -> str:
        return str(self.path)

    @cached_property
    def record(self) -> RunRecord | None:
        self.check_links()
        return read_record(self.path)

    def check_links(self) -> None:
        """A run may have come from anywhere, so none of the files that a command reads or writes there may be a link.

        Reading through one could copy a private file into an export, and writing could destroy one.
        """
        own = [path for path in self.path.glob("*") if any(map(path.match, _OWN_FILES))]
        for path in (*own, *self.path.glob("checkpoints/*")):
            if path.is_symlink():
                raise UserError(
                    f"{path} is a symbolic link, which could lead out of the run. Remove it. Or, if you trust it, "
                    f"use a copy of the run with real files, as from `cp -rL {quoted(self.path)} NEW`."
                )

    @property
    def chat_template(self) -> str | None:
        """The --chat-template that it was trained with: its own copy of that file, or `none`."""
        named, copy = (
            self.record.dataset.chat_template if self.record else None,
            self.path / CHAT_TEMPLATE_NAME,
        )
        if copy.is_file():
            return str(copy)
        if named not in (None, NO_TEMPLATE):
            raise FormatError(
                f"{copy} is missing, and the run was trained with that template. Copy its --chat-template file there."
            )
        return named

    def as_trained(self, settings: AnyRecordSettings) -> AnyRecordSettings:
        """The settings with the run's chat template and its arguments, where they give no others."""
        arguments = (
            self.record.dataset.template_arguments if self.record else {}
        ) | settings.template_arguments
        return replace(
            settings,
            chat_template=settings.chat_template or self.chat_template,
            chat_template_kwargs=json.dumps(arguments) if arguments else None,
        )

    def with_shards(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A command's values, with the run's own shards if they name none, and those are still there."""
        own = None if values.get("shards") or not self.record else self.record.settings.get("shards")
        is_there = isinstance(own, str) and (own.startswith(HUB_PREFIX) or os.path.isdir(own))
        return {**values, "shards": own} if is_there else dict(values)

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08d}.safetensors"

    def checkpoints(self) -> dict[int, Path]:
        """By step, newest first."""
        found = {p.stem.removeprefix("step-"): p for p in self.path.glob("checkpoints/step-*.safetensors")}
        return dict(sorted(((int(step), p) for step, p in found.items() if step.isdecimal()), reverse=True))

    def held_out_losses(self) -> dict[int, float]:
        """By step. Those from before a resumed run changed its held-out data cannot be compared, and are left out."""
        first = self.record.info.first_compared_step if self.record else 0
        return {step: row["loss"] for step, row in read_log(self.path / EVAL_NAME).items() if step >= first}

    def best_checkpoint(self) -> int | None:
        """The best step of those that have a checkpoint."""
        kept = self.checkpoints()
        return best_step({step: loss for step, loss in self.held_out_losses().items() if step in kept})

    def means_best(self, step: StepChoice) -> bool:
        return step == "best" or (step is None and self.best_checkpoint() is not None)

    def find_weights(self, step: StepChoice = None) -> Path | None:
        """The file of the weights at a step. None stands for the shards' own."""
        flag, step_flag = self._flag, self._step_flag
        if not self.path.exists():
            raise FormatError(
                f"The run folder {self} does not exist. Give {flag} the folder that `train` wrote."
            )
        adapter, start, kept = self.path / ADAPTER_NAME, self.path / START_NAME, self.checkpoints()
        if not (self.record or adapter.is_file() or kept):
            raise self._not_a_run()
        if self.means_best(step):
            step = "best"
        if step in (None, "last"):
            newest = max(kept, default=0)
            if adapter.is_file() and (not kept or _step_of(adapter) >= newest):
                return adapter
            # A run that was killed has only checkpoints since it last stopped.
            if not kept or not (step or adapter.is_file()):
                other = f" Or take its checkpoint of step {newest}, with {step_flag} last." if kept else ""
                raise FormatError(
                    f"{self} has no {ADAPTER_NAME}. Give {flag} the folder of a run that has ended, "
                    f"or finish this one with `train --resume`.{other}"
                )
            return kept[newest]
        if step == "best":
            if (best := self.best_checkpoint()) is None:
                raise UserError(
                    f"{self} has no checkpoint with a held-out loss, so it has no best step. Leave {step_flag} out, "
                    "or train with --eval-data or --eval-split."
                )
            return kept[best]
        if step == 0:
            return start if (self.record and self.record.inputs.init_from) or start.exists() else None
        if adapter.is_file() and step not in kept:
            kept.setdefault(_step_of(adapter), adapter)
        if step not in kept:
            steps = ", ".join(map(str, sorted({0, *kept}))) + (", or best" if self.best_checkpoint() else "")
            raise UserError(f"{self} has no checkpoint of step {step}. Give {step_flag} one of {steps}.")
        return kept[step]

    def step_number(self, step: StepChoice) -> int:
        weights = self.find_weights(step)
        return _step_of(weights) if weights else 0

    def note_choice(self, step: StepChoice) -> None:
        """Say which step the held-out losses have chosen."""
        found, best = self.step_number(step), best_step(self.held_out_losses())
        lost = "" if best in (None, found) else f" Step {best} was better, but has no checkpoint."
        if self.means_best(step):
            note(f"Using step {found}, the best checkpoint of {self}.{lost}")
        elif step is None and lost:
            note(f"Using step {found}, the last of {self}.{lost}")

    def _not_a_run(self) -> FormatError:
        """Other trainers take the path of a checkpoint or of a PEFT adapter here."""
        path, flag = self.path, self._flag
        for run in path.parents[:2]:
            steps = [step for step, file in Run(run).checkpoints().items() if file == path]
            if steps or path in (run / ADAPTER_NAME, run / "checkpoints"):
                chosen = f" {self._step_flag} {steps[0]}" if steps else ""
                return FormatError(f"{path} is only a part of a run. Give {flag} {quoted(run)}{chosen}.")
        return FormatError(
            f"{path} is not a run: it has no {ADAPTER_NAME}. Give {flag} the folder that was the --out of `train`. "
            "Shards, exports and PEFT adapters do not serve."
        )


def _step_of(weights: Path) -> int:
    file = TensorFile(weights)
    step = str(file.metadata.get("step", 0))
    if not (step.isdecimal() and len(step) < 19):
        raise file.fault("is damaged: its step is no number")
    return int(step)
