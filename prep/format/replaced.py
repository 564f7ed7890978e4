"""Keep shards that are about to be replaced. An adapter is right only on its own codes, and needs them for good."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path

from prep.errors import FormatError
from prep.format.manifest import MANIFEST_NAME
from prep.format.publish import sync
from prep.format.reader import ModelFolder


def find_replaced(out: Path, model_id: str) -> Path | None:
    """Where the shards that `out` once held were last kept, if they were."""
    for place in reversed(list(takewhile(Path.exists, _places(out, model_id)))):
        with suppress(FormatError):
            if ModelFolder(place).manifest.model_id == model_id:
                return place
    return None


def keep_replaced(old: ModelFolder) -> Path:
    """Give the folder's files a second name in a subfolder, which appears whole or not at all."""
    model_id = old.manifest.model_id
    if (earlier := find_replaced(old.path, model_id)) and _is_whole(ModelFolder(earlier)):
        return earlier
    kept = next(place for place in _places(old.path, model_id) if not place.exists())
    work = kept.with_name(f".{kept.name}.partial")
    shutil.rmtree(work, ignore_errors=True)
    try:
        for name in (*old.manifest.file_by_name, MANIFEST_NAME):
            if (old.path / name).is_file():  # A machine may hold only its own ranks' files.
                _link_or_copy((old.path / name).resolve(), work / name)
        sync(work)
        work.rename(kept)
        sync(old.path)
    finally:
        shutil.rmtree(work, ignore_errors=True)
    return kept


def _places(out: Path, model_id: str) -> Iterator[Path]:
    return (out / f"replaced-{model_id[:8]}{f'-{number}' if number > 1 else ''}" for number in count(1))


def _is_whole(folder: ModelFolder) -> bool:
    try:
        for file in folder.manifest.files:
            folder.check_file(file)
    except FormatError:
        return False
    return True


def _link_or_copy(origin: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(origin, target)
    except OSError:  # Some file systems have no hard links.
        shutil.copyfile(origin, target)
        sync(target)
