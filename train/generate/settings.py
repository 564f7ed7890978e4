"""The options that `train generate` and `train eval --generate` have of their own."""

from dataclasses import dataclass
from pathlib import Path

from loftshard.base.options import Group, Settings, option


@dataclass(frozen=True)
class AnswerSettings(Settings):
    output: Path | None = option(
        None,
        "The JSONL file to write the answers to. Default: stdout for `train generate`, and for `train eval` a file in "
        "the run's folder.",
        group=Group.GENERATION,
        metavar="FILE",
    )
    max_new_tokens: int | None = option(
        None,
        "Cut answers at this many tokens. Default: an answer goes on until it stops, only repeats itself, or fills "
        "the model's context or 32,768 tokens.",
        group=Group.GENERATION,
        minimum=1,
    )
    batch_size: int | None = option(
        None,
        "Prompts to answer at once, as far as memory allows. Default: 64 with the fast decoder, else 16.",
        group=Group.GENERATION,
        minimum=1,
    )


@dataclass(frozen=True)
class SamplingSettings(Settings):
    temperature: float = option(
        0.0, "Sampling temperature. 0 is greedy decoding.", group=Group.GENERATION, minimum=0
    )
    top_p: float = option(
        1.0,
        "Nucleus sampling: sample only from the likeliest tokens whose probabilities add up to this.",
        group=Group.GENERATION,
        minimum=0,
        maximum=1,
    )
    seed: int = option(0, "Random seed for sampling.", group=Group.GENERATION, minimum=0, maximum=2**32 - 1)
