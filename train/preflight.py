"""Resolve a job's settings and check them, before any rank starts and without importing torch."""

import importlib.util
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from prep.data.locate import locate_data
from prep.errors import UserError, import_extra
from prep.format.reader import ModelFolder
from prep.options import read_toml, table_values, user_path
from train.data.settings import SAMPLE_PATH
from train.optim import trains_full_weights
from train.run.folder import RunFolder, default_run_path
from train.settings import DEFAULT_FULL_LR, DEFAULT_LORA_LR, EvalSettings, ModelSettings, TrainSettings
from train.zero.config import UserConfig, read_user_config

if TYPE_CHECKING:
    from train.data.store import TokenizedData

Settings_co = TypeVar("Settings_co", bound=ModelSettings, covariant=True)
Settings = TypeVar("Settings", bound=ModelSettings)


@dataclass(frozen=True)
class Job(Generic[Settings_co]):
    """A command's settings, with the shard folder and the DeepSpeed config that they name, each read once."""

    settings: Settings_co
    folder: ModelFolder
    deepspeed_config: UserConfig | None

    def tokenize(self) -> list["TokenizedData"]:
        """The data and then, if there is any, the held-out data."""
        from train.data.cache import tokenize

        return [tokenize(source, self.folder.path, self.settings) for source in _data_sources(self.settings)]


def resolve_train_settings(typed: Mapping[str, Any], settings_file: Path | None) -> TrainSettings:
    """In order of precedence: flags, the settings file, a resumed run's saved settings, and the defaults."""
    from_file = {}
    if settings_file:
        from_file = table_values(TrainSettings, read_toml(user_path(settings_file)), str(settings_file))
    values = _layered(from_file, typed)
    out = user_path(values.get("out") or default_run_path(latest=bool(values.get("resume"))))
    if values.get("resume"):
        values = _layered(RunFolder(out).saved_settings(), values)
    return TrainSettings(**{**values, "out": out})


def _layered(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    length = {"steps", "epochs"}
    replaced = length if length & upper.keys() else set()
    return {**{name: value for name, value in lower.items() if name not in replaced}, **upper}


def open_job(settings: Settings) -> Job[Settings]:
    """Read the manifest and the DeepSpeed config, and fill in the default learning rate for these shards."""
    folder = ModelFolder(settings.shards)
    if isinstance(settings, TrainSettings) and settings.lr is None:
        default = DEFAULT_FULL_LR if trains_full_weights(folder.manifest) else DEFAULT_LORA_LR
        settings = replace(settings, lr=default)
    path = settings.deepspeed_config
    return Job(settings, folder, read_user_config(path) if path else None)


def check_job(job: Job[ModelSettings], process_ranks: Iterable[int] | None = None) -> None:
    """Check the headers of these ranks' shards (by default, all), the data's paths, and the options."""
    settings, folder = job.settings, job.folder
    process_ranks = range(folder.world_size) if process_ranks is None else tuple(process_ranks)
    for process_rank in process_ranks:
        folder.rank_file(process_rank)
    if isinstance(settings, EvalSettings) and not settings.data:
        raise UserError("`train eval` needs --data FILE, the data to evaluate on.")
    for source in _data_sources(settings):
        locate_data(source)
    if isinstance(settings, TrainSettings):
        _check_training(settings, folder)
        if 0 in process_ranks:
            RunFolder(run_path(settings)).check_usable(settings, folder.manifest.model_id)


def _data_sources(settings: ModelSettings) -> list[str]:
    assert isinstance(settings, TrainSettings | EvalSettings)
    held_out = settings.eval_data if isinstance(settings, TrainSettings) else None
    return [
        str(SAMPLE_PATH) if settings.data is None else settings.data,
        *([] if held_out is None else [held_out]),
    ]


def _check_training(settings: TrainSettings, folder: ModelFolder) -> None:
    manifest = folder.manifest
    has_lora = any(layer.lora_elements for layer in manifest.layers)
    full = trains_full_weights(manifest)
    if not (has_lora or full or settings.train_embeddings or settings.train_head):
        raise UserError(
            f"{folder.path} has low-bit weights and no LoRA (rank 0), so there is nothing to train. "
            "Prepare it with a --rank, or with --bits 16 --rank 0 to train the full weights."
        )
    if settings.lora_dropout and not has_lora:
        raise UserError(f"--lora-dropout needs LoRA, and {folder.path} has none (rank 0). Leave it out.")
    if settings.compute == "fp8" and not any(matrix.quantized for matrix in manifest.matrices):
        raise UserError(
            f"--compute fp8 unpacks low-bit codes, and {folder.path} is in 16 bits. Leave it out."
        )
    layers = len(manifest.layers)
    if settings.layers_per_block > layers:
        raise UserError(
            f"--layers-per-block is {settings.layers_per_block}, but the model has {layers} layers. Lower it."
        )
    if settings.recompute.isdecimal() and int(settings.recompute) > layers:
        raise UserError(
            f"--recompute is {settings.recompute}, but the model has {layers} layers. Use --recompute all."
        )
    if settings.tensorboard and not importlib.util.find_spec("tensorboard"):
        import_extra("tensorboard", "tensorboard", "--tensorboard")
    if run_path(settings).resolve() == folder.path.resolve():
        raise UserError(f"--out is the shard folder {folder.path}. Choose another, such as runs/NAME.")


def run_path(settings: TrainSettings) -> Path:
    return settings.out or default_run_path(latest=settings.resume)
