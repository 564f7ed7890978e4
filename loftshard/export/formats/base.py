"""What `train export` needs from a format."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from loftshard.base.errors import UserError
from loftshard.export.low_bit import LowBitModel
from loftshard.export.model_files import ModelFiles
from loftshard.export.settings import ExportSettings
from loftshard.export.source import use_original
from loftshard.export.stream import Advance
from loftshard.export.weights import TrainedModel
from loftshard.format.reader import ModelFolder
from loftshard.hf.source import SourceModel
from loftshard.hf.weights import replaced_when_quantized


class ExportFormat(ABC):
    """One export, planned. The constructor works out names and sizes; only `write` computes weights."""

    library_name: ClassVar[str]  # the library that loads it, as the hub's model cards spell it
    size_bytes: int  # of all tensors, which is also what `write` reports to `advance`
    warnings: Sequence[str] = ()  # printed before the work, and repeated in the model card
    base_model: str | None = None  # the hub id for the card's `base_model`, where naming one is safe
    files = ModelFiles()  # set by `write`
    low_bit: LowBitModel | None = None  # matrices to quantize for serving, which is done before `write`

    def __init__(self, model: TrainedModel, settings: ExportSettings) -> None:
        self.model, self.settings = model, settings

    @classmethod  # noqa: B027 (most formats hold any model)
    def check(cls, shards: ModelFolder, settings: ExportSettings) -> None:
        """Refuse a model that this format cannot hold, from the manifest alone."""

    def find_source(self) -> SourceModel | None:
        """Under `--base original`, before `write`: check the source and make it the base. None if none is read."""
        return use_original(self.model, self.settings.model, self.settings.trust_remote_code)

    @abstractmethod
    def write(self, folder: Path, advance: Advance) -> None:
        """Write all but the model card into an empty folder, which will become `settings.out`."""

    @abstractmethod
    def usage(self) -> str:
        """Markdown for the model card: what the export is, and how to load it."""


def refuse_replaced_modules(model: TrainedModel, settings: ExportSettings, quant_method: str) -> None:
    if replaced := replaced_when_quantized(model.skeleton, quant_method):
        raise UserError(
            f"--format {settings.format} cannot hold this model: under {quant_method}, transformers replaces its "
            f"{replaced} with modules whose weights the export would lack. Use --format merged or --format peft."
        )


def unquantized_warnings(reasons: Mapping[str, str | None]) -> list[str]:
    """From every matrix's label, with the reason why a low-bit format stores it unquantized, if it does."""
    labels_by_reason = defaultdict(list)
    for label, reason in reasons.items():
        if reason:
            labels_by_reason[reason].append(label)
    return [
        f"{len(labels)} of {len(reasons)} matrices, such as {labels[0]}, are stored unquantized, because {reason}."
        for reason, labels in labels_by_reason.items()
    ]
