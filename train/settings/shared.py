"""The options that several commands share: the shards, the ranks, and how data is read."""

from dataclasses import dataclass
from pathlib import Path

from loftshard.base.options import Group, Settings, choice, option, part, trust_remote_code_option
from loftshard.data.settings import DataSettings
from loftshard.objectives.objective import Objective
from loftshard.objectives.table import OBJECTIVES

_OBJECTIVE_BY_DATA = (
    "The objective to read the data for. Default: the one that suits its records; if several do, the run's, "
    "or sft."
)


@dataclass(frozen=True)
class ModelSettings(Settings):
    shards: Path = option(
        Path("out"),
        "The shard folder that `prep pack` wrote, or hf:OWNER/NAME[@REVISION] for one on the Hugging Face hub. "
        "Default: those of the run that the command starts from, or else out.",
        group=Group.MODEL,
        fitted=True,
        metavar="DIR",
    )
    compute: str = option(
        "auto",
        "Compute precision. auto is bf16 on a GPU and fp32 on CPU. fp8 and int8 run the GEMMs of the frozen "
        "weights in 8 bits and the rest in bf16. fp8 needs compute capability 8.9 or later, and int8 8.0. "
        "int8 is the more accurate.",
        group=Group.PERFORMANCE,
        choices=("auto", "bf16", "fp32", "fp8", "int8"),
    )
    trust_remote_code: bool = trust_remote_code_option()


@dataclass(frozen=True)
class RankSettings(Settings):
    """How a job is spread over ranks. None of it changes the result."""

    world_size: int | None = option(
        None,
        "Number of ranks to start, one per GPU. The shards may be packed for any number. Default: the number "
        "of GPUs, or of the ranks that torchrun, srun or mpirun has started. With no GPU, one per shard file, up to 4.",
        group=Group.HARDWARE,
        minimum=1,
        metavar="N",
        alias="gpus",
    )
    timeout: float = option(
        1800.0,
        "End the job, and name the rank, if one does not respond or keeps the others waiting for this long.",
        group=Group.HARDWARE,
        minimum=1,
        maximum=10**7,
        metavar="SECONDS",
    )
    micro_batch_size: int | None = option(
        None,
        "Sequences per forward pass on each GPU. Gradient accumulation makes up the batch, so this "
        "changes speed and memory but not the result. Default: as many as hold 4,096 tokens on a GPU, and more "
        "if a slow link calls for it; or one full sequence on CPU.",
        group=Group.PERFORMANCE,
        minimum=1,
    )
    offload: bool = option(
        False,
        "Offload the frozen weights to pinned CPU memory, and copy each layer to the GPU when it is needed.",
        group=Group.PERFORMANCE,
    )
    shard_size: int | None = option(
        None,
        "Partition the frozen weights over each N neighbouring ranks, so that only the adapter's traffic crosses "
        "between such groups. Default: the ranks of one machine if the model fits them, and otherwise all.",
        group=Group.PERFORMANCE,
        minimum=1,
        metavar="N",
    )
    deepspeed_config: Path | None = option(
        None,
        "A DeepSpeed JSON config to merge over the generated ZeRO-3 config, for example to set bucket sizes.",
        group=Group.PERFORMANCE,
        metavar="FILE",
    )


@dataclass(frozen=True)
class JobSettings(Settings):
    """What the ranks need in training and in evaluation alike."""

    model: ModelSettings = part(ModelSettings)
    ranks: RankSettings = part(RankSettings)
    objective: Objective = choice(OBJECTIVES, _OBJECTIVE_BY_DATA, group=Group.DATA, fitted=True)
    dataset: DataSettings = part(DataSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "dataset", self.objective.reading(self.dataset))


@dataclass(frozen=True)
class PreviewSettings(Settings):
    """Those of `train data`."""

    model: ModelSettings = part(ModelSettings, only=("shards",))
    objective: str | None = option(None, _OBJECTIVE_BY_DATA, group=Group.DATA, choices=tuple(OBJECTIVES))
    dataset: DataSettings = part(DataSettings)
