"""What a run's `settings.json` records beside the settings."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SETTINGS_NAME = "settings.json"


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
    tiled: bool
    offloaded_layers: int  # whose saved input waits in host memory
    kept_gathered_layers: int
    gathered_bytes_per_step: int  # of the layers, at most
    paths: dict[str, Any]  # `ComputePaths.as_json()`: which implementation each part runs, and why
    eval_fingerprint: str | None = None
    first_compared_step: int = 0  # Evaluations before it were on other held-out data.


def recorded(run: Path) -> dict[str, Any]:
    """The file's content. An adapter serves without it, so one that is missing or damaged counts as empty."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads((run / SETTINGS_NAME).read_bytes()))
    return {}
