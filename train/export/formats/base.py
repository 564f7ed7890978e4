"""What `train export` needs from a format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from prep.format.reader import ModelFolder
from train.export.settings import ExportSettings
from train.export.stream import Advance
from train.export.weights import TrainedModel


class ExportFormat(ABC):
    """One export, planned. The constructor works out names and sizes; only `write` computes weights."""

    library_name: ClassVar[str]  # the library that loads it, as the hub's model cards spell it
    size_bytes: int  # of all tensors, which is also what `write` reports to `advance`
    warnings: Sequence[str] = ()  # printed before the work, and repeated in the model card
    base_model: str | None = None  # the hub id for the card's `base_model`, where naming one is safe

    def __init__(self, model: TrainedModel, settings: ExportSettings) -> None:
        self.model, self.settings = model, settings

    @classmethod  # noqa: B027 (most formats hold any model)
    def check(cls, shards: ModelFolder, settings: ExportSettings) -> None:
        """Refuse a model that this format cannot hold, from the manifest alone."""

    @abstractmethod
    def write(self, folder: Path, advance: Advance) -> None:
        """Write all but the model card into an empty folder, which will become `settings.out`."""

    @abstractmethod
    def usage(self) -> str:
        """Markdown for the model card: what the export is, and how to load it."""
