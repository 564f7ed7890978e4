"""The options of `prep loftq`. This module stays light, so that `--help` is quick."""

import os
from dataclasses import dataclass
from pathlib import Path

from loftshard.base.errors import UserError
from loftshard.base.options import Group, option, trust_remote_code_option
from loftshard.base.overwriting import overwrite_option
from loftshard.data.settings import RecordSettings
from loftshard.format.layout import BIT_WIDTHS, SCALE_FORMATS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
DEFAULT_EXPERT_RANK = 16
SYNTHETIC, NO_CALIBRATION = "synthetic", "none"


def choose_model(given: str | None) -> tuple[str, str]:
    """The model to use; and its name for the user, with where it came from if they did not type it."""
    if given is not None:
        return given, given
    if name := os.environ.get("MODEL"):
        return name, f"{name} (from $MODEL)"
    return DEFAULT_MODEL, f"{DEFAULT_MODEL} (the default; --model chooses another)"


def experts_rank(lora_rank: int, given: int | None) -> int:
    """Experts are many, so at --rank their adapters and optimizer state would outweigh the quantized model."""
    return min(lora_rank, DEFAULT_EXPERT_RANK) if given is None else given


@dataclass(frozen=True)
class Rule:
    """A recipe's exception for the matrices whose names match. None leaves a value as it was."""

    match: str
    bits: int | None = None
    lora_rank: int | None = None


@dataclass(frozen=True)
class LoftqSettings(RecordSettings):
    model: str | None = option(
        None,
        f"Hugging Face model id, or a local model folder. Default: $MODEL, else {DEFAULT_MODEL}.",
        group=Group.MODEL,
        metavar="ID_OR_DIR",
    )
    bits: float = option(
        4,
        "Bits per weight: 2, 3, 4 (NF4), 8, or 16 for no quantization. Any other value from 2 to 8, such "
        "as 3.25, is a mixed-precision average: the most sensitive matrices get more bits.",
        group=Group.QUANTIZATION,
    )
    rank: int = option(
        64, "LoRA rank (PEFT's r). 0 quantizes without adapters.", group=Group.ADAPTER, minimum=0
    )
    expert_rank: int | None = option(
        None,
        "LoRA rank of each routed MoE expert. Shared experts take --rank. "
        f"Default: {DEFAULT_EXPERT_RANK}, or --rank if that is less.",
        group=Group.ADAPTER,
        minimum=0,
        metavar="R",
    )
    alpha: float | None = option(
        None,
        "LoRA alpha: the adapter is scaled by alpha / rank. The init compensates for it, so it affects "
        "only training. Default: the rank.",
        group=Group.ADAPTER,
    )
    iters: int | None = option(
        None,
        "LoftQ iterations, each a quantization and a low-rank fit of its error. The best one is kept. "
        "Default: 1, or 2 for a calibrated matrix under 4 bits.",
        group=Group.QUANTIZATION,
        minimum=1,
    )
    calibration: str = option(
        SYNTHETIC,
        "Calibration data for GPTQ and the adapter init: a file or dataset as for `train --data` (best: "
        "your training data), `synthetic` for built-in text, or `none` for plain, data-free LoftQ.",
        group=Group.CALIBRATION,
        metavar="FILE|synthetic|none",
    )
    calibration_tokens: int | None = option(
        None,
        "Number of calibration tokens. Default: 16 times the hidden size, at least 8192 and at most 65536.",
        group=Group.CALIBRATION,
        minimum=1,
    )
    target_modules: tuple[str, ...] = option(
        (),
        "Modules that get an adapter, as in PEFT: names such as q_proj, or patterns with *. Repeat the "
        "flag or use commas. Other modules are still quantized. Default: all linear layers of the decoder "
        "layers.",
        group=Group.ADAPTER,
        metavar="NAME",
    )
    scales: str = option(
        "int8",
        "Storage type of the scale of each block of 64 weights. int8 is double quantization; float32 "
        "costs 0.37 more bits per weight.",
        group=Group.QUANTIZATION,
        choices=SCALE_FORMATS,
    )
    seed: int = option(
        0,
        "Random seed. The same seed gives identical output on the same hardware and library versions.",
        group=Group.CALIBRATION,
        minimum=0,
        maximum=2**63 - 1,
    )
    add_tokens: tuple[str, ...] = option(
        (),
        "A token to add to the vocabulary. Repeat the flag for more. Its embedding and head rows start as the "
        "mean of those of the pieces that it was split into. `train` trains those rows.",
        group=Group.MODEL,
        metavar="TOKEN",
    )
    revision: str | None = option(
        None, "Branch, tag or commit of the model on the Hugging Face Hub.", group=Group.MODEL
    )
    trust_remote_code: bool = trust_remote_code_option()
    out: Path = option(
        Path("out/loftq"), "Folder to write the quantized model to. `prep pack` reads it.", group=Group.OUTPUT
    )
    overwrite: bool = overwrite_option(
        "another quantized model in --out. Runs that were trained on it need it"
    )
    rules: tuple[Rule, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bits not in BIT_WIDTHS and not 2 <= self.bits <= 8:
            raise UserError(f"--bits must be from 2 to 8, or 16, not {self.bits:g}.")
        if self.alpha is not None and not 1e-3 <= self.alpha <= 1e6:  # B is stored divided by it.
            raise UserError(f"--alpha must be from 0.001 to 1,000,000, not {self.alpha:g}.")
        if not all(token.strip() for token in self.add_tokens):
            raise UserError(
                "--add-tokens has an empty token. Give the token's text, in quotes for the shell."
            )
        if not self.calibration:
            raise UserError("--calibration is empty. Give a data file, `synthetic` or `none`.")
