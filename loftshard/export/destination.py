"""Where `train export` may write: a new or empty folder, or one that holds the same job's export, unchanged.

An export lists its job, its files and their checksums, which is how it is recognised. When one replaces another, the
config that a loader looks for leaves first and arrives last, so that no mixture of the two ever loads.
"""

import functools
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from loftshard.base.atomic import atomic_file, atomic_folder, swap_entries, work_folder
from loftshard.base.documents import read_json
from loftshard.base.errors import UserError
from loftshard.base.overwriting import foreign_files, other_job
from loftshard.format.safetensors_io import file_sha256

LISTING_NAME = "loftshard-export.json"
_WORK = ".exporting"
_ADAPTER_CONFIG = "adapter_config.json"
_CONFIGS = ("config.json", _ADAPTER_CONFIG)

# Each file's name and SHA-256. While one export replaces another, a name may stand twice.
Listing = set[tuple[str, str]]
Job = dict[str, Any]


def export_work_folder(out: Path) -> Path:
    return work_folder(out, _WORK)


def check_export_folder(out: Path) -> Job | None:
    """Refuse a folder with any file that an export did not write. Returns the job of the export that is there."""
    if not out.exists():
        return None
    if not out.is_dir():
        raise UserError(f"{out} is a file. Choose a folder for --out.")
    listing, job = _read_listing(out)
    ours = {LISTING_NAME, *(name for name, _ in listing)} if listing else set()
    if foreign := next((name for name in _files(out) if name not in ours), None):
        raise foreign_files(out, foreign)
    return job if set(_files(out)) - {LISTING_NAME} else None


@contextmanager
def exporting(out: Path, job: Job, replaces: Job | None) -> Iterator[Path]:
    """Yield an empty work folder, and on success make it `out`. Only an export of the job `replaces` may be there."""

    def check() -> None:
        if (earlier := check_export_folder(out)) is not None:
            if earlier not in (job, replaces):
                raise other_job(out, "an export that another command has just written")
            _refuse_changed(out)

    check()
    busy = f"Another export is writing {out}. Wait for it, or choose another --out."
    with atomic_folder(out, merge=_replace_export, busy_message=busy, suffix=_WORK) as work:
        yield work
        _write_listing(work / LISTING_NAME, {(name, file_sha256(work / name)) for name in _files(work)}, job)
        check()


def _refuse_changed(out: Path) -> None:
    listing, _ = _read_listing(out)
    if changed := [n for n in _files(out) if n != LISTING_NAME and (n, _digest(out / n)) not in listing]:
        moved = " (setting a new path for the base counts as a change)" if _ADAPTER_CONFIG in changed else ""
        raise UserError(
            f"{out} is left as it is, because it has changed since it was exported: {', '.join(changed)}"
            f"{moved}. Choose another folder for --out, or delete what changed if you do not need it."
        )


def _replace_export(work: Path, out: Path) -> None:
    def set_listing(listing: Listing, job: Job) -> None:
        with atomic_file(out / LISTING_NAME, temporary_folder=work) as path:
            _write_listing(path, listing, job)

    (old, old_job), (new, job), arriving = _read_listing(out), _read_listing(work), _entries(work)
    set_listing(old | new, job)  # If the process is killed during the swap, the folder is still recognised.
    try:
        swap_entries(work, out, _entries(out)[::-1], arriving)
    except BaseException:
        if all((work / name).exists() for name in arriving):  # The swap was undone.
            set_listing(old, old_job) if old else (out / LISTING_NAME).unlink()
        raise
    set_listing(new, job)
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


def _write_listing(path: Path, listing: Listing, job: Job) -> None:
    files = [{"name": name, "sha256": digest} for name, digest in sorted(listing)]
    path.write_text(json.dumps({"job": job, "files": files}, indent=1) + "\n", encoding="utf-8")


def _read_listing(folder: Path) -> tuple[Listing, Job]:
    try:
        document = read_json(folder / LISTING_NAME)
        return {(file["name"], file["sha256"]) for file in document["files"]}, dict(document.get("job", {}))
    except (UserError, OSError, KeyError, TypeError, ValueError):
        return set(), {}
