"""Where `train export` may write: a new or empty folder, or an earlier export that is unchanged.

An export lists its files and their checksums, which is how it is recognised. When one replaces another, the
config that a loader looks for leaves first and arrives last, so that no mixture of the two ever loads.
"""

import functools
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loftshard.base.atomic import atomic_file, atomic_folder, swap_entries
from loftshard.base.documents import read_json
from loftshard.base.errors import UserError
from loftshard.format.safetensors_io import file_sha256

LISTING_NAME = "loftshard-export.json"
_WORK = ".exporting"
_ADAPTER_CONFIG = "adapter_config.json"
_CONFIGS = ("config.json", _ADAPTER_CONFIG)

# Each file's name and SHA-256. While one export replaces another, a name may stand twice.
Listing = set[tuple[str, str]]


def check_export_folder(out: Path) -> None:
    """Refuse a folder with any file that an export did not write, or that has changed since."""
    if not out.exists():
        return
    if not out.is_dir():
        raise UserError(f"{out} is a file. Choose a folder for --out.")
    listing = _read_listing(out)
    ours = {LISTING_NAME, *(name for name, _ in listing)} if listing else set()
    if foreign := next((name for name in _files(out) if name not in ours), None):
        raise UserError(
            f"{out} holds files that `train export` did not write, such as {foreign}, so it is left as it "
            "is. Choose a new or empty folder for --out."
        )
    if changed := [n for n in _files(out) if n != LISTING_NAME and (n, _digest(out / n)) not in listing]:
        moved = " (setting a new path for the base counts as a change)" if _ADAPTER_CONFIG in changed else ""
        raise UserError(
            f"{out} is left as it is, because it has changed since it was exported: {', '.join(changed)}"
            f"{moved}. Choose another folder for --out, or delete what changed if you do not need it."
        )


@contextmanager
def exporting(out: Path) -> Iterator[Path]:
    """Yield an empty work folder, and on success make it `out`."""
    check_export_folder(out)
    busy = f"Another export is writing {out}. Wait for it, or choose another --out."
    with atomic_folder(out, merge=_replace_export, busy_message=busy, suffix=_WORK) as work:
        yield work
        _write_listing(work / LISTING_NAME, {(name, file_sha256(work / name)) for name in _files(work)})


def _replace_export(work: Path, out: Path) -> None:
    def set_listing(listing: Listing) -> None:
        with atomic_file(out / LISTING_NAME, temporary_folder=work) as path:
            _write_listing(path, listing)

    check_export_folder(out)
    old, new, arriving = _read_listing(out), _read_listing(work), _entries(work)
    set_listing(old | new)  # If the process is killed during the swap, the folder is still recognised.
    try:
        swap_entries(work, out, _entries(out)[::-1], arriving)
    except BaseException:
        if all((work / name).exists() for name in arriving):  # The swap was undone.
            set_listing(old) if old else (out / LISTING_NAME).unlink()
        raise
    set_listing(new)
    shutil.rmtree(work, ignore_errors=True)


def _entries(folder: Path) -> list[str]:
    """The folder's files and subfolders, with the config last."""
    names = (entry.name for entry in folder.iterdir() if entry.name not in (_WORK, LISTING_NAME))
    return sorted(names, key=lambda name: (name in _CONFIGS, name))


def _files(folder: Path, prefix: str = "") -> Iterator[str]:
    for entry in sorted(folder.iterdir()):
        if entry.is_symlink() or not entry.is_dir():
            yield prefix + entry.name
        elif prefix + entry.name != _WORK:
            yield from _files(entry, f"{prefix}{entry.name}/")


def _digest(path: Path) -> str:
    if path.is_symlink() or not path.is_file():  # an export writes plain files only
        return ""
    status = path.stat()
    return _digest_of_version(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@functools.cache
def _digest_of_version(path: Path, version: tuple[int, ...]) -> str:
    """The destination is checked before and after the work, but its gigabytes are read once."""
    return file_sha256(path)


def _write_listing(path: Path, listing: Listing) -> None:
    files = [{"name": name, "sha256": digest} for name, digest in sorted(listing)]
    path.write_text(json.dumps({"files": files}, indent=1) + "\n", encoding="utf-8")


def _read_listing(folder: Path) -> Listing:
    try:
        files = read_json(folder / LISTING_NAME)["files"]
        return {(file["name"], file["sha256"]) for file in files}
    except (UserError, OSError, KeyError, TypeError):
        return set()
