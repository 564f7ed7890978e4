"""What the step benchmark measures, and how one measurement is written down. Nothing heavy is imported."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

WARM_UP_STEPS = 3
_PACKAGES = (
    "torch",
    "triton",
    "transformers",
    "deepspeed",
    "peft",
    "bitsandbytes",
    "unsloth",
    "liger-kernel",
)


@dataclass(frozen=True)
class Case:
    rows: int
    length: int
    recompute: str  # "all" or "none"
    example_length: int | None = None  # rows are packed from examples of about this length
    profile: bool = False

    @property
    def name(self) -> str:
        packed = f", examples of about {self.example_length}" if self.example_length else ""
        return f"{self.rows}x{self.length}, recompute {self.recompute}{packed}"


@dataclass(frozen=True)
class Contender:
    name: str
    stack: str  # "ours", "unsloth", "peft", "peft-zero3" or "peft-zero3-default"
    cases: tuple[Case, ...]
    steps: int = 8
    bits: int = 4
    compute: str = "auto"
    offload: bool = False

    def model_folder(self, work: Path) -> Path:
        return work / (f"shards-{self.bits}" if self.stack == "ours" else "checkpoint")


def summary(case: Case, tokens_per_second: Sequence[float], peak_bytes: int, loss: float) -> dict[str, Any]:
    """`tokens_per_second` has one value for each step, the warm-up included."""
    timed = tokens_per_second[WARM_UP_STEPS:]
    return {
        "case": case.name,
        "tokens_per_second": round(statistics.median(timed)),
        "slowest": round(min(timed)),
        "fastest": round(max(timed)),
        "steps": len(timed),
        "peak_memory_bytes": peak_bytes,
        "last_loss": round(loss, 4),
    }


def environment() -> dict[str, Any]:
    import torch

    def version(package: str) -> str | None:
        return next((found.version for found in metadata.distributions(name=package)), None)

    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return {"card": card, "cuda": torch.version.cuda, "versions": {name: version(name) for name in _PACKAGES}}
