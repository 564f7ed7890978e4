"""A job: final settings, with the files that they name. It is checked before any rank starts, and without torch."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from loftshard.base.console import quoted
from loftshard.base.distributed import World
from loftshard.base.errors import UserError, import_extra
from loftshard.base.options import from_values, options_of, plain_values
from loftshard.data.locate import locate_data
from loftshard.data.settings import DataSettings
from loftshard.format.hub import open_folder
from loftshard.format.layout import overlapping_ranks
from loftshard.format.manifest import MODEL
from loftshard.format.reader import ModelFolder
from loftshard.format.safetensors_io import TensorFile
from loftshard.hf.hub import model_files_in
from loftshard.run.adapter import are_token_rows, check_run_metadata
from loftshard.run.folder import Run
from loftshard.run.held_out import check_held_out_is_unchanged, held_out_sources
from loftshard.run.record import RunInfo
from loftshard.run.settings import StepChoice
from train.optim import trains_full_weights
from train.run.folder import RunFolder
from train.settings import EvalSettings, JobSettings, TrainSettings, count_layers
from train.zero.config import UserConfig, read_user_config

if TYPE_CHECKING:
    from loftshard.data.sources import Sources
    from loftshard.data.tokenize.store import TokenizedData

Settings_co = TypeVar("Settings_co", bound=JobSettings, covariant=True)

_MOST_RANKS = 128  # more than any machine has GPUs
_MOST_CPU_RANKS = 4
# Beside the options that are fixed for a run: ranks that differ in one would compute different things, or hang.
_SHARED_OPTIONS = (
    *(
        "objective",
        "reward",
        "steps",
        "epochs",
        "micro_batch_size",
        "lr",
        "schedule",
        "warmup_steps",
        "weight_decay",
    ),
    *("max_grad_norm", "eval_every", "eval_sequences", "save_every", "resume", "patience", "shard_size"),
    "share_prefixes",
)


@dataclass(frozen=True)
class Job(ABC, Generic[Settings_co]):
    """`train/resolve.py` makes one. Only rank 0 needs to see the folders of runs."""

    command: ClassVar[str]

    settings: Settings_co
    folder: ModelFolder
    deepspeed_config: UserConfig | None
    run: Run | None  # whose weights at `step` are laid over the shards
    step: StepChoice

    @classmethod
    @abstractmethod
    def reopen(cls, values: Mapping[str, Any]) -> Self:
        """In a rank, from the `plain_values` of the launcher's settings."""

    @abstractmethod
    def sources(self) -> list["Sources"]:
        """The data and then, if there is any, the held-out data."""

    @property
    @abstractmethod
    def dataset(self) -> DataSettings:
        """How the sources are read. A run's own data is read as that run has read it."""

    def tokenize(self) -> list["TokenizedData"]:
        return [sources.tokenize(self.folder.path, self.dataset) for sources in self.sources()]

    @property
    def world_size(self) -> int:
        """The number of ranks to start, unless another launcher has started this one."""
        return self.settings.ranks.world_size or _default_world_size(self.folder)

    def shared_values(self) -> dict[str, Any]:
        """By flag, what every rank must have been given alike."""
        values = plain_values(self.settings)
        specs = (
            spec for spec in options_of(type(self.settings)) if spec.fixed or spec.name in _SHARED_OPTIONS
        )
        return {spec.flag: values[spec.name] for spec in specs} | {
            "--init-from": bool(values.get("init_from"))
        }

    def check(self, world: World | None = None) -> None:
        """Check the data's paths, the options, and the headers of the files that one rank (by default, any) reads."""
        stored_world_size, wanted = self.folder.world_size, self.settings.ranks.world_size
        if world and wanted not in (None, world.world_size):
            raise UserError(
                f"--world-size is {wanted}, but the launcher has started {world.world_size} rank(s). "
                "Leave --world-size out."
            )
        if not world and (wanted or 0) > _MOST_RANKS:
            raise UserError(
                f"This would start {wanted:,} ranks on one machine. Set --world-size to its number of "
                "GPUs, or start `train` on each machine with torchrun or Slurm."
            )
        if self.settings.ranks.shard_size:
            self._check_shard_size(
                self.settings.ranks.shard_size, world.world_size if world else self.world_size
            )
        self.settings.objective.check()
        reader = world or World()
        for sources in self.sources():
            for name in sources.names:
                locate_data(name)
        self._check_command(reader)
        if self.run and reader.is_main and (weights := self.run.find_weights(self.step)):
            check_run_metadata(TensorFile(weights), self.folder)
        # Last, since it downloads shards that are on the hub.
        sizes = {parameter.elements for parameter in self.folder.manifest.parameters}
        for stored_rank in overlapping_ranks(
            sizes, reader.process_rank, reader.world_size, stored_world_size
        ):
            self.folder.rank_file(stored_rank)

    def _check_shard_size(self, size: int, world_size: int) -> None:
        if world_size % size:
            raise UserError(
                f"--shard-size {size} must divide the {world_size} rank(s). Give a number that does."
            )
        if size < world_size and trains_full_weights(self.folder.manifest):
            raise UserError(
                f"--shard-size is for frozen weights, and all of {self.folder.path} is trained. Leave it out."
            )

    def _check_command(self, world: World) -> None:
        """What only this command asks."""


