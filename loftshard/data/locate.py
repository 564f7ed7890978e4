"""Decide whether a name means a file, a folder or a hub data set, and identify its content."""

import difflib
import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from loftshard.base.errors import UserError, explain_os_errors
from loftshard.base.hub import is_hub_id
from loftshard.data.readers.files import suffix_of, visible_files
from loftshard.data.readers.hub import hub_revision
from loftshard.format.hub import HUB_PREFIX
from loftshard.format.safetensors_io import file_sha256

_FILE_SUFFIX = re.compile(r".*\.[A-Za-z]\w{0,8}")
_WEIGHTED = re.compile(r"(.+)@(-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e-?[0-9]+)?)")
_MOST_WEIGHT = 1000


@dataclass(frozen=True)
class DataSource:
    kind: Literal["file", "folder", "hub"]
    location: str
    split: str = "train"
    revision: str | None = None

    @explain_os_errors()
    def identity(self) -> str:
        """Changes whenever the records may have, and not when a file is moved or touched."""
        path = Path(self.location)
        if self.kind == "hub":
            return f"{self.location}@{self.revision}:{self.split}"
        if self.kind == "file":
            return file_sha256(path) + suffix_of(self.location)
        digest = hashlib.sha256(self.split.encode())
        for name in visible_files(path):
            digest.update(os.fsencode(name) + file_sha256(path / name).encode())
        return digest.hexdigest()


def split_weight(source: str) -> tuple[str, float]:
    """SOURCE[@WEIGHT], unless a file has that whole name."""
    found = _WEIGHTED.fullmatch(source)
    if not found or os.path.exists(os.path.expanduser(source)):
        return source, 1.0
    if not 0 < float(found[2]) <= _MOST_WEIGHT:
        raise UserError(
            f"{source}: a weight must be above 0 and at most {_MOST_WEIGHT:,}, such as @0.3 or @2."
        )
    return found[1], float(found[2])


def locate_data(source: str) -> DataSource:
    """`source` is FILE, FOLDER[:SPLIT] or [hf:]OWNER/NAME[:SPLIT]. Only the last form reaches the network."""
    if not source.strip():
        raise UserError("The data's name is empty. Give a file, a folder or a hub data set.")
    if "://" in source:
        raise UserError(f"{source} is a URL. Download the file, or name a hub data set as OWNER/NAME.")
    name = os.path.expanduser(source)
    if os.path.isfile(name):
        return DataSource("file", name)
    if os.path.isdir(name):
        return DataSource("folder", name)
    if os.path.exists(name):
        raise UserError(f"{source} is a pipe or a device, which can be read only once. Save it to a file.")
    forced = name.startswith(HUB_PREFIX)
    location, _, split = name.removeprefix(HUB_PREFIX).partition(":")
    if not forced and os.path.isdir(location):
        return DataSource("folder", location, split or "train")
    if (ending := Path(name).name.partition("@")[2]) and not _FILE_SUFFIX.fullmatch(ending):
        raise UserError(
            f"{source}: no such file or folder. What follows @ can only be the weight of training data, such as @0.3 "
            "or @2. For a revision of a hub data set, give the folder from `hf download --revision`."
        )
    looks_local = _FILE_SUFFIX.fullmatch(location) or os.path.isdir(location.partition("/")[0])
    if forced or (not looks_local and is_hub_id(location)):
        return DataSource("hub", location, split or "train", hub_revision(location))
    raise UserError(f"{source}: no such file or folder. {_suggestion(Path(name))}")


def _suggestion(path: Path) -> str:
    try:
        close = difflib.get_close_matches(path.name, os.listdir(path.parent), n=1, cutoff=0.75)
    except (OSError, ValueError):
        close = []
    if close and close[0] != path.name:
        return f"Did you mean {path.parent / close[0]}?"
    return "Check the path, or name a hub data set as hf:OWNER/NAME."
