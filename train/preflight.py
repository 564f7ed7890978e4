"""Resolve a job's settings and check them, before any rank starts and without importing torch."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from loftshard.base.console import quoted
from loftshard.base.distributed import World, world_from_environment
from loftshard.base.documents import read_toml
from loftshard.base.errors import UserError, import_extra
from loftshard.base.options import options_of, table_values, user_path
from loftshard.data.locate import locate_data
from loftshard.data.settings import DPO, DataSettings
from loftshard.format.hub import open_folder
from loftshard.format.layout import overlapping_ranks
from loftshard.format.manifest import MODEL
from loftshard.format.reader import ModelFolder
from loftshard.format.safetensors_io import TensorFile
from loftshard.hf.hub import model_files_in
from loftshard.run.adapter import check_run_metadata, find_weights
from loftshard.run.folder import RunFolder, as_trained, latest_run_path, starting_point, trained_settings
from loftshard.run.settings import (
    DEFAULT_BETA,
    DEFAULT_FULL_LR,
    DEFAULT_LORA_LR,
    EvalSettings,
    ModelSettings,
    TrainSettings,
)
from loftshard.run.sources import data_sources, run_settings
from train.optim import trains_full_weights
from train.zero.config import UserConfig, read_user_config

if TYPE_CHECKING:
    from loftshard.data.tokenize.store import TokenizedData

Settings_co = TypeVar("Settings_co", bound=ModelSettings, covariant=True)
Settings = TypeVar("Settings", bound=ModelSettings)


@dataclass(frozen=True)
class Job(Generic[Settings_co]):
    """A command's settings, with the shard folder and the DeepSpeed config that they name, each read once."""

    settings: Settings_co
    folder: ModelFolder
    deepspeed_config: UserConfig | None

    @property
    def world_size(self) -> int:
        """The number of ranks that `train` starts, unless another launcher has started it."""
        return self.settings.world_size or self.folder.world_size

    def tokenize(self) -> list["TokenizedData"]:
        """The data and then, if there is any, the held-out data."""
        all_sources = data_sources(self.settings)
        settings = all_sources[0].with_objective(self.settings, run_settings(self.settings).get("objective"))
        return [sources.tokenize(self.folder.path, settings) for sources in all_sources]

    @property
    def beta(self) -> float:
        return self.settings.beta or run_settings(self.settings).get("beta") or DEFAULT_BETA


def resolve_train_settings(typed: Mapping[str, Any], settings_file: Path | None) -> TrainSettings:
    """In order of precedence: flags, the settings file, a resumed run's saved settings, and the defaults."""
    from_file = {}
    if settings_file:
        from_file = table_values(TrainSettings, read_toml(user_path(settings_file)), str(settings_file))
    values = given = _layered(from_file, typed)
    out = TrainSettings(out=values.get("out") or None).out  # With none, the trainer claims a folder.
    saved = {}
    if values.get("resume"):
        out = out or latest_run_path()
        saved = RunFolder(out).saved_settings()
        if world_from_environment():  # The launcher decides, whatever the run was started with.
            saved.pop("world_size", None)
        if values.get("eval_data") and saved.get("eval_split"):
            raise UserError(
                f"{out} holds out a share of its data with --eval-split, and cannot resume with --eval-data. To "
                f"evaluate on other data, use `train eval --run {quoted(out)} --data FILE`."
            )
        values = _layered(saved, values)
    try:
        settings = TrainSettings(**{**values, "out": out})
    except UserError:
        if out and saved:  # The error may be about a saved setting that depends on a changed one.
            RunFolder(out).check_unchanged(given)
        raise
    # A second stage writes its chats as the first did. Once it has started, it has that on record.
    return as_trained(settings, settings.init_from) if settings.init_from and not saved else settings


def resolve_eval_settings(typed: Mapping[str, Any]) -> EvalSettings:
    """A run's own held-out data is read with the run's data options, unless flags give others."""
    settings = EvalSettings(**typed)
    if settings.data or not settings.run:
        return settings
    saved = trained_settings(settings.run)
    names = {spec.name for spec in options_of(DataSettings)} & saved.keys()
    names -= {"trust_remote_code", "chat_template", "chat_template_kwargs"}  # `as_trained` has the last two.
    own = EvalSettings(**{name: saved[name] for name in names})
    for name in sorted(names & typed.keys() - {"seq_len", "packing"}) if saved.get("eval_split") else ():
        if getattr(own, name) != getattr(settings, name):  # Other records would be split otherwise.
            raise UserError(
                f"The held-out split of {settings.run} can only be read as the run read it. Leave "
                f"--{name.replace('_', '-')} out, or give --data."
            )
    return replace(own, **typed)


