"""Keep shards that are about to be replaced. An adapter is right only on its own codes, and needs them for good."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from prep.errors import FormatError
from prep.format.manifest import MANIFEST_NAME
from prep.format.publish import sync
from prep.format.reader import ModelFolder


def find_replaced(out: Path, model_id: str) -> Path | None:
    """Where the shards that `out` once held were last kept, if they were."""
    for place in _places(out, model_id):
        with suppress(FormatError):
            if ModelFolder(place).manifest.model_id == model_id:
                return place
    return None


def keep_replaced(old: ModelFolder) -> Path:
    """Give the folder's files a second name in a subfolder, which appears whole or not at all."""
    model_id = old.manifest.model_id
    if (earlier := find_replaced(old.path, model_id)) and not any(ModelFolder(earlier).faults()):
        return earlier
    taken = _places(old.path, model_id)
    kept = old.path / (_stem(model_id) + (f"-{_number(taken[0]) + 1}" if taken else ""))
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


def _stem(model_id: str) -> str:
    return f"replaced-{model_id[:8]}"


def _places(out: Path, model_id: str) -> list[Path]:
    """The newest first: a later one is made only when the one before is no longer whole."""
    return sorted(out.glob(f"{_stem(model_id)}*"), key=_number, reverse=True)


def _number(place: Path) -> int:
    found = re.fullmatch(r"replaced-\w+-(\d+)", place.name)
    return int(found[1]) if found else 1


def _link_or_copy(origin: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(origin, target)
    except OSError:  # Some file systems have no hard links.
        shutil.copyfile(origin, target)
        sync(target)
