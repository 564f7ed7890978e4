"""A run's folder, for the job that writes it: its name, its lock, and the checks before it is written or resumed."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from loftshard.base.atomic import PARTIAL, atomic_file, lock
from loftshard.base.console import note, quoted
from loftshard.base.errors import UserError
from loftshard.base.options import from_values, options_of, plain_values
from loftshard.run.adapter import own_shards_remedy
from loftshard.run.folder import ADAPTER_NAME, START_NAME, Run
from loftshard.run.logs import METRICS_NAME, read_log
from loftshard.run.record import RUN_FORMAT_VERSIONS, SETTINGS_NAME, RunInfo, RunRecord, parse_record
from train.settings import TrainSettings

_RUNS = Path("runs")


def latest_run_path() -> Path:
    return _numbered_run(max(_last_run_number(), 1))


def claim_run_path() -> Path:
    """Make the next free `runs/run-NNN`. Of two jobs that try for one, `mkdir` gives it to only one."""
    _RUNS.mkdir(exist_ok=True)
    number = _last_run_number()
    while True:
        number += 1
        with suppress(FileExistsError):
            _numbered_run(number).mkdir()
            return _numbered_run(number)


def _numbered_run(number: int) -> Path:
    return _RUNS / f"run-{number:03d}"


def _last_run_number() -> int:
    matches = (re.fullmatch(r"run-(\d+)", path.name) for path in _RUNS.glob("run-*"))
    return max((int(match[1]) for match in matches if match), default=0)


class RunFolder(Run):
    def has_work(self) -> bool:
        """A run that failed before its first step holds nothing to lose."""
        metrics = self.path / METRICS_NAME
        logged = metrics.is_file() and metrics.stat().st_size > 0
        return logged or bool(self.checkpoints()) or (self.path / ADAPTER_NAME).exists()

    def has_its_start(self, settings: TrainSettings) -> bool:
        """Whether this is a second stage that has its own copy of the weights that the settings start from."""
        record, start = self.record, self.path / START_NAME
        if not (record and record.inputs.init_from and settings.init_from):
            return False
        if not self.has_work():  # Nothing binds it yet.
            saved = from_values(TrainSettings, record.settings).init_step, record.inputs.init_from.resolve()
            return start.is_file() and saved == (settings.init_step, settings.init_from.resolve())
        if not start.is_file():
            raise UserError(
                f"{start} is missing. It holds the weights that the run started from, and {record.inputs.init_from} "
                f"may have changed since. Restore it, or start a new run with --init-from {quoted(self.path)}."
            )
        return True

    @property
    def binding(self) -> RunRecord | None:
        """The record that a job in this folder must agree with."""
        return self.record if self.has_work() else None

    def check_free(self, settings: TrainSettings) -> None:
        """Refuse to overwrite a run or unrelated files."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self} is a file. Choose a folder for --out.")
        self.check_links()
        others = sorted(path.name for path in self.path.glob("*") if not path.name.endswith(PARTIAL))
        if others and not self.record:
            raise UserError(
                f"{self} is not a run, and holds other files ({others[0]}). Choose another --out."
            )
        if self.binding and not settings.output.resume:
            raise UserError(
                f"{self} already holds a run, which is never overwritten. "
                "Pass --resume to continue it, or choose another --out."
            )

    def check_usable(self, settings: TrainSettings, model_id: str) -> None:
        """Also refuse to resume with another model or other fixed settings."""
        self.check_free(settings)
        if not (record := self.binding):
            return
        if record.info.model_id != model_id:
            raise UserError(
                f"{self} was trained on another base model than {settings.model.shards}. "
                f"{own_shards_remedy(settings.model.shards, record.info.model_id)}; or choose another --out."
            )
        self.check_unchanged(plain_values(settings))
        saved, given = record.inputs.init_from, settings.init_from
        if (saved and saved.resolve()) != (given and given.resolve()):
            raise self._changed("--init-from", saved, given)

    def check_unchanged(self, values: Mapping[str, Any]) -> None:
        """Refuse those of `values` that the run cannot resume with."""
        if record := self.binding:
            saved = plain_values(from_values(TrainSettings, record.settings))
            for spec in options_of(TrainSettings):
                given = values.get(spec.name)
                if spec.fixed and given is not None and spec.plain(given) != saved[spec.name]:
                    raise self._changed(spec.flag, saved[spec.name], given)

    def _changed(self, flag: str, saved: Any, given: Any) -> UserError:
        started = f"without {flag}" if saved is None else f"with {flag} {saved}"
        return UserError(
            f"{self} was started {started}, and cannot resume with {given}. "
            f"Leave {flag} out, or choose another --out."
        )

    def check_same_data(self, settings: TrainSettings, info: RunInfo) -> None:
        """Refuse to resume where the same step would hold other examples."""
        if not (record := self.binding):
            return
        saved = record.info
        if saved.packing != info.packing:
            raise UserError(
                f"{self} was trained {'with' if saved.packing else 'without'} packing, and here sequence "
                f"packing would be {'off' if saved.packing else 'on'}. Resume on the kind of device and with the "
                "library versions that the run started with."
            )
        if saved.data_fingerprint == info.data_fingerprint:
            return
        data = ", ".join(settings.data) or "the packaged sample"
        if saved.encoder_version >= info.encoder_version:
            raise UserError(
                f"{self} was trained on other data: {data} does not give the "
                "same tokens, or an image has changed. Resume with the data, held-out data and data options it "
                "started with, or choose another --out."
            )
        if not settings.output.relabel:
            raise UserError(
                f"{self} was started by an earlier loftshard, and {data} now gives other tokens or labels. "
                "Unless this is other data or has other data options, its labels have been corrected, and the run has "
                "learned from wrong ones. `train data` shows the right ones. To go on with them from the run's last "
                "checkpoint, add --relabel; to start afresh, choose another --out."
            )
        note(f"{self} goes on with the corrected labels of {data}.")

    def first_compared_step(self, info: RunInfo, step: int) -> int:
        """For a run that goes on after `step`. Losses on other held-out data say nothing about its best step."""
        if not (step and self.record):
            return 0
        saved = self.record.info
        if saved.eval_fingerprint not in (None, info.eval_fingerprint):
            return step + 1
        return min(saved.first_compared_step, step + 1)

    def why_no_better(self) -> str:
        """For a run that has ended. Empty unless its logs show that it has not improved the model."""
        assert self.record
        objective = from_values(TrainSettings, self.record.settings).objective
        if reason := objective.why_nothing_was_learned(list(read_log(self.path / METRICS_NAME).values())):
            return reason
        losses, best = self.held_out_losses(), self.best_checkpoint()
        if best is None or losses[best] < losses.get(0, math.inf):
            return ""
        return (
            f"No step has {objective.improved} the held-out {objective.headline} of {objective.score_text(losses[0])} "
            f"that the run started with, so it has not improved the model. {objective.if_no_better}"
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with lock(self.path, f"Another `train` is writing {self}. Stop it, or choose another --out."):
            vars(self).pop("record", None)  # Another job may have written it while the model loaded.
            for leftover in (*self.path.glob(f".*{PARTIAL}"), *self.path.glob(f"checkpoints/.*{PARTIAL}")):
                leftover.unlink()
            yield

    def save_record(self, settings: TrainSettings, info: RunInfo) -> None:
        document = {"loftshard_run_version": RUN_FORMAT_VERSIONS[-1], **asdict(info)}
        document |= {"directory": str(Path.cwd()), "settings": plain_values(settings)}
        self.write_text(SETTINGS_NAME, json.dumps(document, indent=1) + "\n")
        self.record = parse_record(self.path, document)

    def write_text(self, name: str, text: str) -> None:
        with atomic_file(self.path / name) as temporary:
            temporary.write_text(text, encoding="utf-8")

    def keep_newest(self, count: int) -> None:
        """The best checkpoint is kept as well."""
        best = self.best_checkpoint()
        for step, old in list(self.checkpoints().items())[count:]:
            if step != best:
                old.unlink()

    def set_aside_diverged(self, step: int) -> None:
        """The weights after `step` gave a loss that is not finite, so resuming should start before them."""
        path = self.checkpoint_path(step)
        if path.exists() and len(self.checkpoints()) > 1:
            path.replace(path.with_suffix(".diverged"))
