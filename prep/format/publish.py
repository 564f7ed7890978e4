"""Output appears whole or not at all, and only in a folder that is ours.

Files are written in a hidden work folder. A new output folder is that work folder, renamed. An existing
one may hold other things (`out/` holds `out/loftq/`), so there the work folder is renamed to `.complete`,
which is the moment of commitment, and its files then move up one by one, the manifest last. Whoever next
opens the folder finishes a move that was interrupted.
"""

import os
import shutil
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prep.console import size_text
from prep.errors import FormatError, UserError
from prep.format.manifest import MANIFEST_NAME, SHARDS, STAGE_ONE, Manifest, read_manifest

_PARTIAL, _COMPLETE = ".partial", ".complete"


def check_destination(out: Path, kind: str) -> None:
    """Refuse a destination that holds anything but our own output of this kind."""
    finish_publishing(out)
    if not out.exists():
        return
    if not out.is_dir():
        raise UserError(f"{out} is a file. Choose a folder for --out.")
    old = _our_manifest(out)
    if old and old.kind != kind:
        raise UserError(f"{out} holds our {old.kind} output, which this would destroy. Choose another --out.")
    others = sorted(entry for entry in out.iterdir() if not entry.name.endswith(_PARTIAL))
    beside_stage_one = kind == SHARDS and any((m := _our_manifest(e)) and m.kind == STAGE_ONE for e in others)
    if others and not old and (not beside_stage_one or (out / MANIFEST_NAME).exists()):
        raise _not_ours(out, others[0].name)


def check_disk_space(out: Path, needed_bytes: int) -> None:
    nearest = next(folder for folder in (out.resolve(), *out.resolve().parents) if folder.exists())
    free = shutil.disk_usage(nearest).free
    if free < needed_bytes:
        raise UserError(
            f"{out} needs {size_text(needed_bytes)} of disk space and {size_text(free)} is free. "
            "Free some, or choose an --out on another disk."
        )


def work_folder(out: Path) -> Path:
    """Where `out` is built: beside it or, if it exists (and may be a mount point), inside it."""
    out = out.resolve()
    beside = out.with_name(f".{out.name}{_PARTIAL}")
    return out / _PARTIAL if out.is_dir() and not beside.is_dir() else beside


@contextmanager
def building(out: Path, kind: str, resumable: bool = False) -> Iterator[Path]:
    """Yield a work folder, and on success publish the files that its manifest lists.

    A resumable build finds what an interrupted one left. Its other files are scratch, removed at the end.
    """
    check_destination(out, kind)
    work = work_folder(out)
    work.mkdir(parents=True, exist_ok=True)
    with exclusive(work, f"Another `prep` is writing {out}. Wait for it, or choose another --out."):
        try:
            if not resumable:
                empty_folder(work)
            yield work
            _publish(work, out.resolve(), kind)
        except BaseException:
            if not resumable:
                shutil.rmtree(work, ignore_errors=True)
            raise


@contextmanager
def exclusive(folder: Path, busy_message: str | None) -> Iterator[None]:
    """Lock a folder; the lock dies with the process. With no message for a busy one, wait for it."""
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (fcntl.LOCK_NB if busy_message else 0))
        except BlockingIOError:
            raise UserError(busy_message) from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        os.close(descriptor)


def sync(path: Path) -> None:
    """Put a file's bytes, or a folder's names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def finish_publishing(out: Path) -> None:
    """Move a committed output's files into place, if any are waiting."""
    complete = out / _COMPLETE
    if not complete.is_dir():
        return
    with exclusive(out, None):
        if (complete / MANIFEST_NAME).is_file():
            new = read_manifest(complete)
            old = _our_manifest(out)
            for name in old.file_by_name.keys() - new.file_by_name.keys() if old else ():
                (out / name).unlink(missing_ok=True)
            for name in (*new.file_by_name, MANIFEST_NAME):
                if (complete / name).exists():
                    (out / name).parent.mkdir(parents=True, exist_ok=True)
                    (complete / name).replace(out / name)
            sync(out)
        if not any(entry.is_file() for entry in complete.rglob("*")):
            shutil.rmtree(complete, ignore_errors=True)


def _publish(work: Path, out: Path, kind: str) -> None:
    names = {*read_manifest(work).file_by_name, MANIFEST_NAME}
    check_destination(out, kind)
    old = _our_manifest(out)
    for name in sorted(names - {*old.file_by_name, MANIFEST_NAME} if old else names):
        if (out / name).exists():
            raise _not_ours(out, name)
    empty_folder(work, keep={Path(name).parts[0] for name in names})
    for path in (*(work / name for name in names), work):
        sync(path)
    target = out / _COMPLETE if out.exists() else out
    work.rename(target)
    sync(target.parent)
    finish_publishing(out)


def empty_folder(folder: Path, keep: Container[str] = ()) -> None:
    """Delete what a folder holds. The folder itself stays, and with it any lock on it."""
    for entry in folder.iterdir():
        if entry.name not in keep:
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def _our_manifest(folder: Path) -> Manifest | None:
    with suppress(FormatError, OSError):
        return read_manifest(folder)
    return None


def _not_ours(out: Path, example: str) -> UserError:
    return UserError(
        f"{out} holds files that are not this command's own output, such as {example}, so it is left as it is. "
        "Choose a new or empty folder for --out."
    )
