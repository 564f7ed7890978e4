"""The options of `prep pack` and `prep plan`. This module stays light, so that `--help` is quick."""

from dataclasses import dataclass
from pathlib import Path

from loftshard.base.errors import UserError
from loftshard.base.options import Group, Settings, Size, option, trust_remote_code_option
from loftshard.base.overwriting import overwrite_option
from loftshard.objectives.sft import SFT
from loftshard.objectives.table import OBJECTIVES
from loftshard.quantize.settings import DEFAULT_MODEL


@dataclass(frozen=True)
class PackSettings(Settings):
    from_: Path = option(
        Path("out/loftq"),
        "The quantized model that `prep loftq` wrote, or existing shards to reshard.",
        group=Group.MODEL,
        metavar="DIR",
    )
    world_size: int | None = option(
        None,
        "Number of shards: the total number of GPUs (ranks) that will train. Default: the number of GPUs "
        "on this machine, or 1 if it has none.",
        group=Group.OUTPUT,
        minimum=1,
        maximum=4096,
        alias="gpus",
        metavar="N",
    )
    out: Path = option(
        Path("out"),
        "Folder to write the shards to. `train --shards` reads it.",
        group=Group.OUTPUT,
        metavar="DIR",
    )
    overwrite: bool = overwrite_option(
        "another model's shards in --out. Runs that were trained on them need them"
    )


@dataclass(frozen=True)
class PlanSettings(Settings):
    model: str | None = option(
        None,
        f"Hugging Face model id, or a folder with a config.json. Default: $MODEL, else {DEFAULT_MODEL}.",
        group=Group.MODEL,
        metavar="ID_OR_DIR",
    )
    gpus: int = option(
        1,
        "Total number of GPUs that will train.",
        group=Group.HARDWARE,
        minimum=1,
        metavar="N",
        alias="world_size",
    )
    gpu_memory: Size = option(
        "24GiB",
        "Memory of each GPU. A GB is 10^9 bytes, and a bare number means GiB.",
        group=Group.HARDWARE,
        metavar="SIZE",
    )
    shard_size: int | None = option(
        None,
        "As in `train`, whose default on several machines is the GPUs of one, if that fits. Default: --gpus.",
        group=Group.HARDWARE,
        minimum=1,
        metavar="N",
    )
    ram: Size | None = option(
        None,
        "Host memory for each GPU: a machine's RAM over its number of GPUs. It limits offloading. Default: no limit.",
        group=Group.HARDWARE,
        metavar="SIZE",
    )
    bits: float = option(4, "Bits per weight, as in `prep loftq`.", group=Group.MODEL, minimum=2, maximum=16)
    rank: int = option(64, "LoRA rank, as in `prep loftq`.", group=Group.MODEL, minimum=0)
    expert_rank: int | None = option(
        None, "LoRA rank of MoE experts, as in `prep loftq`.", group=Group.MODEL, minimum=0, metavar="R"
    )
    objective: str = option(
        SFT.name,
        "As in `train`. A sequence of preference pairs holds twice --seq-len tokens. "
        "Under GRPO, --batch-size counts prompts with 8 completions each.",
        group=Group.BATCHES,
        choices=tuple(OBJECTIVES),
    )
    seq_len: int = option(1024, "Sequence length in tokens, as in `train`.", group=Group.BATCHES, minimum=2)
    batch_size: int = option(
        8, "Global batch size: sequences per optimizer step, over all GPUs.", group=Group.BATCHES, minimum=1
    )
    micro_batch_size: int | None = option(
        None,
        "Sequences per forward pass on each GPU. Default: as many as hold 4,096 tokens.",
        group=Group.BATCHES,
        minimum=1,
    )
    trust_remote_code: bool = trust_remote_code_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gpus % (self.shard_size or 1):
            raise UserError(
                f"--shard-size {self.shard_size} must divide --gpus {self.gpus}. Give a number that does."
            )
        if self.shard_size and not (self.rank or self.expert_rank):
            raise UserError("--shard-size is for frozen weights, and --rank 0 trains them all. Leave it out.")
        if 8 < self.bits < 16:
            raise UserError(f"--bits must be from 2 to 8, or 16, not {self.bits:g}.")
        if self.rank == 0 and not self.expert_rank and self.bits < 16:
            raise UserError("--rank 0 leaves nothing to train, except with --bits 16. Give a --rank.")
