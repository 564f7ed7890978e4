"""A run's logs, with one JSON line for each step or evaluation; and the best step, which is read off them.

A resumed run cuts its logs back to its checkpoint, so the best step needs no other state.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

METRICS_NAME, EVAL_NAME = "metrics.jsonl", "eval.jsonl"
SAMPLES_NAME = "completions.jsonl"


@dataclass(frozen=True)
class _Row:
    details: dict[str, float] = field(default_factory=dict, kw_only=True)  # the objective's other terms

    def row(self) -> dict[str, Any]:
        row = asdict(self)
        details = row.pop("details")
        row.pop("sample", None)
        return {name: value for name, value in row.items() if value is not None} | details


@dataclass(frozen=True)
class StepMetrics(_Row):
    step: int
    loss: float
    lr: float
    grad_norm: float
    tokens_per_second: float
    peak_memory_bytes: int
    gathered_bytes: int  # the size of all that the step all-gathered
    sample: dict[str, Any] | None = None  # of what the model wrote in the step. It has a log of its own.


@dataclass(frozen=True)
class Evaluation(_Row):
    loss: float  # the objective's mean; under GRPO, minus the mean reward
    perplexity: float
    tokens: int  # supervised; under DPO, this, the perplexity and the accuracy are the chosen answers'
    token_accuracy: float | None  # the share of them that the model finds likeliest, unless it wrote them


def read_log(path: Path, figure: str | None = "loss") -> dict[int, dict[str, Any]]:
    """The rows by step. Each has that figure. A line that a kill or a full disk cut short is left out."""
    rows = {}
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
            row = json.loads(line)
            rows[int(row["step"])] = row | {figure: float(row[figure])} if figure else row
    return rows


def best_step(losses: Mapping[int, float]) -> int | None:
    """The one with the lowest loss, and the earliest of equals. Step 0 is no candidate: nothing was trained by then."""
    return min((step for step in sorted(losses) if step), key=losses.__getitem__, default=None)


def evaluations_since_best(losses: Mapping[int, float]) -> int:
    best = best_step(losses)
    return sum(step > best for step in losses) if best else 0