def _layered(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    length = {"steps", "epochs"}
    replaced = length if length & upper.keys() else set()
    return {**{name: value for name, value in lower.items() if name not in replaced}, **upper}


def open_job(settings: Settings) -> Job[Settings]:
    """Read the manifest and the DeepSpeed config, and fill in the defaults that depend on them or on the objective."""
    folder = open_folder(settings.shards)
    if isinstance(settings, TrainSettings) and settings.lr is None:
        default = DEFAULT_FULL_LR if trains_full_weights(folder.manifest) else DEFAULT_LORA_LR
        settings = replace(settings, lr=default[settings.objective])
    if isinstance(settings, TrainSettings) and settings.objective == DPO:
        settings = replace(settings, beta=settings.beta or DEFAULT_BETA)
    path = settings.deepspeed_config
    return Job(settings, folder, read_user_config(path) if path else None)


def check_job(job: Job[ModelSettings], world: World | None = None) -> None:
    """Check the data's paths, the options, and the headers of the files that one rank (by default, any) reads."""
    settings, folder = job.settings, job.folder
    stored_world_size = folder.world_size
    if world and settings.world_size not in (None, world.world_size):
        raise UserError(
            f"--world-size is {settings.world_size}, but the launcher has started {world.world_size} rank(s). "
            "Leave --world-size out."
        )
    is_main = world is None or world.is_main  # Only it needs to see the runs' folders.
    if isinstance(settings, EvalSettings) and settings.run and is_main:
        _check_weights(folder, settings.run, settings.step, "--run")
    for sources in data_sources(settings):
        for name in sources.names:
            locate_data(name)
    if isinstance(settings, TrainSettings):
        _check_training(settings, folder)
        if settings.out and is_main:
            RunFolder(settings.out).check_usable(settings, folder.manifest.model_id)
        start, step = starting_point(settings)
        if start and is_main:
            _check_weights(folder, start, step, "--init-from")
    # Last, since it downloads shards that are on the hub.
    sizes = {parameter.elements for parameter in folder.manifest.parameters}
    reader = world or World()
    for stored_rank in overlapping_ranks(sizes, reader.process_rank, reader.world_size, stored_world_size):
        folder.rank_file(stored_rank)


def _check_weights(folder: ModelFolder, run: Path, step: str | None, flag: str) -> None:
    if path := find_weights(run, step, flag):
        check_run_metadata(TensorFile(path), folder)


def _check_training(settings: TrainSettings, folder: ModelFolder) -> None:
    manifest = folder.manifest
    _check_model_files(folder)
    if settings.patience and not (settings.eval_data or settings.eval_split):
        raise UserError(
            "--patience watches the held-out loss. Add --eval-data FILE or --eval-split FRACTION."
        )
    if settings.patience and not settings.eval_every:
        raise UserError("--patience needs evaluations during the run. Set --eval-every to 1 or more.")
    if settings.init_from and settings.out and settings.init_from.resolve() == settings.out.resolve():
        raise UserError(
            f"--init-from starts a new run, and --out is {settings.out} itself. Choose another --out, or "
            "continue that run with --resume and no --init-from."
        )
    has_lora = any(layer.lora_elements for layer in manifest.layers)
    full = trains_full_weights(manifest)
    if not (has_lora or full or settings.train_embeddings or settings.train_head):
        raise UserError(
            f"{folder.path} has low-bit weights and no LoRA (rank 0), so there is nothing to train. "
            "Prepare it with a --rank, or with --bits 16 --rank 0 to train the full weights."
        )
    if settings.lora_dropout and not has_lora:
        raise UserError(f"--lora-dropout needs LoRA, and {folder.path} has none (rank 0). Leave it out.")
    if settings.compute in ("fp8", "int8") and not any(matrix.quantized for matrix in manifest.matrices):
        raise UserError(
            f"--compute {settings.compute} unpacks low-bit codes, and {folder.path} is in 16 bits. Leave it out."
        )
    layers = len(manifest.layers)
    if settings.layers_per_block > layers:
        raise UserError(
            f"--layers-per-block is {settings.layers_per_block}, but the model has {layers} layers. Lower it."
        )
    for flag, text in (
        ("--recompute", settings.recompute),
        ("--offload-activations", settings.offload_activations),
    ):
        if text.isdecimal() and int(text) > layers:
            raise UserError(f"{flag} is {text}, but the model has {layers} layers. Use {flag} all.")
    if settings.keep_gathered and settings.keep_gathered.isdecimal() and int(settings.keep_gathered):
        if full:
            raise UserError(
                f"--keep-gathered keeps frozen weights, and {folder.path} trains all. Leave it out."
            )
        if int(settings.keep_gathered) > layers:
            raise UserError(
                f"--keep-gathered is {settings.keep_gathered}, but the model has {layers} layers. Lower it."
            )
    for tracker in settings.trackers:
        if not importlib.util.find_spec(tracker):
            import_extra(tracker, tracker, f"Logging to {tracker}")
    if settings.out and settings.out.resolve() == folder.path.resolve():
        raise UserError(f"--out is the shard folder {folder.path}. Choose another, such as runs/NAME.")


def _check_model_files(folder: ModelFolder) -> None:
    """An export holds the manifest's files, so training with an edited or added one would make it differ."""
    remedy = (
        "To train with another chat template, keep it outside the folder and pass --chat-template FILE. For any "
        "other change, make it in the source model and run `prep` again."
    )
    for file in folder.manifest.files_with(MODEL):
        for fault in folder.faults([file]):
            raise UserError(f"{fault} {remedy}" if (folder.path / file.name).exists() else str(fault))
    for name in model_files_in(folder.path):
        if name not in folder.manifest.file_by_name:
            raise UserError(
                f"{folder.path / name} was added after `prep pack`, so training would use it and an export would "
                f"lack it. Move it out. {remedy}"
            )
