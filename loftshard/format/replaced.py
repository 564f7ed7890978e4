"""Keep shards that `prep pack` is about to replace: a run's adapter works only with the base it was trained on."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from loftshard.base.atomic import atomic_folder
from loftshard.base.errors import FormatError
from loftshard.format.manifest import MANIFEST_NAME
from loftshard.format.reader import ModelFolder


def find_replaced(out: Path, model_id: str) -> Path | None:
    """The newest kept copy of the shards with this id that `out` once held, if there is one."""
    for folder in _kept_copies(out, model_id):
        with suppress(FormatError):
            if ModelFolder(folder).manifest.model_id == model_id:
                return folder
    return None


def keep_replaced(old: ModelFolder) -> Path:
    """Hard-link the folder's files into a subfolder, and return it."""
    model_id = old.manifest.model_id
    if (earlier := find_replaced(old.path, model_id)) and not any(ModelFolder(earlier).faults()):
        return earlier
    taken = _kept_copies(old.path, model_id)
    kept = old.path / (_stem(model_id) + (f"-{_number(taken[0]) + 1}" if taken else ""))
    with atomic_folder(kept) as work:
        for name in (*old.manifest.file_by_name, MANIFEST_NAME):
            if (old.path / name).is_file():  # A machine may hold only its own ranks' files.
                _link_or_copy((old.path / name).resolve(), work / name)
    return kept


def _stem(model_id: str) -> str:
    return f"replaced-{model_id[:8]}"


def _kept_copies(out: Path, model_id: str) -> list[Path]:
    """Newest first. Another copy is made only when the last one is damaged."""
    return sorted(out.glob(f"{_stem(model_id)}*"), key=_number, reverse=True)


def _number(folder: Path) -> int:
    found = re.fullmatch(r"replaced-\w+-(\d+)", folder.name)
    return int(found[1]) if found else 1


def _link_or_copy(origin: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(origin, target)
    except OSError:  # Some file systems have no hard links.
        shutil.copyfile(origin, target)
