"""Atomic files, folders and locks, and recovery from what format version 1's first release left behind."""

import shutil
from pathlib import Path

import pytest

from loftshard.base.atomic import atomic_file, atomic_folder, lock
from loftshard.base.errors import UserError
from loftshard.format.manifest import MANIFEST_NAME, read_manifest
from loftshard.format.reader import ModelFolder
from loftshard.format.writer import write_shards

SHARDS = Path(__file__).parents[1] / "golden" / "v1" / "shards"


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def test_a_file_is_replaced_only_on_success(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_file(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"file": b"old"}
    with atomic_file(path) as temporary:
        temporary.write_text("new")
        assert path.read_text() == "old"
    assert contents(tmp_path) == {"file": b"new"}


@pytest.mark.parametrize("resumable", [False, True])
def test_only_a_resumable_folder_keeps_the_work_of_a_failed_attempt(resumable, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(KeyboardInterrupt), atomic_folder(out, resumable=resumable) as work:
        (work / "first").write_text("1")
        raise KeyboardInterrupt
    assert [entry.name for entry in tmp_path.iterdir()] == [".out.partial"] * resumable
    with atomic_folder(out, resumable=resumable) as work:
        (work / "second").write_text("2")
    assert contents(tmp_path).keys() == {"out", "out/second", *["out/first"] * resumable}


@pytest.mark.parametrize("name", [".", "entry.lock"])
def test_a_lock_has_one_holder_at_a_time(name, tmp_path):
    with lock(tmp_path / name), pytest.raises(UserError, match="busy"), lock(tmp_path / name, "busy"):
        pass
    with lock(tmp_path / name, "busy"):
        pass


def test_a_commit_that_was_cut_at_any_file_is_finished_by_the_next_reader(tmp_path):
    """The layout is spelled out here, since killed runs of released versions have left it on users' disks."""
    old = tmp_path / "old"
    old.mkdir()
    write_shards(ModelFolder(SHARDS), old, 3, lambda _: None)
    names = [*read_manifest(SHARDS).file_by_name, MANIFEST_NAME]
    for moved in range(len(names) + 1):
        out = shutil.copytree(old, tmp_path / str(moved))
        shutil.copytree(SHARDS, out / ".complete")
        for stale in out.glob("rank-*") if moved else ():
            stale.unlink()
        for name in names[:moved]:
            (out / ".complete" / name).replace(out / name)
        assert ModelFolder(out).world_size == 2
        assert contents(out) == contents(SHARDS)
