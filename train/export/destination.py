"""An export appears whole or not at all, and replaces only an earlier export that is unchanged.

It is built in a hidden work folder, which is renamed if the destination is new. An existing destination may
be a mount point or the working directory, so there the files move in one by one. The file that a loader
looks for leaves first and arrives last: no mixture of two exports ever loads.
"""

import functools
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prep.errors import UserError
from prep.format.publish import empty_folder, exclusive, sync
from prep.format.safetensors_io import file_sha256

LISTING_NAME = "loftshard-export.json"
_WORK, _REPLACED = ".exporting", ".replaced"
_ADAPTER_CONFIG = "adapter_config.json"
_ENTRY_POINTS = ("config.json", _ADAPTER_CONFIG)

# Each file's name and SHA-256. While one export replaces another, a name may stand twice.
Listing = set[tuple[str, str]]


def check_destination(out: Path) -> None:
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
        moved = " (naming a new path for the base is a change too)" if _ADAPTER_CONFIG in changed else ""
        raise UserError(
            f"{out} is left as it is, because it has changed since it was exported: {', '.join(changed)}"
            f"{moved}. Choose another folder for --out, or delete what changed if you do not need it."
        )


@contextmanager
def building(out: Path) -> Iterator[Path]:
    """Yield an empty work folder, and on success make it `out`."""
    check_destination(out)
    target = out.resolve()
    beside = target.with_name(f".{target.name}{_WORK}")
    work = target / _WORK if target.is_dir() and not beside.is_dir() else beside
    work.mkdir(parents=True, exist_ok=True)
    with exclusive(work, f"Another export is writing {out}. Wait for it, or choose another --out."):
        try:
            empty_folder(work)
            yield work
            _write_listing(work / LISTING_NAME, {(name, file_sha256(work / name)) for name in _files(work)})
            for path in (*work.rglob("*"), work):
                sync(path)
            check_destination(out)
            if target.exists():
                _move_in(work, target)
            else:
                work.rename(target)
                sync(target.parent)
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _move_in(work: Path, out: Path) -> None:
    old, new = _entries(out), _entries(work)
    replaced = work / _REPLACED
    earlier = _read_listing(out)
    replaced.mkdir()

    def declare(listing: Listing) -> None:
        _write_listing(replaced / LISTING_NAME, listing)
        (replaced / LISTING_NAME).replace(out / LISTING_NAME)

    # Should the process be killed in between, the folder is still known as ours.
    declare(earlier | _read_listing(work))
    moves = [(out / name, replaced / name) for name in reversed(old)]
    moves += [(work / name, out / name) for name in new]
    try:
        for origin, target in moves:
            origin.rename(target)
    except BaseException:
        for origin, target in reversed(moves):
            if target.exists() and not origin.exists():
                target.rename(origin)
        declare(earlier) if earlier else (out / LISTING_NAME).unlink()
        raise
    (work / LISTING_NAME).replace(out / LISTING_NAME)
    sync(out)


def _entries(folder: Path) -> list[str]:
    """What moves, with the entry point last."""
    names = (entry.name for entry in folder.iterdir() if entry.name not in (_WORK, LISTING_NAME))
    return sorted(names, key=lambda name: (name in _ENTRY_POINTS, name))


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
        files = json.loads((folder / LISTING_NAME).read_bytes())["files"]
        return {(file["name"], file["sha256"]) for file in files}
    except (OSError, ValueError, KeyError, TypeError):
        return set()
