"""What a run's `settings.json` records beside the settings."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RunInfo:
    """What identifies a run, and what its defaults came to. The fields' names are the file's keys."""

    model_id: str
    data_fingerprint: str
    encoder_version: int  # of the rules that turned the data into tokens and labels
    world_size: int
    total_steps: int
    warmup_steps: int
    micro_batch_size: int
    packing: bool
    dtype: str
    recomputed_layers: int
    kept_gathered_layers: int
    gathered_bytes_per_step: int  # of the layers, at most
    paths: dict[str, Any]  # `ComputePaths.as_json()`: which implementation each part runs, and why
