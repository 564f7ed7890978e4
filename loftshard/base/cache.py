"""What loftshard remembers on a machine between commands: tokenized data, and which weights have been trained on."""

import os
from contextlib import suppress
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("LOFTSHARD_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "loftshard"


def mark_trained_on(model_id: str) -> None:
    """The mark is kept here because training never writes to the shards, which may be shared or read-only."""
    with suppress(OSError):
        _mark(model_id).parent.mkdir(parents=True, exist_ok=True)
        _mark(model_id).touch()


def was_trained_on(model_id: str) -> bool:
    return os.path.exists(_mark(model_id))


def _mark(model_id: str) -> Path:
    return cache_folder() / "trained-on" / model_id
