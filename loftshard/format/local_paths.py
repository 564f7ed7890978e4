"""Keep local paths out of what `prep` and `train export` write, since it is made to be shared.

An export must still find a source that was a local folder. So a manifest keeps a hint: one byte of a hash for each
name in the folder's path. That is too little to recover a name, but enough to pick it out of a directory's listing.
Unlike a note in the user's cache, it serves on any machine that sees the source, and after the project has moved.
"""

import functools
import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from loftshard.base.documents import read_json, write_json
from loftshard.format.manifest import Manifest

PATH_HINT = "source_path_hint"  # its key in the manifest's settings
CALIBRATED_ON_DATA = "FILE"  # stands for the name of the calibration data
_MOST_NAMES = 32
# transformers saves these with the paths that it loaded from, and no loader reads them back.
_PATH_KEYS = ("_name_or_path", "name_or_path", "tokenizer_file", "special_tokens_map_file", "vocab_file")


def without_local_paths(manifest: Manifest) -> Manifest:
    """`model_id` covers nothing that this changes."""
    source = manifest.source
    settings = {
        key: value for key, value in manifest.settings.items() if key not in ("model", "chat_template")
    }
    if "calibration" in settings:
        settings["calibration"] = calibration_kind(settings["calibration"])
    if not source.revision and PATH_HINT not in settings:
        path = Path(os.path.normpath(os.path.expanduser(source.name)))
        settings[PATH_HINT] = bytes(_byte(part) for part in path.parts if part not in ("/", "..")).hex()
        source = replace(source, name=f"a local {source.model_type} model")
    return replace(manifest, source=source, settings=settings)


def calibration_kind(calibration: str) -> str:
    return calibration if calibration in ("synthetic", "none") else CALIBRATED_ON_DATA


def hinted_folders(manifest: Manifest, near: Iterable[Path]) -> Iterator[Path]:
    """Folders that may be the source, the likeliest first.

    The whole path is tried from the root. Its last names are then tried from each folder above those `near`, which
    finds the source in a project that has moved.
    """
    try:
        hint = bytes.fromhex(without_local_paths(manifest).settings[PATH_HINT])[-_MOST_NAMES:]
    except (KeyError, TypeError, ValueError):
        return
    origins = dict.fromkeys(each for path in near for each in (path.resolve(), *path.resolve().parents))
    subfolders, seen = functools.cache(_subfolders), set()
    for start in range(len(hint) or 1):
        folders = list(origins)
        for byte in hint[start:]:
            found = (folder / name for folder in folders for name in subfolders(folder)[byte])
            folders = list(dict.fromkeys(Path(os.path.realpath(path)) for path in found))
        for folder in folders:
            if folder not in seen and os.path.isfile(folder / "config.json"):
                seen.add(folder)
                yield folder


def drop_saved_paths(folder: Path, names: Iterable[str]) -> None:
    """From the configs among a model's files. A file that holds no path keeps its bytes."""
    for path in (folder / name for name in names if name.endswith("config.json")):
        if path.is_file() and (kept := _without_path_keys(document := read_json(path))) != document:
            write_json(path, kept)


def _without_path_keys(section: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_path_keys(value) if isinstance(value, dict) else value
        for key, value in section.items()
        if not (key in _PATH_KEYS and value and isinstance(value, str))
    }


def _byte(name: str) -> int:
    return hashlib.sha256(os.fsencode(name)).digest()[0]


def _subfolders(folder: Path) -> dict[int, list[str]]:
    """By the byte of their names."""
    names = defaultdict(list)
    with suppress(OSError), os.scandir(folder) as entries:  # It may be another user's.
        for name in sorted(entry.name for entry in entries if entry.is_symlink() or entry.is_dir()):
            names[_byte(name)].append(name)
    return names
