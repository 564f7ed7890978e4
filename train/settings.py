"""The options of `train`, `train eval` and `train generate`. Nothing heavy is imported here."""

from dataclasses import dataclass
from pathlib import Path

from prep.errors import UserError
from prep.options import option
from train.data.settings import DataSettings

DEFAULT_LORA_LR = 2e-4
DEFAULT_FULL_LR = 1e-5


@dataclass(frozen=True)
class ModelSettings(DataSettings):
    """What every job over the shards' ranks needs."""

    shards: Path = option(Path("out"), "The folder that `prep pack` wrote.", metavar="DIR")
    micro_batch_size: int | None = option(
        None,
        "Sequences in one pass on one rank. It changes speed and memory, not the result. "
        "Default: 4,096 tokens' worth on a GPU, 1 on CPU.",
        minimum=1,
    )
    compute: str = option(
        "auto",
        "Precision of the products. auto is bf16 on a GPU and fp32 on CPU; fp8 is for the frozen weights only.",
        choices=("auto", "bf16", "fp32", "fp8"),
    )
    offload: bool = option(False, "Keep the frozen shards in host memory.")
    deepspeed_config: Path | None = option(None, "A DeepSpeed JSON to merge into ours.", metavar="FILE")


@dataclass(frozen=True)
class EvalSettings(ModelSettings):
    data: str | None = option(None, "The file or hub data set to evaluate on.", metavar="FILE")
    run: Path | None = option(None, "A run's folder. Default: the A and B that `prep` made.", metavar="RUN")


@dataclass(frozen=True)
class GenerateSettings(EvalSettings):
    prompt: str | None = option(None, "What to ask.", metavar="TEXT")
    max_new_tokens: int = option(256, "The longest answer, in tokens.", minimum=1)
    temperature: float = option(0.0, "0 always takes the likeliest token; more samples.", minimum=0)
    top_p: float = option(
        1.0, "Sample from the likeliest tokens that hold this much mass.", minimum=0, maximum=1
    )
    seed: int = option(0, "Seeds the sampling.", minimum=0, maximum=2**32 - 1)


GENERATE_OPTIONS = (
    *("shards", "run", "prompt", "max_new_tokens", "temperature", "top_p", "seed"),
    *("chat_template", "compute", "trust_remote_code"),
)


@dataclass(frozen=True)
class TrainSettings(ModelSettings):
    data: str | None = option(
        None, "A data file or hub data set. Default: the packaged sample.", metavar="FILE"
    )
    eval_data: str | None = option(
        None, "Held-out data, evaluated first, last and along the way.", metavar="FILE"
    )
    eval_every: int = option(100, "Steps between evaluations; 0 for only the first and last.", minimum=0)
    eval_sequences: int | None = option(None, "Evaluate on at most this many sequences.", minimum=1)
    steps: int | None = option(None, "Optimizer steps to take.", minimum=1)
    epochs: float | None = option(None, "Passes over the data, in place of --steps. Default: 1.", minimum=0)
    batch_size: int = option(8, "Sequences in each optimizer step, over all ranks.", minimum=1)
    lr: float | None = option(
        None,
        f"Peak learning rate. Default: {DEFAULT_LORA_LR:g}, or {DEFAULT_FULL_LR:g} for full weights.",
        minimum=0,
    )
    schedule: str = option(
        "cosine", "How the rate decays after warm-up.", choices=("cosine", "linear", "constant")
    )
    warmup_steps: int | None = option(None, "Steps of linear warm-up. Default: 3% of the run.", minimum=0)
    weight_decay: float = option(
        0.0, "AdamW's weight decay. A and B start as part of the model, and it shrinks that too.", minimum=0
    )
    max_grad_norm: float = option(1.0, "Clip the gradients to this norm; 0 for no clipping.", minimum=0)
    lora_dropout: float = option(
        0.0, "Dropout on the input of what training adds to the start.", minimum=0, maximum=0.95
    )
    seed: int = option(
        0, "Seeds the data order, dropout and BAdam's random order.", minimum=0, maximum=2**32 - 1
    )
    train_embeddings: bool = option(False, "Also train the input embeddings, in full.")
    train_head: bool = option(False, "Also train the output head, in full.")
    optimizer: str = option(
        "adamw", "badam runs Adam on one block of layers at a time.", choices=("adamw", "badam")
    )
    switch_every: int = option(100, "BAdam: steps on each block.", minimum=1, metavar="K")
    block_order: str = option(
        "random", "BAdam: the blocks' order.", choices=("ascending", "descending", "random")
    )
    layers_per_block: int = option(1, "BAdam: layers in each block.", minimum=1)
    recompute: str = option(
        "auto",
        "Layers to recompute in backward: all, none, a number, or auto for as many as memory demands.",
        metavar="LAYERS",
    )
    save_every: int = option(100, "Steps between checkpoints; 0 for only the last.", minimum=0, metavar="K")
    keep_checkpoints: int = option(3, "How many of the newest checkpoints to keep.", minimum=1)
    resume: bool = option(False, "Continue the run in --out, with its saved settings unless you give others.")
    tensorboard: bool = option(False, "Also write TensorBoard logs, in RUN/tensorboard.")
    out: Path | None = option(None, "The run's folder. Default: the next free runs/run-NNN.", metavar="RUN")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps is not None and self.epochs is not None:
            raise UserError("--steps and --epochs both set the run's length. Give one of them.")
        if self.epochs == 0:
            raise UserError("--epochs must be more than 0.")
        if self.recompute not in ("auto", "all", "none") and not self.recompute.isdecimal():
            raise UserError(
                f"--recompute must be auto, all, none or a number of layers, not {self.recompute!r}."
            )
        for name in ("switch_every", "block_order", "layers_per_block"):
            if self.optimizer != "badam" and getattr(self, name) != getattr(TrainSettings, name):
                flag = "--" + name.replace("_", "-")
                raise UserError(f"{flag} belongs to BAdam. Add --optimizer badam, or leave {flag} out.")
