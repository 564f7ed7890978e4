"""The options of `train export`. This module stays light, so that `--help` is quick."""

from dataclasses import dataclass
from pathlib import Path

from loftshard.base.errors import UserError
from loftshard.base.options import Group, Settings, Size, option, trust_remote_code_option
from loftshard.base.overwriting import overwrite_option
from loftshard.quantize.settings import NO_CALIBRATION
from loftshard.run.settings import StepChoice, check_step, step_option

MERGED, PEFT, BNB, GGUF, COMPRESSED_TENSORS = "merged", "peft", "bnb", "gguf", "compressed-tensors"
QUANTIZED, ORIGINAL = "quantized", "original"
BF16, DEFAULT_QUANT = "bf16", "iq4_nl"


@dataclass(frozen=True)
class ExportSettings(Settings):
    shards: Path = option(
        Path("out"),
        "The shard folder that the run was trained on, or the `prep loftq` output that it was packed from. "
        "Default: the run's own, or else out.",
        group=Group.MODEL,
        fitted=True,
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
        "merged: an ordinary transformers model. peft: a PEFT adapter. bnb: a PEFT adapter and its 4-bit "
        "base model for bitsandbytes. gguf: one file for llama.cpp and Ollama. compressed-tensors: a 4-bit "
        "model (W4A16) for vLLM.",
        group=Group.OUTPUT,
        choices=(MERGED, PEFT, BNB, GGUF, COMPRESSED_TENSORS),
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
    max_shard_size: Size = option(
        "5GB",
        "Maximum size of one safetensors file, as in `save_pretrained`.",
        group=Group.OUTPUT,
        metavar="SIZE",
    )
    trust_remote_code: bool = trust_remote_code_option()
    base: str | None = option(
        None,
        "The weights to put the run's result on. original: the source model's own, with no quantization error. "
        "quantized: those that it was trained on, which need no source. Default: original, but for bnb.",
        group=Group.OUTPUT,
        choices=(QUANTIZED, ORIGINAL),
    )
    model: str | None = option(
        None,
        "Where the source model is, if it has moved. Default: where `prep loftq` found it.",
        group=Group.MODEL,
        metavar="ID_OR_DIR",
    )
    quant: str | None = option(
        None,
        f"The type of the matrices in a GGUF file. Default: {DEFAULT_QUANT}.",
        group=Group.OUTPUT,
        choices=(BF16, "q8_0", DEFAULT_QUANT, "q4_0"),
    )
    calibration: str | None = option(
        None,
        "Calibration data for gguf and compressed-tensors: a file or dataset as for `train --data`, or "
        "`synthetic` for built-in text. Default: the run's training data.",
        group=Group.CALIBRATION,
        metavar="FILE|synthetic",
    )
    calibration_tokens: int | None = option(
        None,
        "Number of calibration tokens. Default: as in `prep loftq`.",
        group=Group.CALIBRATION,
        minimum=1,
    )
    step: StepChoice = step_option()
    overwrite: bool = overwrite_option("an export of another run, or in another format, in --out")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_step(self.step, self.run)
        if self.out is None:
            raise UserError("`train export` needs --out. Give the folder to write the model to.")
        self._check_base()
        self._check_quantization()

    def _check_base(self) -> None:
        if self.format == BNB and self.base == ORIGINAL:
            raise UserError(
                "--format bnb holds the codes that the run was trained on, so it has no --base original. Use "
                "--format peft for an adapter on the original model, or compressed-tensors for 4 bits."
            )
        if self.quantizes and self.base == QUANTIZED:
            raise UserError(
                f"With --base quantized, --format {self.format} would quantize the quantized weights again, "
                "and add the two errors. Leave --base out."
            )
        if self.model is not None and not self.on_original:
            raise UserError(
                "--model says where the original weights are, which this export does not use. Leave it out."
            )

    def _check_quantization(self) -> None:
        if self.quant and self.format != GGUF:
            raise UserError(
                "--quant chooses the type of a GGUF file. Add --format gguf, or leave --quant out."
            )
        if not self.quantizes and (self.calibration is not None or self.calibration_tokens):
            raise UserError(
                "This export quantizes nothing, so leave out --calibration and --calibration-tokens. They are "
                "for --format compressed-tensors, and for gguf below 16 bits."
            )
        if self.calibration in ("", NO_CALIBRATION):
            raise UserError(
                "An export is always quantized with calibration, because plain rounding undoes much of a "
                "fine-tune. Give --calibration a data file or `synthetic`, or leave it out for the run's data."
            )

    @property
    def chosen_base(self) -> str:
        return self.base or (QUANTIZED if self.format == BNB else ORIGINAL)

    @property
    def on_original(self) -> bool:
        """Whether the export is W + ΔW, and not Q + sBA."""
        return self.chosen_base == ORIGINAL

    @property
    def gguf_quant(self) -> str:
        return self.quant or DEFAULT_QUANT

    @property
    def quantizes(self) -> bool:
        return self.format == COMPRESSED_TENSORS or (self.format == GGUF and self.gguf_quant != BF16)
