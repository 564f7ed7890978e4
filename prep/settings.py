"""The options of stage one. This module stays light, so that `--help` is quick."""

import os
from dataclasses import dataclass
from pathlib import Path

from prep.data.settings import RecordSettings
from prep.errors import UserError
from prep.format.layout import BIT_WIDTHS, SCALE_FORMATS
from prep.options import option

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
SYNTHETIC, NO_CALIBRATION = "synthetic", "none"


def choose_model(given: str | None) -> tuple[str, str]:
    """The model to use; and its name for the user, with where it came from if they did not type it."""
    if given is not None:
        return given, given
    if name := os.environ.get("MODEL"):
        return name, f"{name} (from $MODEL)"
    return DEFAULT_MODEL, f"{DEFAULT_MODEL} (the default; --model chooses another)"


@dataclass(frozen=True)
class Rule:
    """A recipe's exception for the matrices whose names match. None leaves a value as it was."""

    match: str
    bits: int | None = None
    lora_rank: int | None = None


@dataclass(frozen=True)
class LoftqSettings(RecordSettings):
    model: str | None = option(
        None, f"A Hugging Face id or a folder. Default: $MODEL, else {DEFAULT_MODEL}.", metavar="ID_OR_DIR"
    )
    bits: float = option(
        4,
        "Bits per code: 2, 3, 4, 8, or 16 to keep the weights. Any other value from 2 to 8 is an average, "
        "spread over the matrices by their measured sensitivity.",
    )
    rank: int = option(64, "The LoRA rank. 0 gives no adapters.", minimum=0)
    alpha: float | None = option(None, "LoRA's alpha. The start is the same at any value. Default: the rank.")
    iters: int | None = option(
        None,
        "Rounds of quantization and low-rank fit, of which the best is kept. "
        "Default: 1, or 2 for a calibrated matrix under 4 bits.",
        minimum=1,
    )
    calibration: str = option(
        SYNTHETIC,
        "A data file in any form that `train` reads, `synthetic` to need no data, or `none` for plain LoftQ.",
        metavar="FILE|synthetic|none",
    )
    calibration_tokens: int | None = option(
        None,
        "Tokens to calibrate on. Default: 16 for each channel of the model's width, from 8192 to 65536.",
        minimum=1,
    )
    target_modules: tuple[str, ...] = option(
        (),
        "Give adapters only to these matrices: names such as q_proj, or patterns with *. Repeat it, or use "
        "commas. The others are quantized with no adapter. Default: all.",
        metavar="NAME",
    )
    scales: str = option(
        "int8", "How block scales are stored. float32 adds 0.37 bit per weight.", choices=SCALE_FORMATS
    )
    seed: int = option(0, "The same seed gives the same bytes.", minimum=0, maximum=2**63 - 1)
    revision: str | None = option(None, "The model's branch, tag or commit on the hub.")
    trust_remote_code: bool = option(False, "Run the Python code that comes with the model.")
    out: Path = option(Path("out/loftq"), "The folder to write.")
    rules: tuple[Rule, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bits not in BIT_WIDTHS and not 2 <= self.bits <= 8:
            raise UserError(f"--bits must be from 2 to 8, or 16, not {self.bits:g}.")
        if self.alpha is not None and not 1e-3 <= self.alpha <= 1e6:  # B is stored divided by it.
            raise UserError(f"--alpha must be from 0.001 to 1,000,000, not {self.alpha:g}.")
        if not self.calibration:
            raise UserError("--calibration is empty. Give a data file, `synthetic` or `none`.")