def _default_world_size(folder: ModelFolder) -> int:
    """On CPU, more ranks gain no speed. A few show that shards for several work, and many would only take memory."""
    from train.zero.init import device_count

    return device_count() or min(folder.world_size, _MOST_CPU_RANKS)


def _open_files(settings: JobSettings) -> tuple[ModelFolder, UserConfig | None]:
    path = settings.ranks.deepspeed_config
    return open_folder(settings.model.shards), read_user_config(path) if path else None


class EvalJob(Job[EvalSettings]):
    command = "eval"

    @classmethod
    def open(cls, settings: EvalSettings, run: Run | None) -> Self:
        return cls(settings, *_open_files(settings), run, settings.weights.step)

    @classmethod
    def reopen(cls, values: Mapping[str, Any]) -> Self:
        settings = from_values(EvalSettings, values)
        return cls.open(settings, Run(settings.weights.run) if settings.weights.run else None)

    def sources(self) -> list["Sources"]:
        from loftshard.data.sources import Sources

        return [Sources(self.settings.data) if self.settings.data else held_out_sources(self.run)]

    @property
    def dataset(self) -> DataSettings:
        record = self.run.record if self.run and not self.settings.data else None
        as_begun = bool(record and record.dataset.as_in_version_1)
        return replace(self.settings.dataset, as_in_version_1=as_begun, is_accepted=bool(record))

    def tokenize(self) -> list["TokenizedData"]:
        if self.run and not self.settings.data:
            check_held_out_is_unchanged(self.run, self.folder.path, self.dataset.trust_remote_code)
        return super().tokenize()


@dataclass(frozen=True)
class TrainJob(Job[TrainSettings]):
    command = "train"

    out: RunFolder | None  # With none, the trainer claims one.

    @classmethod
    def open(cls, settings: TrainSettings, out: RunFolder | None) -> Self:
        run, step = None, settings.init_step
        if settings.init_from:
            run = Run(settings.init_from, "--init-from", "--init-step")
            if out and settings.output.resume and out.has_its_start(settings):
                run, step = out, 0
        return cls(settings, *_open_files(settings), run, step, out)

    @classmethod
    def reopen(cls, values: Mapping[str, Any]) -> Self:
        settings = from_values(TrainSettings, values)
        return cls.open(settings, RunFolder(settings.output.out) if settings.output.out else None)

    @property
    def began(self) -> RunInfo | None:
        """Of the run that is resumed, once it has taken a step."""
        record = self.out.binding if self.out and self.settings.output.resume else None
        return record.info if record else None

    @property
    def dataset(self) -> DataSettings:
        as_begun = bool(self.began and self.began.reads_as_in_version_1 and not self.settings.output.relabel)
        return replace(self.settings.dataset, as_in_version_1=as_begun, is_accepted=bool(self.began))

    def sources(self, unseen: bool = False, taken: bool = False) -> list["Sources"]:
        from loftshard.data.sources import training_sources

        settings, held_out = self.settings, self.settings.held_out
        return training_sources(
            settings.data,
            held_out.eval_data,
            held_out.eval_split,
            settings.seed,
            self.dataset,
            unseen,
            taken,
        )

    def tokenize(self) -> list["TokenizedData"]:
        from loftshard.data.tokenize.encode import ENCODER_VERSION

        try:
            return [
                each.tokenize(self.folder.path, self.dataset)
                for each in self.sources(*map(bool, self.overlap))
            ]
        except UserError as error:
            if not (self.out and self.began and self.began.encoder_version < ENCODER_VERSION):
                raise
            raise UserError(
                f"{error}\n{self.out} was started by an earlier loftshard, which may have taken such data and learned "
                "it wrongly. Mend that, and resume with --relabel. The weights so far can still be exported, or "
                f"trained further with --init-from {quoted(self.out.path)} --init-step last."
            ) from error

    @cached_property
    def overlap(self) -> tuple[int, int]:
        """How many records of --eval-data are left out, since they are trained on; or else taken out of --data."""
        settings = self.settings
        if not settings.held_out.eval_data or (self.began and self.began.began_in_version < 2):
            return 0, 0

        def held_out(**how: bool) -> "TokenizedData":
            return self.sources(**how)[1].whole(self.folder.path, self.dataset)

        given, unseen = held_out(), held_out(unseen=True)
        if len(unseen):
            return given.counts.records - unseen.counts.records, 0
        return 0, held_out(taken=True).counts.records

    def _check_shard_size(self, size: int, world_size: int) -> None:
        """A run resumes on any number of ranks. Where its own shard size does not divide that, it takes the default."""
        record = self.out.record if self.out and self.settings.output.resume else None
        if not (record and record.settings.get("shard_size") == size):
            super()._check_shard_size(size, world_size)

    def _check_command(self, world: World) -> None:
        settings, folder, out = self.settings, self.folder, self.out
        _check_model_files(folder)
        _check_against_shards(settings, folder)
        check_without_shards(settings, out, world.is_main)
        if out and out.path.resolve() == folder.path.resolve():
            raise UserError(f"--out is the shard folder {folder.path}. Choose another, such as runs/NAME.")
        if out and world.is_main:
            out.check_usable(settings, folder.manifest.model_id)
        rows = self.began.token_rows if self.began else {}
        if not are_token_rows(rows, folder):
            raise UserError(
                f"The settings.json of {out} lists token rows that {folder.path} lacks. Restore it."
            )


