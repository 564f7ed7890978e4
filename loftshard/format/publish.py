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
from loftshard.base.overwriting import foreign_files, other_job
from loftshard.format.manifest import MANIFEST_NAME, SHARDS, STAGE_ONE, Manifest, read_manifest


def check_destination(out: Path, kind: str) -> Manifest | None:
    """Refuse a destination that holds anything but our own output of this kind. Returns that output's manifest."""
    finish_publishing(out)
    if not out.exists():
        return None
    if not out.is_dir():
        raise UserError(f"{out} is a file. Choose a folder for --out.")
    old = _our_manifest(out)
    if old and old.kind != kind:
        raise UserError(f"{out} holds our {old.kind} output, which this would destroy. Choose another --out.")
    others = sorted(entry for entry in out.iterdir() if not entry.name.endswith(PARTIAL))
    beside_stage_one = kind == SHARDS and any((m := _our_manifest(e)) and m.kind == STAGE_ONE for e in others)
    if others and not old and (not beside_stage_one or (out / MANIFEST_NAME).exists()):
        raise foreign_files(out, others[0].name)
    return old


def other_model(out: Path, old: Manifest, difference: str = "") -> UserError:
    held = f"another quantized model ({old.source.name}{difference and f', {difference}'})"
    return other_job(out, f"{held}, which every run that was trained on it needs")


def check_disk_space(out: Path, needed_bytes: int, work: Path) -> None:
    """What a stopped attempt left in its `work` folder is either reused or deleted, so it counts as free."""
    nearest = next(folder for folder in (out.resolve(), *out.resolve().parents) if folder.exists())
    left = [] if work.is_symlink() else [path.lstat().st_size for path in work.rglob("*") if path.is_file()]
    free = shutil.disk_usage(nearest).free + sum(left)
    if free < needed_bytes:
        raise UserError(
            f"{out} needs {size_text(needed_bytes)} of disk space and {size_text(free)} is free. "
            "Free some, or choose an --out on another disk."
        )


@contextmanager
def building(out: Path, kind: str, replaces: str | None = None, resumable: bool = False) -> Iterator[Path]:
    """Yield a work folder, and on success publish the files that its manifest lists.

    The only other model that this may replace is the one whose `model_id` is `replaces`.
    A resumable build finds what an interrupted one left. Its other files are scratch, removed at the end.
    """
    check_destination(out, kind)
    busy = f"Another `prep` is writing {out}. Wait for it, or choose another --out."
    with atomic_folder(out, merge=_commit, busy_message=busy, resumable=resumable) as work:
        yield work
        new, old = read_manifest(work), check_destination(out, kind)
        if old and old.model_id not in (new.model_id, replaces):
            raise other_model(out, old)
        names = {*new.file_by_name, MANIFEST_NAME}
        refuse_links(out, {Path(name).parent for name in names})
        for name in sorted(names - {*old.file_by_name, MANIFEST_NAME} if old else names):
            if (out / name).exists():
                raise foreign_files(out, name)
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
