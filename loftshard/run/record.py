"""`RUN/settings.json`: a run's final settings, and what identifies it.

A run that a program saved has no record. A damaged record is refused by every command, since the run's weights would
be used with another chat template or on other data than it was trained with.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loftshard.base.documents import read_json
from loftshard.base.errors import FormatError, UserError, first_line
from loftshard.base.options import from_values
from loftshard.data.settings import NO_TEMPLATE, DataSettings
from loftshard.format.hub import HUB_PREFIX
from loftshard.objectives.objective import Objective
from loftshard.objectives.table import OBJECTIVES

if TYPE_CHECKING:
    from loftshard.data.sources import Sources

SETTINGS_NAME = "settings.json"
CHAT_TEMPLATE_NAME = "chat_template.jinja"
RUN_FORMAT_VERSIONS = (1, 2)  # The last is written.
_PATH_SETTINGS = ("shards", "init_from", "deepspeed_config")
_DATA_SETTINGS = ("data", "eval_data")
_REMEDY = "Restore it. To use the run's weights without its settings, move the file away."


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """What identifies a run, and what its defaults came to. The fields' names are the file's keys.

    A field's default is its value in the runs that were stored without it.
    """

    began_in_version: int = 1  # In format 1, --eval-data is taken whole and adapters decay towards zero.
    as_in_version_1: bool = True  # whether such a run still reads its data as it began to, until --relabel
    model_id: str
    data_fingerprint: str
    encoder_version: int = 5  # of the rules that turned the data into tokens and labels
    world_size: int
    total_steps: int
    warmup_steps: int
    # What the options came to. Where these are None, the settings give them.
    batch_size: int | None = None
    packed_len: int | None = None
    switch_every: int | None = None
    layers_per_block: int | None = None
    token_rows: dict[str, list[int]] = field(default_factory=dict)  # by table, the ids whose rows are trained
    micro_batch_size: int
    packing: bool
    dtype: str
    recomputed_layers: int
    tiled: bool = False
    offloaded_layers: int = 0  # whose saved input waits in host memory
    kept_gathered_layers: int = 0
    gathered_bytes_per_step: int  # of the layers, at most
    paths: dict[str, Any] = field(default_factory=dict)  # which implementation each part runs, and why
    eval_fingerprint: str | None = None
    held_out_overlap: int = 0  # records of --eval-data that are left out, since they are trained on
    held_out_taken: int = 0  # records that are taken out of --data, where that has all of --eval-data
    first_compared_step: int = 0  # Evaluations before it were on other held-out data.

    @property
    def reads_as_in_version_1(self) -> bool:
        return self.began_in_version < 2 and self.as_in_version_1


@dataclass(frozen=True)
class RunInputs:
    """The options of `train` that say what it read."""

    shards: Path = Path("out")
    init_from: Path | None = None
    data: tuple[str, ...] = ()
    eval_data: tuple[str, ...] = ()
    eval_split: float | None = None
    seed: int = 0


@dataclass(frozen=True)
class RunRecord:
    info: RunInfo
    objective: Objective
    dataset: DataSettings
    inputs: RunInputs
    settings: Mapping[str, Any]  # every option by name, to resume with
    as_typed: Mapping[str, Any]  # the same; but here the paths need not work from the current directory

    def sources(self) -> list["Sources"]:
        """The training data and then, if there is any, the held-out data."""
        from loftshard.data.sources import training_sources

        inputs = self.inputs
        return training_sources(
            inputs.data,
            inputs.eval_data,
            inputs.eval_split,
            inputs.seed,
            self.dataset,
            unseen=self.info.held_out_overlap > 0,
            taken=self.info.held_out_taken > 0,
        )


def read_record(run: Path) -> RunRecord | None:
    path = run / SETTINGS_NAME
    document = read_json(path, _REMEDY) if path.is_file() else {}
    if "loftshard_run_version" not in document:  # It is some other program's file.
        return None
    if document["loftshard_run_version"] not in RUN_FORMAT_VERSIONS:
        raise FormatError(f"{path} is from a newer loftshard. Upgrade loftshard.")
    return parse_record(run, document)


def parse_record(run: Path, document: Mapping[str, Any]) -> RunRecord:
    from pydantic import TypeAdapter, ValidationError

    try:
        as_typed = _migrated(document["settings"], document["loftshard_run_version"])
        settings = _located(as_typed, Path(document["directory"]), run)
        objective = from_values(OBJECTIVES[settings["objective"]], settings)
        dataset = objective.reading(from_values(DataSettings, settings))
        info, inputs = TypeAdapter(tuple[RunInfo, RunInputs]).validate_python((document, settings))
        dataset = replace(dataset, as_in_version_1=info.reads_as_in_version_1, is_accepted=True)
        return RunRecord(info, objective, dataset, inputs, settings, as_typed)
    except ValidationError as error:
        fault = "`{loc[1]}`: {msg}".format(**error.errors()[0])
    except KeyError as error:
        fault = f"{error} is missing or unknown"
    except (UserError, TypeError, ValueError, AttributeError) as error:
        fault = first_line(error)
    raise FormatError(f"{run / SETTINGS_NAME} is damaged ({fault}). {_REMEDY}")


def _migrated(stored: Mapping[str, Any], version: int) -> dict[str, Any]:
    """The settings of any release, in today's terms.

    A run resumes as it began. So when an option is added whose default changes the result, its value in the runs
    that were stored without it belongs here.
    """
    values = {"objective": "sft"} | {name: value for name, value in stored.items() if value is not None}
    values |= {name: [values[name]] for name in _DATA_SETTINGS if isinstance(values.get(name), str)}
    values.pop("trust_remote_code", None)  # Only whoever runs a command can give that.
    if values.get("optimizer") != "badam":
        values = {
            name: value for name, value in values.items() if name not in ("switch_every", "layers_per_block")
        }
    if version < 2 and values.get("init_from"):
        values.setdefault("init_step", "last")
    if values.pop("tensorboard", False):
        values["report_to"] = sorted({*values.get("report_to", ()), "tensorboard"})
    return values


def _located(settings: Mapping[str, Any], directory: Path, run: Path) -> dict[str, Any]:
    """The settings of a run that was started in `directory`, with paths that work from the current one."""
    values, out = dict(settings), Path(settings.get("out") or run)
    # If the run's own relative path still leads to it, so do the others: even in a project that has moved.
    if directory != Path.cwd() and (out.is_absolute() or out.resolve() != run.resolve()):
        for name in values.keys() & _PATH_SETTINGS:
            values[name] = _found_in(directory, values[name])
        for name in values.keys() & _DATA_SETTINGS:
            values[name] = [_found_in(directory, source) for source in values[name]]
    if values.get("chat_template") not in (None, NO_TEMPLATE):  # Only its own copy may get into an export.
        values["chat_template"] = str(run / CHAT_TEMPLATE_NAME)
    return values


def _found_in(directory: Path, name: str) -> str:
    """A name that is no path in `directory`, such as a hub dataset's, is kept. It may end in :SPLIT or @WEIGHT."""
    if not name or name.startswith(HUB_PREFIX):
        return name
    found = any(
        os.path.exists(directory / part)
        for part in (name, name.partition(":")[0], name.rpartition("@")[0])
        if part
    )
    return str(directory / name) if found else name
