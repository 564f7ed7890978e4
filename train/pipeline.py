"""`train --model` and a job's file: prepare the shards if they are not there, train, and export."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from loftshard.base.child import child_process
from loftshard.base.console import note, quoted
from loftshard.base.distributed import is_main_process, world_from_environment
from loftshard.base.documents import read_json, write_json
from loftshard.base.errors import UserError, explain_os_errors
from loftshard.base.job_file import EXPORT, LOFTQ, PACK, TRAIN, JobFile, read_job
from loftshard.base.options import Group, Option, from_values, options_of, plain_values, user_path
from loftshard.data.locate import locate_data, split_weight
from loftshard.export.destination import check_export_folder
from loftshard.export.settings import ExportSettings
from loftshard.format.hub import HUB_PREFIX
from train.job import TrainJob, check_without_shards
from train.launcher.spawn import checked_job, run_job
from train.resolve import layered_training, resolve_training
from train.run.folder import RunFolder
from train.settings import PipelineSettings, TrainSettings
from train.zero.config import read_user_config

# A job that is run again may differ from its run in these, unless they are fixed: they leave what was learned as it is.
_FREE_GROUPS = (Group.HARDWARE, Group.PERFORMANCE, Group.OUTPUT, Group.EVALUATION)
_FREE_OPTIONS = ("steps", "epochs", "share_prefixes", "trust_remote_code")
_PATHS = ("shards", "data", "chat_template", "init_from", "reward")  # The run checks what these lead to.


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
        try:
            return Path(run) if (run := run_job(job)) else None
        except SystemExit:
            if self._exports:
                note("Or run the job again, which also makes its export.")
            raise

    def export(self, run: Path) -> Path | None:
        """If the file has a table for it. `train` has said why a run is no better, if it is not."""
        command = f"train export --config {quoted(self.file.path)} --run {quoted(run)}"
        if EXPORT not in self.file.tables:
            return None
        if RunFolder(run).why_no_better():
            raise UserError(
                f"{run} has not improved the model, so the job does not export it. The run is saved. "
                f"To export it all the same: {command}"
            )
        if not self._exports:
            note(f"Next, with no launcher: {command}")
            return None
        from loftshard.export.command import export

        try:
            with explain_os_errors():
                return export(self._export_settings(RunFolder(run)))
        except UserError as error:
            raise UserError(f"{error}\nThe run is saved. Those flags belong to: {command}") from error

    @cached_property
    def file(self) -> JobFile:
        return read_job(self.config)

    @property
    def trusts_remote_code(self) -> bool:
        return self._values.get("trust_remote_code") is True

    @property
    def _exports(self) -> bool:
        return EXPORT in self.file.tables and not _has_peers()

    @cached_property
    def _values(self) -> dict[str, Any]:
        stored = self.file.values(TRAIN, PipelineSettings)
        typed = {name: value for name, value in self.typed.items() if value is not None}
        return {name: value for name, value in stored.items() if not _replaced(name, typed)} | typed

    def _export_settings(self, run: RunFolder) -> ExportSettings:
        own = {"run": run.path, "trust_remote_code": self._values.get("trust_remote_code")}
        return from_values(ExportSettings, run.with_shards(self.file.values(EXPORT, ExportSettings, own)))

    def resolve(self) -> TrainJob:
        values = dict(self._values)
        model = PipelineSettings(values.pop("model", None)).model
        if is_whole := self.file.is_job and "resume" not in values:
            values["resume"] = True
        layered, out = layered_training(values, is_whole)
        export = self._export_settings(out) if out and EXPORT in self.file.tables else None
        if out and export and self._exports:
            self._check_export_folder(export, out, layered.get("shards"))
        if model or self.loftq or self.file.rules or self.file.tables.keys() & {LOFTQ, PACK}:
            values["shards"] = self._provide(model, layered, out, export.out if export else None)
        job = resolve_training(values, is_whole)
        if is_whole:
            _check_same_job(job)
        if export and self._exports:
            from loftshard.export.command import FORMATS

            with self._about_export():
                FORMATS[export.format, export.chosen_base].check(job.folder, export)
        return job

    def _check_export_folder(self, export: ExportSettings, run: RunFolder, shards: Any) -> None:
        assert export.out
        with self._about_export():
            for other in (run.path, *([user_path(str(shards))] if shards else [])):
                if other.resolve().is_relative_to(export.out.resolve()):
                    raise UserError(f"{export.out} would hold {other} too. Choose another --out.")
            if check_export_folder(export.out) is not None and not run.has_work():
                raise UserError(
                    f"{export.out} holds an export, and {run} is a new run. Move it away, or choose another --out."
                )

    @contextmanager
    def _about_export(self) -> Iterator[None]:
        """To `train`, --out is the run's."""
        try:
            yield
        except UserError as error:
            message = str(error).replace("--out", "`out` in that table")
            raise UserError(f"{self.file.path}, [{EXPORT}]: {message}") from error

    def _provide(
        self, model: str | None, values: Mapping[str, Any], out: RunFolder | None, export: Path | None
    ) -> str:
        """Whatever can be refused without the shards is, since preparing them may take hours."""
        settings, shards = from_values(TrainSettings, values), values.get("shards")
        if str(shards).startswith(HUB_PREFIX):
            raise UserError(
                f"--model prepares shards in a folder, and --shards is {shards}. Give one of them."
            )
        settings.objective.check()
        for name in (*(split_weight(each)[0] for each in settings.data), *settings.held_out.eval_data):
            locate_data(name)
        check_without_shards(settings, out, is_main_process())
        if settings.ranks.deepspeed_config:
            read_user_config(settings.ranks.deepspeed_config)
        loftq = {"model": model, "trust_remote_code": self._values.get("trust_remote_code"), **self.loftq}
        request = {
            "config": str(self.file.path) if self.file.is_job else None,
            "loftq": {name: value for name, value in loftq.items() if value is not None},
            "train": plain_values(settings),
            "shards": str(settings.model.shards) if shards else None,
            "taken": [str(each) for each in (out, export) if each],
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


def _check_same_job(job: TrainJob) -> None:
    """A job goes on by itself. After an edit, its run would then not be what the file says."""
    if not (job.out and (record := job.out.binding)):
        return
    saved, wanted = plain_values(from_values(TrainSettings, record.settings)), plain_values(job.settings)
    for spec in options_of(TrainSettings):
        old, new = saved[spec.name], wanted[spec.name]
        is_free = (spec.group in _FREE_GROUPS and not spec.fixed) or spec.name in _FREE_OPTIONS
        if not is_free and (bool(old) != bool(new) if spec.name in _PATHS else old != new):
            raise UserError(
                f"{job.out} was trained with {_shown(spec, old)}, and the job now has {_shown(spec, new)}. "
                "Choose another --out for a new run, or add --resume to go on with this one."
            )


def _shown(spec: Option, value: Any) -> str:
    if value is None or value is False or value == []:
        return f"no {spec.flag}"
    items = value if isinstance(value, list) else [value]
    return spec.flag if value is True else " ".join(f"{spec.flag} {each}" for each in items)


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
