"""What the step benchmark measures, and how one measurement is written down. Nothing heavy is imported."""

import json
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

WARM_UP_STEPS = 3
STACKS = {
    "ours": "ours",
    "unsloth": "Unsloth",
    "peft": "PEFT + bitsandbytes",
    "peft-zero3": "PEFT + bitsandbytes + ZeRO-3, tuned",
    "peft-zero3-default": "PEFT + bitsandbytes + ZeRO-3, as usual",
}
_CASE = re.compile(r"(\d+)x(\d+):(all|none|auto)(?::examples(\d+))?(:dpo)?(:profile)?")
_USUAL_CASES = ("2x2048:all", "2x2048:none:profile")


@dataclass(frozen=True)
class Case:
    rows: int
    length: int
    recompute: str  # "all", "none" or, for our stack only, "auto"
    example_length: int | None = None  # rows are packed from examples of about this length
    profile: bool = False
    dpo: bool = False  # for our stack only: each two rows are a pair's chosen and rejected sequence

    @classmethod
    def parse(cls, text: str) -> "Case":
        if not (found := _CASE.fullmatch(text)):
            raise ValueError(f"{text!r} is not a stack, an option or a case such as 2x2048:all")
        rows, length, recompute, examples, dpo, profile = found.groups()
        if dpo and int(rows) % 2:
            raise ValueError(f"{text!r} needs an even number of rows, two for each pair")
        example_length = int(examples) if examples else None
        return cls(int(rows), int(length), recompute, example_length, bool(profile), bool(dpo))

    @property
    def name(self) -> str:
        packed = f", examples of about {self.example_length}" if self.example_length else ""
        return f"{self.rows}x{self.length}, recompute {self.recompute}{packed}{', DPO' if self.dpo else ''}"


@dataclass(frozen=True)
class Contender:
    shape: str
    stack: str
    cases: tuple[Case, ...]
    options: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> "Contender":
        shape, *words = text.split(",")
        stack = next((word for word in words if word in STACKS), "ours")
        pairs = (word.split("=", 1) for word in words if "=" in word)
        cases = [word for word in words if word != stack and "=" not in word] or _USUAL_CASES
        return cls(shape, stack, tuple(map(Case.parse, cases)), {key: _value(value) for key, value in pairs})

    @property
    def config(self) -> dict[str, Any]:
        from tests.support.random_shards import SHAPES

        changes = {
            key.removeprefix("config."): value
            for key, value in self.options.items()
            if key.startswith("config.")
        }
        return SHAPES[self.shape] | changes

    @property
    def lora_rank(self) -> int:
        return self.options.get("lora_rank", 16 if any("experts" in key for key in self.config) else 64)

    @property
    def steps(self) -> int:
        return self.warm_up_steps + self.options.get("timed_steps", 8)

    @property
    def warm_up_steps(self) -> int:
        return self.options.get("warm_up_steps", WARM_UP_STEPS)


class Referee(Protocol):
    """What a contender's process is given, to take its turn on the GPU and to report."""

    def wait_for_turn(self) -> None: ...

    def report(self, row: dict[str, Any]) -> None:
        """Rows of the same `case` are merged."""


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def warm_up_depth(config: Any) -> int:
    """How many of a model's first layers it takes to compile all that the whole model needs."""
    kinds = getattr(config, "layer_types", None) or [None]
    dense = getattr(config, "first_k_dense_replace", 0)
    return min(max(2, dense + 1, *(kinds.index(kind) + 1 for kind in kinds)), config.num_hidden_layers)


def shallow_sizes(config: Any) -> dict[str, int]:
    """What to change in a config, to get a model of few layers that still has every kind."""
    depth = warm_up_depth(config)
    if getattr(config, "num_kv_shared_layers", 0):
        return {"num_hidden_layers": 2 * depth, "num_kv_shared_layers": depth}
    return {"num_hidden_layers": depth}


def summary(
    case: Case,
    tokens_per_second: Sequence[float],
    peak_bytes: int,
    loss: float,
    warm_up_steps: int = WARM_UP_STEPS,
) -> dict[str, Any]:
    """`tokens_per_second` has one value for each step, the warm-up included."""
    timed = tokens_per_second[warm_up_steps:]
    return {
        "case": case.name,
        "tokens_per_second": round(statistics.median(timed)),
        "slowest": round(min(timed)),
        "fastest": round(max(timed)),
        "steps": len(timed),
        "peak_memory_bytes": peak_bytes,
        "last_loss": round(loss, 4),
    }
