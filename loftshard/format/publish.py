"""Where `prep` may write, and what its output replaces.

The destination may hold other things (`out/` holds `out/loftq/`), so only the files that its old manifest
lists are replaced. The new manifest arrives last, and whoever next opens the folder finishes an interrupted move.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from loftshard.base.atomic import PARTIAL, atomic_folder, commit, empty_folder, finish_commit, refuse_links
from loftshard.base.console import size_text
from loftshard.base.errors import FormatError, UserError
from loftshard.format.manifest import MANIFEST_NAME, SHARDS, STAGE_ONE, Manifest, read_manifest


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
    others = sorted(entry for entry in out.iterdir() if not entry.name.endswith(PARTIAL))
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


@contextmanager
def building(out: Path, kind: str, resumable: bool = False) -> Iterator[Path]:
    """Yield a work folder, and on success publish the files that its manifest lists.

    A resumable build finds what an interrupted one left. Its other files are scratch, removed at the end.
    """
    check_destination(out, kind)
    busy = f"Another `prep` is writing {out}. Wait for it, or choose another --out."
    with atomic_folder(out, merge=_commit, busy_message=busy, resumable=resumable) as work:
        yield work
        names = {*read_manifest(work).file_by_name, MANIFEST_NAME}
        check_destination(out, kind)
        refuse_links(out, {Path(name).parent for name in names})
        old = _our_manifest(out)
        for name in sorted(names - {*old.file_by_name, MANIFEST_NAME} if old else names):
            if (out / name).exists():
                raise _not_ours(out, name)
        empty_folder(work, keep={Path(name).parts[0] for name in names})


def finish_publishing(out: Path) -> None:
    """Move a committed output's files into place, if any are waiting."""

    def plan(committed: Path) -> tuple[list[str], list[str]]:
        if not (committed / MANIFEST_NAME).is_file():  # It moves last, so all has moved.
            return [], []
        new, old = read_manifest(committed).file_by_name, _our_manifest(out)
        stale = [name for name in old.file_by_name if name not in new] if old else []
        return stale, [*new, MANIFEST_NAME]

    finish_commit(out, plan)


def _commit(work: Path, out: Path) -> None:
    commit(work, out)
    finish_publishing(out)


def _our_manifest(folder: Path) -> Manifest | None:
    with suppress(FormatError, OSError):
        return read_manifest(folder)
    return None


def _not_ours(out: Path, example: str) -> UserError:
    return UserError(
        f"{out} holds files that this command did not write, such as {example}, so it is left as it is. "
        "Choose a new or empty folder for --out."
    )
