"""Keep shards that are about to be replaced. An adapter is right only on its own codes, and needs them for good."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from prep.errors import FormatError, UserError
from prep.format.manifest import MANIFEST_NAME
from prep.format.publish import sync
from prep.format.reader import ModelFolder


def find_replaced(out: Path, model_id: str) -> Path | None:
    """Where the shards that `out` once held were kept, if they were."""
    with suppress(FormatError):
        if ModelFolder(_place(out, model_id)).manifest.model_id == model_id:
            return _place(out, model_id)
    return None


def keep_replaced(old: ModelFolder) -> Path:
    """Give the folder's files a second name in a subfolder, which appears whole or not at all."""
    kept = _place(old.path, old.manifest.model_id)
    if find_replaced(old.path, old.manifest.model_id):
        return kept
    if kept.exists():
        raise UserError(
            f"The shards in {old.path} have been trained on and would be kept in {kept}, which holds something "
            "else. Move that away, or choose another --out."
        )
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


def _place(out: Path, model_id: str) -> Path:
    return out / f"replaced-{model_id[:8]}"


def _link_or_copy(origin: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(origin, target)
    except OSError:  # Some file systems have no hard links.
        shutil.copyfile(origin, target)
        sync(target)
