"""An export appears whole or not at all, and replaces only an earlier export.

It is built in a hidden work folder, which is renamed if the destination is new. An existing destination may
be a mount point or the working directory, so there the files move in one by one. The file that a loader
looks for leaves first and arrives last: no mixture of two exports ever loads.
"""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from prep.errors import UserError
from prep.format.publish import exclusive, sync

LISTING_NAME = "loftshard-export.json"
_WORK, _REPLACED = ".exporting", ".replaced"
_ENTRY_POINTS = ("config.json", "adapter_config.json")


def check_destination(out: Path) -> None:
    """Refuse a folder with any file that an export did not write."""
    if not out.exists():
        return
    if not out.is_dir():
        raise UserError(f"{out} is a file. Choose a folder for --out.")
    ours = _listed_files(out)
    if foreign := next((name for name in _files(out) if name not in ours), None):
        raise UserError(
            f"{out} holds files that `train export` did not write, such as {foreign}, so it is left as it "
            "is. Choose a new or empty folder for --out."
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
            for leftover in work.iterdir():
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
            yield work
            _write_listing(work / LISTING_NAME, _files(work))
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
    both = {*_files(out), *_files(work)} - {LISTING_NAME}
    replaced.mkdir()
    # Should the process be killed in between, the folder is still known as ours.
    _write_listing(replaced / LISTING_NAME, both)
    (replaced / LISTING_NAME).replace(out / LISTING_NAME)
    moves = [(out / name, replaced / name) for name in reversed(old)]
    moves += [(work / name, out / name) for name in new]
    try:
        for origin, target in moves:
            origin.rename(target)
    except BaseException:
        for origin, target in reversed(moves):
            if target.exists() and not origin.exists():
                target.rename(origin)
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


def _write_listing(path: Path, names: Iterable[str]) -> None:
    path.write_text(json.dumps({"files": sorted(names)}, indent=1) + "\n", encoding="utf-8")


def _listed_files(folder: Path) -> set[str]:
    try:
        return {LISTING_NAME, *json.loads((folder / LISTING_NAME).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return set()
