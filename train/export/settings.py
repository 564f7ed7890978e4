"""The options of `train export`. This module stays light, so that `--help` is quick."""

from dataclasses import dataclass
from pathlib import Path

from prep.console import parse_size
from prep.errors import UserError
from prep.options import Group, option, validate

MERGED, PEFT, BNB = "merged", "peft", "bnb"


@dataclass(frozen=True)
class ExportSettings:
    shards: Path = option(
        Path("out"),
        "The shard folder that the run was trained on, or the `prep loftq` output that it was packed from.",
        group=Group.MODEL,
        metavar="DIR",
    )
    run: Path | None = option(
        None,
        "The training run to export. Default: none, which exports the untrained adapter init.",
        group=Group.MODEL,
        metavar="DIR",
    )
    format: str = option(
        MERGED,
        "merged: an ordinary transformers model, with the adapter merged into the dequantized weights. "
        "peft: a PEFT adapter and its dequantized base model. bnb: a PEFT adapter and its 4-bit base "
        "model for bitsandbytes.",
        group=Group.OUTPUT,
        choices=(MERGED, PEFT, BNB),
    )
    out: Path | None = option(
        None, "Folder to write the export to. Required.", group=Group.OUTPUT, metavar="DIR"
    )
    dtype: str = option(
        "bfloat16",
        "Data type of the exported weights that are not quantized. float32 avoids rounding, at twice the "
        "size.",
        group=Group.OUTPUT,
        choices=("bfloat16", "float32"),
    )
    max_shard_size: str = option(
        "5GB",
        "Maximum size of one safetensors file, as in `save_pretrained`.",
        group=Group.OUTPUT,
        metavar="SIZE",
    )
    trust_remote_code: bool = option(
        False,
        "Allow the custom modeling and tokenizer code that comes with the model to run.",
        group=Group.MODEL,
    )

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
        return parse_size(self.max_shard_size, binary=False)
