"""`train --model` and a job's file: prepare the shards if they are not there, train, and export."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from loftshard.base.child import child_process
from loftshard.base.console import note, quoted
from loftshard.base.distributed import is_main_process, world_from_environment
from loftshard.base.documents import read_json, write_json
from loftshard.base.errors import UserError
from loftshard.base.job_file import EXPORT, LOFTQ, PACK, TRAIN, JobFile, read_job
from loftshard.base.options import Group, from_values, options_of, plain_values
from loftshard.data.locate import locate_data, split_weight
from loftshard.export.settings import ExportSettings
from loftshard.format.hub import HUB_PREFIX
from train.job import TrainJob
from train.launcher.spawn import checked_job, run_job
from train.resolve import layered_training, resolve_training
from train.run.folder import RunFolder
from train.settings import PipelineSettings, TrainSettings

# A job that is run again may differ in these from its run, since they do not change what was learned so far.
_FREE_GROUPS = (Group.HARDWARE, Group.PERFORMANCE, Group.OUTPUT, Group.EVALUATION)
_FREE_OPTIONS = ("steps", "epochs", "shards", "data", "chat_template", "init_from", "trust_remote_code")


@dataclass(frozen=True)
class Pipeline:
    typed: Mapping[str, Any]  # flags, which override the file
    config: Path | None
    loftq: Mapping[str, Any] = field(default_factory=dict)  # more values for `prep loftq`, from a program

    def train(self) -> Path | None:
        """Returns the run's folder. Under another launcher, only rank 0 gets it."""
        job = checked_job(self.resolve)
        if is_main_process():
            data = ", ".join(job.settings.data) or "the packaged sample (give --data for your own)"
            into = f", into {job.out}" if job.out else ""
            note(f"Training the shards in {job.settings.model.shards} on {data}{into}.")
        return Path(run) if (run := run_job(job)) else None

    def export(self, run: Path) -> Path | None:
        """If the file has a table for it."""
        if EXPORT not in self.file.tables:
            return None
        if _has_peers():
            note(
                f"Next, with no launcher: train export --config {quoted(self.file.path)} --run {quoted(run)}"
            )
            return None
        from loftshard.export.command import export

        return export(from_values(ExportSettings, RunFolder(run).with_shards(self._export_values(run))))

    @cached_property
    def file(self) -> JobFile:
        return read_job(self.config)

    @cached_property
    def _values(self) -> dict[str, Any]:
        stored = self.file.values(TRAIN, PipelineSettings)
        typed = {name: value for name, value in self.typed.items() if value is not None}
        return {name: value for name, value in stored.items() if not _replaced(name, typed)} | typed

    def _export_values(self, run: Path) -> dict[str, Any]:
        trust = {"trust_remote_code": self._values.get("trust_remote_code")}
        return trust | self.file.values(EXPORT, ExportSettings) | {"run": run}

    def resolve(self) -> TrainJob:
        values = dict(self._values)
        model = PipelineSettings(values.pop("model", None)).model
        if self.file.tables and not self.file.is_flat and "resume" not in values:
            _check_same_job(RunFolder(from_values(TrainSettings, values).output.out or Path()), values)
            values["resume"] = True
        if EXPORT in self.file.tables:
            from_values(ExportSettings, self._export_values(Path()))
        if model or self.loftq or self.file.rules or self.file.tables.keys() & {LOFTQ, PACK}:
            values["shards"] = self._provide(model, *layered_training(values))
        return resolve_training(values)

    def _provide(self, model: str | None, values: Mapping[str, Any], out: RunFolder | None) -> str:
        """Whatever can be refused without the shards is, since preparing them may take hours."""
        settings, shards = from_values(TrainSettings, values), values.get("shards")
        if str(shards).startswith(HUB_PREFIX):
            raise UserError(
                f"--model prepares shards in a folder, and --shards is {shards}. Give one of them."
            )
        settings.objective.check()
        for name in (*(split_weight(each)[0] for each in settings.data), *settings.held_out.eval_data):
            locate_data(name)
        if out and is_main_process():
            out.check_free(settings)
        loftq = {"model": model, "trust_remote_code": settings.model.trust_remote_code or None, **self.loftq}
        request = {
            "config": str(self.file.path) if self.file.tables and not self.file.is_flat else None,
            "loftq": {name: value for name, value in loftq.items() if value is not None},
            "train": plain_values(settings),
            "shards": shards and str(shards),
            "may_prepare": not _has_peers(),
        }
        return _ask_prep(request)


def _replaced(name: str, typed: Mapping[str, Any]) -> bool:
    """Flags that say one thing in two ways. Typing either replaces the file's."""
    return any(
        name in pair and typed.keys() & pair for pair in ({"steps", "epochs"}, {"eval_data", "eval_split"})
    )


def _has_peers() -> bool:
    return bool((world := world_from_environment()) and world.world_size > 1)


def _check_same_job(out: RunFolder, values: Mapping[str, Any]) -> None:
    """A job goes on by itself. After an edit, its run would then not be what the file says."""
    if not (record := out.binding):
        return
    saved = plain_values(from_values(TrainSettings, record.settings))
    wanted = plain_values(from_values(TrainSettings, values))
    for spec in options_of(TrainSettings):
        is_chosen = spec.name in values or not (spec.fitted or spec.default is None)
        is_free = spec.group in _FREE_GROUPS or spec.name in _FREE_OPTIONS
        if is_chosen and not is_free and wanted[spec.name] != saved[spec.name]:
            raise UserError(
                f"{out} was trained with {spec.flag} {saved[spec.name]}, and the job now has {wanted[spec.name]}. "
                "Choose another --out for a new run, or add --resume to go on with this one."
            )


def _ask_prep(request: Mapping[str, Any]) -> str:
    with tempfile.TemporaryDirectory(prefix="loftshard-") as folder:
        write_json(asked := Path(folder, "request.json"), request)
        environment = {**os.environ, "RANK": "0", "WORLD_SIZE": "1"}
        answer = asked.with_name("answer.json")
        with child_process("prep.provide", str(asked), str(answer), environment=environment) as process:
            status = process.wait()
        if not answer.is_file():
            raise UserError(
                f"Preparing the shards ended with status {status}. If memory ran out, see `prep plan`. The same "
                "command resumes after the last finished layer."
            )
        if "error" in (found := read_json(answer)):
            raise UserError(found["error"])
        return str(found["shards"])
