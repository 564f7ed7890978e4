"""The options of `train` itself."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from loftshard.base.errors import UserError
from loftshard.base.options import Group, Settings, choice, option, part
from loftshard.data.settings import RecordKind
from loftshard.objectives.objective import Objective
from loftshard.objectives.sft import SFT
from loftshard.objectives.table import OBJECTIVES
from loftshard.run.settings import StepChoice, check_step, step_option
from train.settings.shared import JobSettings

Layers = int | Literal["auto", "all", "none"]

_DEFAULT_LRS = "; ".join(
    f"under {name}, {each.lora_lr:g} for LoRA and {each.full_lr:g} for full fine-tuning"
    for name, each in OBJECTIVES.items()
)


def count_layers(layers: Layers, total: int) -> int | None:
    """None for auto."""
    return layers if isinstance(layers, int) else {"auto": None, "all": total, "none": 0}[layers]


@dataclass(frozen=True)
class TrainableSettings(Settings):
    lora_dropout: float = option(
        0.0,
        "LoRA dropout. It does not affect the adapter init, which corrects the quantization error, and so "
        "it keeps a frozen copy of that init in memory.",
        group=Group.TRAINABLE,
        minimum=0,
        maximum=0.95,
    )
    train_embeddings: bool = option(
        False,
        "Also train the full input embeddings, like PEFT's modules_to_save.",
        group=Group.TRAINABLE,
        fixed=True,
    )
    train_head: bool = option(
        False,
        "Also train the full output head (lm_head), like PEFT's modules_to_save.",
        group=Group.TRAINABLE,
        fixed=True,
    )


@dataclass(frozen=True)
class ScheduleSettings(Settings):
    steps: int | None = option(
        None, "Number of optimizer steps, instead of --epochs.", group=Group.BATCHES, minimum=1
    )
    epochs: float | None = option(
        None,
        "Number of passes over the data; may be fractional. Default: 1.",
        group=Group.BATCHES,
        minimum=0,
        maximum=10**9,
    )
    lr: float = option(
        SFT.lora_lr,
        f"Peak learning rate. Default: {_DEFAULT_LRS}.",
        group=Group.OPTIMIZER,
        minimum=0,
        fitted=True,
    )
    schedule: str = option(
        "cosine",
        "Learning rate schedule after warm-up.",
        group=Group.OPTIMIZER,
        choices=("cosine", "linear", "constant"),
    )
    warmup_steps: int | None = option(
        None,
        "Steps of linear learning rate warm-up. Default: 3% of all steps.",
        group=Group.OPTIMIZER,
        minimum=0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is not None and self.epochs is not None:
            raise UserError("--steps and --epochs both set the run's length. Give one of them.")
        if self.epochs == 0:
            raise UserError("--epochs must be more than 0.")


@dataclass(frozen=True)
class OptimizerSettings(Settings):
    weight_decay: float = option(
        0.0,
        "AdamW weight decay. An adapter decays towards the values that the run starts with, and full weights to zero.",
        group=Group.OPTIMIZER,
        minimum=0,
    )
    max_grad_norm: float = option(
        1.0,
        "Clip the global gradient norm to this value. 0 turns clipping off.",
        group=Group.OPTIMIZER,
        minimum=0,
    )
    optimizer: str = option(
        "adamw",
        "badam (block-wise Adam) trains one block of layers at a time, so only that block needs gradients "
        "and optimizer state.",
        group=Group.OPTIMIZER,
        choices=("adamw", "badam"),
        fixed=True,
    )
    switch_every: int | None = option(
        None,
        "Steps on each block before switching to the next. Default: 100, or fewer if the run would end before "
        "every block is trained.",
        group=Group.BADAM,
        minimum=1,
        metavar="K",
        fixed=True,
    )
    block_order: str = option(
        "random",
        "Order in which the blocks are trained.",
        group=Group.BADAM,
        choices=("ascending", "descending", "random"),
        fixed=True,
    )
    layers_per_block: int | None = option(
        None,
        "Decoder layers in each block. Default: 1, or more if the run has fewer steps than blocks.",
        group=Group.BADAM,
        minimum=1,
        fixed=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("switch_every", "block_order", "layers_per_block"):
            if self.optimizer != "badam" and getattr(self, name) != getattr(OptimizerSettings, name):
                flag = "--" + name.replace("_", "-")
                raise UserError(f"{flag} belongs to BAdam. Add --optimizer badam, or leave {flag} out.")


@dataclass(frozen=True)
class MemorySettings(Settings):
    """What `auto` comes to depends on a rank's free memory, so `train/memory/spending.py` settles it."""

    recompute: Layers = option(
        "auto",
        "Activation checkpointing (gradient checkpointing): how many layers to recompute in backward. "
        "all, none, a number, or auto for as few as GPU memory allows.",
        group=Group.PERFORMANCE,
        metavar="LAYERS",
    )
    tiling: str = option(
        "auto",
        "For long sequences: run MLPs and norms on 8,192 tokens at a time, and attention on a few heads at a "
        "time. auto tiles if activation checkpointing alone does not fit.",
        group=Group.PERFORMANCE,
        choices=("auto", "on", "off"),
    )
    offload_activations: Layers = option(
        "auto",
        "How many recomputed layers keep their input in pinned CPU memory until backward: all, none, a number, "
        "or auto for as few as GPU memory allows.",
        group=Group.PERFORMANCE,
        metavar="LAYERS",
    )
    keep_gathered: Layers | None = option(
        None,
        "How many layers keep their weights whole on every GPU, so that they are not all-gathered again: "
        "all, none, a number, or auto for as many as spare memory holds. The result is the same. Default: auto on "
        "GPUs, none on CPU or with --offload.",
        group=Group.PERFORMANCE,
        metavar="LAYERS",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        # For --offload-activations, all means every layer that is recomputed, and there must be one.
        recomputed = count_layers(self.recompute, sys.maxsize)
        offloaded = count_layers(self.offload_activations, 1)
        if recomputed is not None and offloaded is not None and recomputed < offloaded:
            raise UserError(
                f"--offload-activations {self.offload_activations} offloads the inputs of recomputed layers, and "
                f"--recompute is {self.recompute}. Raise that, or leave it out."
            )


@dataclass(frozen=True)
class HeldOutSettings(Settings):
    eval_data: tuple[str, ...] = option(
        (),
        "Held-out data. It is evaluated before training, every --eval-every steps, and at the end. Repeat the "
        "flag for several.",
        group=Group.EVALUATION,
        metavar="FILE",
    )
    eval_split: float | None = option(
        None,
        "Hold out this share of the records of --data, such as 0.05, instead of --eval-data. --seed chooses them.",
        group=Group.EVALUATION,
        metavar="FRACTION",
        fixed=True,
    )
    patience: int | None = option(
        None,
        "Stop early once this many evaluations in a row have not lowered the best held-out loss, or under GRPO "
        "raised the best reward.",
        group=Group.EVALUATION,
        minimum=1,
        metavar="EVALS",
    )
    eval_every: int = option(
        100,
        "Steps between evaluations. 0 evaluates only before and after training.",
        group=Group.EVALUATION,
        minimum=0,
    )
    eval_sequences: int | None = option(
        None, "Evaluate on at most this many sequences. Default: all.", group=Group.EVALUATION, minimum=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eval_split is not None and not 0 < self.eval_split < 1:
            raise UserError(
                f"--eval-split must be a share between 0 and 1, such as 0.05, not {self.eval_split:g}."
            )
        if self.eval_split and self.eval_data:
            raise UserError("--eval-split and --eval-data both say what is held out. Give one of them.")
        if self.patience and not (self.eval_data or self.eval_split):
            raise UserError(
                "--patience watches the held-out loss. Add --eval-data FILE or --eval-split FRACTION."
            )
        if self.patience and not self.eval_every:
            raise UserError("--patience needs evaluations during the run. Set --eval-every to 1 or more.")


@dataclass(frozen=True)
class OutputSettings(Settings):
    save_every: int = option(
        100, "Steps between checkpoints. 0 saves only at the end.", group=Group.OUTPUT, minimum=0, metavar="K"
    )
    keep_checkpoints: int = option(
        3,
        "Number of most recent checkpoints to keep. The one with the best held-out loss is kept too.",
        group=Group.OUTPUT,
        minimum=1,
    )
    resume: bool = option(
        False,
        "Resume the run in --out from its latest checkpoint, or start it if there is none. Its saved "
        "settings apply unless you give others.",
        group=Group.OUTPUT,
    )
    relabel: bool = option(
        False,
        "With --resume, go on with a run from an earlier release whose data now gets corrected labels.",
        group=Group.OUTPUT,
    )
    report_to: tuple[str, ...] = option(
        (),
        "Also log the metrics to this tracker. Repeat the flag for several. none turns a resumed run's off.",
        group=Group.OUTPUT,
        choices=("tensorboard", "wandb", "mlflow", "none"),
        metavar="TRACKER",
    )
    out: Path | None = option(
        None,
        "Folder for the adapter, checkpoints and metrics. Default: the next free runs/run-NNN.",
        group=Group.OUTPUT,
        metavar="RUN",
    )

    @property
    def trackers(self) -> list[str]:
        return sorted({*self.report_to} - {"none"})


@dataclass(frozen=True)
class TrainSettings(JobSettings):
    objective: Objective = choice(
        OBJECTIVES,
        " ".join(f"{name} is {each.summary}." for name, each in OBJECTIVES.items()),
        group=Group.DATA,
        fixed=True,
        otherwise="For KTO and other preference losses, use TRL's trainers on `loftshard.load_model` (docs/trl.md).",
    )
    init_from: Path | None = option(
        None,
        "Start from the adapter of another run on the same shards, with a fresh optimizer and schedule.",
        group=Group.MODEL,
        metavar="RUN",
    )
    init_step: StepChoice = step_option("--init-from", fixed=True)
    data: tuple[str, ...] = option(
        (),
        "Training data: a JSONL, JSON, CSV, TSV, Parquet or text file, or a Hugging Face dataset as "
        "OWNER/NAME[:SPLIT]. Repeat the flag to mix several. FILE@0.3 takes that share of one in each epoch, and "
        "FILE@2 takes it twice. Default: a resumed run's own, or in a new run a built-in sample of 100 examples.",
        group=Group.DATA,
        metavar="FILE",
    )
    seed: int = option(
        0,
        "Random seed for the data order, --eval-split, LoRA dropout and BAdam's block order.",
        group=Group.DATA,
        minimum=0,
        maximum=2**32 - 1,
        fixed=True,
    )
    schedule: ScheduleSettings = part(ScheduleSettings)
    batch_size: int | None = option(
        None,
        "Global batch size: sequences per optimizer step, over all GPUs. A packed sequence counts as one. "
        "Under DPO it holds twice --seq-len tokens, of whole pairs; with --no-packing, this counts pairs. "
        "Under GRPO it counts prompts. "
        "Default: 8, packed to 1,024 tokens or --seq-len. A small data set gets smaller steps, so that it gets enough.",
        group=Group.BATCHES,
        minimum=1,
        fixed=True,
    )
    optimizer: OptimizerSettings = part(OptimizerSettings)
    trainable: TrainableSettings = part(TrainableSettings)
    memory: MemorySettings = part(MemorySettings)
    held_out: HeldOutSettings = part(HeldOutSettings)
    output: OutputSettings = part(OutputSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_step(self.init_step, self.init_from, "--init-step", "--init-from")
        objective = self.objective
        # The built-in sample has only answers.
        if not self.data and objective.records is not RecordKind.ANSWERS:
            raise UserError(
                f"--objective {objective.name} needs --data FILE, with {objective.records.value}."
            )


@dataclass(frozen=True)
class PipelineSettings(Settings):
    """All the flags of `train`. The model's name leads to shards, so no rank needs it, and no run stores it."""

    model: str | None = option(
        None,
        "A Hugging Face model id or folder to train. Its shards are prepared, calibrated on --data, unless they are "
        "there already.",
        group=Group.MODEL,
        metavar="ID_OR_DIR",
    )
    training: TrainSettings = part(TrainSettings)