def check_without_shards(settings: TrainSettings, out: RunFolder | None, is_main: bool) -> None:
    """What `train --model` can refuse before it prepares them."""
    for tracker in settings.output.trackers:
        if not importlib.util.find_spec(tracker):
            import_extra(tracker, tracker, f"Logging to {tracker}")
    if out and settings.init_from and settings.init_from.resolve() == out.path.resolve():
        raise UserError(
            f"--init-from starts a new run, and --out is {out} itself. Choose another --out, or "
            "continue that run with --resume and no --init-from."
        )
    if out and is_main:
        out.check_free(settings)
    resumes = settings.output.resume
    if not is_main or (out and resumes and out.record):
        return
    if settings.init_from:
        Run(settings.init_from, "--init-from", "--init-step").find_weights(settings.init_step)
    if resumes and not settings.data:
        raise UserError(f"{out} holds no run to resume. Check --out, or give --data FILE to start one there.")
    if settings.init_from and not settings.data:
        raise UserError("--init-from starts a new run, which needs its own data. Give --data FILE.")


def _check_against_shards(settings: TrainSettings, folder: ModelFolder) -> None:
    manifest, compute = folder.manifest, settings.model.compute
    trainable, memory = settings.trainable, settings.memory
    has_lora, full = any(layer.lora_elements for layer in manifest.layers), trains_full_weights(manifest)
    if not (has_lora or full or trainable.train_embeddings or trainable.train_head):
        raise UserError(
            f"{folder.path} has low-bit weights and no LoRA (rank 0), so there is nothing to train. "
            "Prepare it with a --rank, or with --bits 16 --rank 0 to train the full weights."
        )
    if trainable.lora_dropout and not has_lora:
        raise UserError(f"--lora-dropout needs LoRA, and {folder.path} has none (rank 0). Leave it out.")
    if compute in ("fp8", "int8") and not any(matrix.quantized for matrix in manifest.matrices):
        raise UserError(
            f"--compute {compute} unpacks low-bit codes, and {folder.path} is in 16 bits. Leave it out."
        )
    layers = len(manifest.layers)
    for flag, count in (
        ("--layers-per-block", settings.optimizer.layers_per_block),
        ("--recompute", count_layers(memory.recompute, layers)),
        ("--offload-activations", count_layers(memory.offload_activations, layers)),
        ("--keep-gathered", count_layers(memory.keep_gathered or 0, layers)),
    ):
        if count and count > layers:
            raise UserError(f"{flag} is {count}, but the model has {layers} layers. Lower it.")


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
