"""What loftshard remembers on a machine between commands, such as tokenized data."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("LOFTSHARD_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "loftshard"
