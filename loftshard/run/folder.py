"""A run's folder: its saved settings, its checkpoints' paths, and the checks before it is written or resumed."""

import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from loftshard.base.atomic import PARTIAL, atomic_file, lock, refuse_links
from loftshard.base.console import note, warn
from loftshard.base.errors import FormatError, UserError
from loftshard.base.options import options_of, plain_values
from loftshard.data.settings import NO_TEMPLATE, RecordSettings
from loftshard.format.hub import HUB_PREFIX
from loftshard.run.adapter import (
    ADAPTER_NAME,
    RUN_FORMAT_VERSION,
    START_NAME,
    best_checkpoint,
    checkpoints_of,
    own_shards_remedy,
)
from loftshard.run.info import SETTINGS_NAME, RunInfo
from loftshard.run.settings import TrainSettings

Settings = TypeVar("Settings", bound=RecordSettings)

METRICS_NAME = "metrics.jsonl"
CHAT_TEMPLATE_NAME = "chat_template.jinja"

# These decide which examples and parameters each step has, so a run cannot resume with other values.
FIXED_SETTINGS = (
    "objective",
    "beta",
    "seq_len",
    "packing",
    "batch_size",
    "seed",
    "eval_split",
    "init_step",
    "train_embeddings",
    "train_head",
    "optimizer",
    "switch_every",
    "block_order",
    "layers_per_block",
)
_FIRST_ENCODER_VERSION = 5  # that of the runs which record none
_PATH_SETTINGS = ("shards", "init_from", "chat_template", "deepspeed_config")
_DATA_SETTINGS = ("data", "eval_data")  # Each is saved as null, as one name, or as a list of several.
_RUNS = Path("runs")


class _DamagedRecordError(FormatError):
    pass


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


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08d}.safetensors"

    def checkpoints(self) -> list[Path]:
        return list(checkpoints_of(self.path).values())

    def keep_newest(self, count: int) -> None:
        """The best checkpoint is kept as well."""
        best = best_checkpoint(self.path)
        for step, old in list(checkpoints_of(self.path).items())[count:]:
            if step != best:
                old.unlink()

    def set_aside_diverged(self, step: int) -> None:
        """The weights after `step` gave a loss that is not finite, so resuming should start before them."""
        path = self.checkpoint_path(step)
        if path.exists() and len(self.checkpoints()) > 1:
            path.replace(path.with_suffix(".diverged"))

    def saved_settings(self) -> dict[str, Any]:
        """The run's settings, with paths that work from the current directory."""
        record, known = self._record(), {spec.name for spec in options_of(TrainSettings)} - {"relabel"}
        values = {name: value for name, value in record.get("settings", {}).items() if name in known}
        out = Path(values.get("out") or self.path)
        # If the run's own relative path still leads to it, so do the others: even in a project that has moved.
        if "directory" in record and (out.is_absolute() or out.resolve() != self.path.resolve()):
            for name in values.keys() & _PATH_SETTINGS:
                values[name] = _resolve_from(Path(record["directory"]), values.get(name))
            for name in _DATA_SETTINGS:
                sources = [values[name]] if isinstance(values.get(name), str) else values.get(name) or []
                values[name] = [_resolve_from(Path(record["directory"]), source) for source in sources]
        template, copy = values.get("chat_template"), self.path / CHAT_TEMPLATE_NAME
        if template and copy.is_file() and not os.path.exists(os.path.expanduser(template)):
            values["chat_template"] = str(copy)
        return values

    def check_usable(self, settings: TrainSettings, model_id: str) -> None:
        """Refuse to overwrite a run or unrelated files, and to resume with another model or other fixed settings."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Choose a folder for --out.")
        # A link to a file is replaced, never written through.
        refuse_links(self.path, (entry.name for entry in self.path.glob("*") if not entry.is_file()))
        record = self._record()
        if not record:
            if others := sorted(path.name for path in self.path.glob("*") if not path.name.endswith(PARTIAL)):
                raise UserError(
                    f"{self.path} is not a run, and holds other files ({others[0]}). Choose another --out."
                )
        elif self.has_work():
            if not settings.resume:
                raise UserError(
                    f"{self.path} already holds a run, which is never overwritten. "
                    "Pass --resume to continue it, or choose another --out."
                )
            self._check_same_run(record, settings, model_id)

    def _check_same_run(self, record: dict[str, Any], settings: TrainSettings, model_id: str) -> None:
        if record["model_id"] != model_id:
            raise UserError(
                f"{self.path} was trained on another base model than {settings.shards}. "
                f"{own_shards_remedy(settings.shards, record['model_id'])}; or choose another --out."
            )
        self.check_unchanged(vars(settings))
        saved, given = self.saved_settings().get("init_from"), settings.init_from
        if (saved and Path(saved).resolve()) != (given and given.resolve()):
            raise self._changed("--init-from", saved, given)

    def check_unchanged(self, values: Mapping[str, Any]) -> None:
        """Refuse those of `values` that a run cannot resume with."""
        record = self._record()
        for spec in options_of(TrainSettings) if record and self.has_work() else ():
            saved = record["settings"].get(spec.name, spec.default)
            if spec.name in FIXED_SETTINGS and values.get(spec.name, saved) != saved:
                raise self._changed(spec.flag, saved, values[spec.name])

    def _changed(self, flag: str, saved: Any, given: Any) -> UserError:
        started = f"without {flag}" if saved is None else f"with {flag} {saved}"
        return UserError(
            f"{self.path} was started {started}, and cannot resume with {given}. "
            f"Leave {flag} out, or choose another --out."
        )

    def first_compared_step(self, info: RunInfo, step: int) -> int:
        """For a run that goes on after `step`. Losses on other held-out data say nothing about its best step."""
        record = self._record()
        if not step:
            return 0
        if record.get("eval_fingerprint", info.eval_fingerprint) != info.eval_fingerprint:
            return step + 1
        return min(record.get("first_compared_step", 0), step + 1)

    def check_same_data(self, settings: TrainSettings, info: RunInfo) -> None:
        """Refuse to resume where the same step would hold other examples."""
        record = self._record()
        if not (record and self.has_work()):
            return
        if record["packing"] != info.packing:
            raise UserError(
                f"{self.path} was trained {'with' if record['packing'] else 'without'} packing, and here sequence "
                f"packing would be {'off' if record['packing'] else 'on'}. Resume on the kind of device and with the "
                "library versions that the run started with."
            )
        if record["data_fingerprint"] == info.data_fingerprint:
            return
        data = ", ".join(settings.data) or "the packaged sample"
        if record.get("encoder_version", _FIRST_ENCODER_VERSION) >= info.encoder_version:
            raise UserError(
                f"{self.path} was trained on other data: {data} does not give the "
                "same tokens. Resume with the data and data options it started with, or choose another --out."
            )
        if not settings.relabel:
            raise UserError(
                f"{self.path} was started by an earlier loftshard, and {data} now gives other tokens or labels. "
                "Unless this is other data or has other data options, its labels have been corrected, and the run has "
                "learned from wrong ones. `train data` shows the right ones. To go on with them from the run's last "
                "checkpoint, add --relabel; to start afresh, choose another --out."
            )
        note(f"{self.path} goes on with the corrected labels of {data}.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with lock(self.path, f"Another `train` is writing {self.path}. Stop it, or choose another --out."):
            for leftover in (*self.path.glob(f".*{PARTIAL}"), *self.path.glob(f"checkpoints/.*{PARTIAL}")):
                leftover.unlink()
            yield

    def save_settings(self, settings: TrainSettings, info: RunInfo) -> None:
        record = {"loftshard_run_version": RUN_FORMAT_VERSION, **asdict(info), "directory": str(Path.cwd())}
        record["settings"] = values = plain_values(settings)
        values |= {name: next(iter(values[name]), None) for name in _DATA_SETTINGS if len(values[name]) < 2}
        self.write_text(SETTINGS_NAME, json.dumps(record, indent=1) + "\n")

    def write_text(self, name: str, text: str) -> None:
        with atomic_file(self.path / name) as temporary:
            temporary.write_text(text, encoding="utf-8")

    def has_work(self) -> bool:
        """A run that failed before its first step holds nothing to lose."""
        metrics = self.path / METRICS_NAME
        logged = metrics.is_file() and metrics.stat().st_size > 0
        return logged or bool(self.checkpoints()) or (self.path / ADAPTER_NAME).exists()

    def _record(self) -> dict[str, Any]:
        path = self.path / SETTINGS_NAME
        if not path.is_file():
            return {}
        try:
            record = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise _DamagedRecordError(
                f"{path} is damaged ({error}). Restore it, or choose another --out."
            ) from None
        if not isinstance(record, dict) or "loftshard_run_version" not in record:
            return {}
        if record["loftshard_run_version"] != RUN_FORMAT_VERSION:
            raise FormatError(f"{path} is from a newer loftshard. Upgrade loftshard.")
        return record


def _resolve_from(directory: Path, name: str | None) -> str | None:
    """A name that is no path in `directory`, such as a hub dataset's, is kept. A folder may end in `:SPLIT`."""
    if not name or name == NO_TEMPLATE or name.startswith(HUB_PREFIX) or directory == Path.cwd():
        return name
    found = any(os.path.exists(directory / part) for part in (name, name.partition(":")[0]))
    return str(directory / name) if found else name


