"""Atomic files and folders: output appears whole or not at all, even if the process is killed.

Both are written under a hidden name, synced, and renamed. A folder that already exists cannot be replaced by
one rename, since it may be a mount point or the working directory, or hold other things. Its files move in
one by one, in one of two ways:

- `commit` rolls forward. It suits folders that only we read, as each reader calls `finish_commit` first.
- `swap_entries` rolls back. It suits folders that other programs read, which would finish no commit.

A folder may have come from anywhere, so nothing is written, moved or deleted through a link that it holds.
"""

import fcntl
import os
import shutil
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from loftshard.base.errors import UserError

# These names are part of the format: they are how a later release finds what a killed process left.
PARTIAL, _COMMITTED, _REPLACED = ".partial", ".complete", ".replaced"


@contextmanager
def atomic_file(path: Path, temporary_folder: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path to write, beside `path` by default. On success it replaces `path`."""
    temporary = (temporary_folder or path.parent) / f".{path.name}{PARTIAL}"
    temporary.unlink(missing_ok=True)
    try:
        yield temporary
        _sync(temporary)
        temporary.replace(path)
        _sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_folder(
    out: Path,
    *,
    merge: Callable[[Path, Path], None] | None = None,
    busy_message: str | None = None,
    resumable: bool = False,
    suffix: str = PARTIAL,
) -> Iterator[Path]:
    """Yield a locked work folder. On success it becomes `out`, or `merge(work, out)` runs if `out` exists.

    A resumable work folder outlives a failure, and is yielded as it was left. Any other starts empty.
    """
    target, work = out.resolve(), work_folder(out, suffix)
    if work.is_symlink():
        work.unlink()
    work.mkdir(parents=True, exist_ok=True)
    with lock(work, busy_message or f"Another process is writing {out}. Wait for it, and run again."):
        try:
            _remove_links(work) if resumable else empty_folder(work)
            yield work
            for path in (*work.rglob("*"), work):
                _sync(path)
            if merge and target.exists():
                merge(work, target)
            else:
                work.rename(target)
                _sync(target.parent)
        except BaseException:
            if not resumable:
                shutil.rmtree(work, ignore_errors=True)
            raise


def work_folder(out: Path, suffix: str = PARTIAL) -> Path:
    """Where `out` is built: beside it or, if it exists (and may be a mount point), inside it."""
    out = out.resolve()
    beside = out.with_name(f".{out.name}{suffix}")
    return out / suffix if out.is_dir() and not beside.is_dir() else beside


def commit(work: Path, out: Path) -> None:
    """The point of no return: from here on, `finish_commit` moves the work folder's files into `out`."""
    work.rename(out / _COMMITTED)
    _sync(out)


def finish_commit(out: Path, plan: Callable[[Path], tuple[Sequence[str], Sequence[str]]]) -> None:
    """Move committed files into `out`, if any are waiting. It can be interrupted and called again.

    Given the committed folder, `plan` names the files to delete from `out`, and those to move in, in order.
    """
    committed = out / _COMMITTED
    if not committed.is_dir():
        return
    refuse_links(out, [_COMMITTED])
    with lock(out):
        stale, arriving = plan(committed)
        folders = {Path(name).parent for name in arriving}
        refuse_links(out, [*folders, *(_COMMITTED / folder for folder in folders)])
        for name in stale:
            if not _first_link(out, Path(name).parent):
                (out / name).unlink(missing_ok=True)
        for name in arriving:
            if (committed / name).exists():
                (out / name).parent.mkdir(parents=True, exist_ok=True)
                (committed / name).replace(out / name)
        _sync(out)
        if not any(entry.is_file() for entry in committed.rglob("*")):
            shutil.rmtree(committed, ignore_errors=True)


def swap_entries(work: Path, out: Path, leaving: Sequence[str], arriving: Sequence[str]) -> None:
    """Move `leaving` from `out` into the work folder, then `arriving` the other way. A failure undoes both."""
    (work / _REPLACED).mkdir()
    moves = [(out / name, work / _REPLACED / name) for name in leaving]
    moves += [(work / name, out / name) for name in arriving]
    try:
        for origin, target in moves:
            origin.rename(target)
    except BaseException:
        for origin, target in reversed(moves):
            if target.exists() and not origin.exists():
                target.rename(origin)
        raise
    _sync(out)


@contextmanager
def lock(path: Path, busy_message: str | None = None) -> Iterator[None]:
    """Lock a folder, or a lock file that is made if missing. The lock ends with the process.

    If another process holds it, raise `busy_message` or, with none, wait. A folder's lock leaves no file behind,
    but is best effort. Processes that are meant to run at once need a lock file, which works on NFS too.
    """
    with ExitStack() as held:
        try:
            if path.is_dir():
                descriptor = os.open(path, os.O_RDONLY)
                held.callback(os.close, descriptor)
                _lock_folder(descriptor, wait=not busy_message)
            else:
                held.enter_context(FileLock(path, timeout=0 if busy_message else -1))
        except (BlockingIOError, Timeout):
            raise UserError(busy_message) from None
        yield


def _lock_folder(descriptor: int, wait: bool) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        raise
    except OSError:
        pass  # Some network file systems cannot lock a folder.


def copy_file(origin: Path, target: Path) -> None:
    """`shutil.copyfile` would blame a full disk on the file that it reads."""
    with origin.open("rb") as source, target.open("wb") as copy:
        shutil.copyfileobj(source, copy)


def empty_folder(folder: Path, keep: Container[str] = ()) -> None:
    """Delete what a folder holds. The folder itself stays, and with it any lock on it."""
    for entry in folder.iterdir():
        if entry.name not in keep:
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()


def refuse_links(folder: Path, names: Iterable[str | Path]) -> None:
    """Refuse a folder in which one of these paths, which are about to be written, is or passes through a link."""
    for name in names:
        if link := _first_link(folder, Path(name)):
            raise UserError(
                f"{link} is a symbolic link, and writing through it could change files outside {folder}. "
                "Remove the link, or replace it with a copy of what it points to."
            )


def _first_link(folder: Path, relative: Path) -> Path | None:
    paths = (folder / part for part in (*reversed(relative.parents), relative) if part.parts)
    return next((path for path in paths if path.is_symlink()), None)


def _remove_links(folder: Path) -> None:
    """We make none in a work folder. Writing to one, hard or symbolic, would change a file elsewhere."""
    for entry in folder.iterdir():
        if entry.is_symlink() or (entry.is_file() and entry.stat().st_nlink > 1):
            entry.unlink()
        elif entry.is_dir():
            _remove_links(entry)


def _sync(path: Path) -> None:
    """Flush a file's bytes, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
