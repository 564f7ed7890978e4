"""The options of `train export`. This module stays light, so that `--help` is quick."""

import re
from dataclasses import dataclass
from pathlib import Path

from prep.errors import UserError
from prep.options import option, validate

MERGED, PEFT, BNB = "merged", "peft", "bnb"


@dataclass(frozen=True)
class ExportSettings:
    shards: Path = option(
        Path("out"), "The shards that were trained on, or a stage-one folder.", metavar="DIR"
    )
    run: Path | None = option(None, "The run to export. Default: the initial A and B.", metavar="DIR")
    format: str = option(
        MERGED,
        "merged: one model, Q + sBA. peft: an adapter, with dequantized Q as its base. "
        "bnb: an adapter, with the 4-bit codes in bitsandbytes' layout as its base.",
        choices=(MERGED, PEFT, BNB),
    )
    out: Path | None = option(None, "The folder to write. Required.", metavar="DIR")
    dtype: str = option(
        "bfloat16",
        "The type of the unquantized weights. float32 avoids rounding, at twice the size.",
        choices=("bfloat16", "float32"),
    )
    max_shard_size: str = option("5GB", "The most that one file of weights holds.", metavar="SIZE")
    trust_remote_code: bool = option(False, "Run the code that came with the model.")

    def __post_init__(self) -> None:
        validate(self)
        if self.out is None:
            raise UserError("`train export` needs --out. Give the folder to write the model to.")
        if not self.max_shard_bytes:
            raise UserError(
                f"--max-shard-size must be a size such as 5GB or 500MiB, not {self.max_shard_size!r}."
            )

    @property
    def max_shard_bytes(self) -> int:
        """0 for text that is not a size."""
        size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([KMGT])(I?)B", self.max_shard_size.strip().upper())
        if not size:
            return 0
        return int(float(size[1]) * (1024 if size[3] else 1000) ** ("KMGT".index(size[2]) + 1))