def starting_point(settings: TrainSettings) -> tuple[Path | None, str | None]:
    """The run and the step whose weights training starts from. Once under way, a run has its own copy of them."""
    out = settings.out
    if settings.init_from and out and (out / START_NAME).is_file() and RunFolder(out).has_work():
        return out, "0"
    return settings.init_from, settings.init_step


def trained_settings(run: Path | None) -> dict[str, Any]:
    """The saved settings of a run whose weights are to be used. Those serve without them, though not to resume."""
    try:
        return RunFolder(run).saved_settings() if run else {}
    except _DamagedRecordError:
        assert run
        _warn_of_damage(run / SETTINGS_NAME)
        return {}


@functools.cache
def _warn_of_damage(path: Path) -> None:
    warn(f"{path} is damaged, so the run's settings are not used, such as its chat template's arguments.")


def with_run_template(run: Path | None, given: str | None) -> str | None:
    """The `--chat-template` for using a run: the one given, else the one it was trained with."""
    if given or run is None:
        return given
    if (run / CHAT_TEMPLATE_NAME).is_file():
        return str(run / CHAT_TEMPLATE_NAME)
    return NO_TEMPLATE if trained_settings(run).get("chat_template") == NO_TEMPLATE else None


def as_trained(settings: Settings, run: Path | None) -> Settings:
    """The settings with the run's chat template and its arguments, where they give no others."""
    saved = trained_settings(run).get("chat_template_kwargs")
    arguments = RecordSettings(chat_template_kwargs=saved).template_arguments | settings.template_arguments
    return replace(
        settings,
        chat_template=with_run_template(run, settings.chat_template),
        chat_template_kwargs=json.dumps(arguments) if arguments else None,
    )
