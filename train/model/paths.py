"""Which implementation each part of a built model trains with, and why if it is the slow one."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from prep.errors import first_line


@dataclass(frozen=True)
class ComputePath:
    name: str
    reason: str | None = None  # why the fast path is not taken; None on the fast path

    def __str__(self) -> str:
        return self.name if self.reason is None else f"{self.name} ({self.reason})"


@dataclass(frozen=True)
class ComputePaths:
    layers: tuple[ComputePath, ...]  # "fused", "fused around" some stock parts, or "stock"
    gemm: ComputePath  # "Triton" or "PyTorch"
    attention: (
        ComputePath  # "FlashAttention", "Triton", "PyTorch SDPA", "PyTorch in blocks", or transformers' own
    )
    head: ComputePath  # "chunked" or "full logits"
    mixers: ComputePath | None = None  # of convolutions and recurrences, in a model that has them

    def text(self) -> str:
        """One line."""
        layers = ", ".join(f"{count} {path}" for path, count in Counter(self.layers).items())
        mixers = f" Mixers: {self.mixers}." if self.mixers else ""
        return (
            f"Layers: {layers}. GEMMs: {self.gemm}. Attention: {self.attention}. Head: {self.head}.{mixers}"
        )

    def as_json(self) -> dict[str, Any]:
        """Layers that take the same path for the same reason are listed together, by index."""
        layers = [
            {**asdict(path), "indices": [index for index, own in enumerate(self.layers) if own == path]}
            for path in dict.fromkeys(self.layers)
        ]
        return {**asdict(self), "layers": layers}


def raised(error: Exception) -> str:
    """The reason of a probe in which the model's own code raised."""
    return f"probing it raised {type(error).__name__}: {first_line(error)}"
