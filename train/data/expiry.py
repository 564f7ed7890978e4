"""Remove cached tokens that nothing has used for a month. A run that has them open keeps reading them."""

import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

_UNUSED_SECONDS = 30 * 24 * 3600
_ENTRY = re.compile(
    r"[0-9a-f]{32}(\.partial)?"
)  # The folder is the user's choice, and may hold other things.


def mark_used(entry: Path) -> None:
    with suppress(OSError):  # A read-only cache still serves.
        os.utime(entry)


def remove_unused(folder: Path) -> None:
    for entry in folder.iterdir():
        with suppress(OSError):  # which covers an entry that another process has locked, or has just removed
            if _ENTRY.fullmatch(entry.name) and _is_old(entry):
                with FileLock(entry.with_suffix(".lock"), timeout=0):
                    if _is_old(entry):
                        shutil.rmtree(entry)


def _is_old(entry: Path) -> bool:
    return time.time() - entry.stat().st_mtime > _UNUSED_SECONDS
