"""Whatever links a downloaded folder holds, no command writes or deletes outside it."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from loftshard.base.atomic import atomic_file, atomic_folder
from loftshard.base.errors import UserError
from loftshard.format.reader import ModelFolder
from prep.commands.pack import run_pack
from prep.settings import PackSettings
from train.run.folder import RunFolder
from train.settings import TrainSettings

SHARDS = Path(__file__).parents[1] / "golden" / "v1" / "shards"


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def outside(tmp_path):
    """A folder of the user's, which each test must leave as it is."""
    folder = shutil.copytree(SHARDS, tmp_path / "outside")
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    yield folder
    assert contents(folder) == before


def write_manifest_with(folder, *names):
    manifest = json.loads((SHARDS / "manifest.json").read_text())
    manifest["files"] += [{"name": name, "role": "report", "size": 0, "sha256": ""} for name in names]
    folder.mkdir(exist_ok=True)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def commit_that_writes_through_a_link(out, outside):
    (out / "up").symlink_to(outside)
    write_manifest_with(out / ".complete", "up/notes.txt")
    (out / ".complete/up").mkdir()
    (out / ".complete/up/notes.txt").write_text("changed")


def commit_that_takes_through_a_link(out, outside):
    write_manifest_with(out / ".complete", "up/notes.txt")
    (out / ".complete/up").symlink_to(outside)


def commit_that_is_a_link(out, outside):
    (out / ".complete").symlink_to(outside)


def stale_file_behind_a_link(out, outside):
    (out / "up").symlink_to(outside)
    write_manifest_with(out, "up/notes.txt")
    write_manifest_with(out / ".complete")


def work_folder_that_is_a_link(out, outside):
    (out / ".partial").symlink_to(outside)


def work_folder_beside_that_is_a_link(out, outside):
    out.with_name(".out.partial").symlink_to(outside)


def link_in_the_work_folder(out, outside):
    (out / ".partial").mkdir()
    (out / ".partial/up").symlink_to(outside)


def files_that_are_links(out, outside):
    for name in ("config.json", "rank-00000-of-00002.safetensors"):
        (out / name).unlink()
        (out / name).symlink_to(outside / name)


REFUSED = [commit_that_writes_through_a_link, commit_that_takes_through_a_link, commit_that_is_a_link]
HARMLESS = [
    stale_file_behind_a_link,
    work_folder_that_is_a_link,
    work_folder_beside_that_is_a_link,
    link_in_the_work_folder,
    files_that_are_links,
]


@pytest.mark.parametrize("plant", REFUSED + HARMLESS)
def test_opening_and_packing_over_a_folder_stay_inside_it(plant, outside, tmp_path):
    out = shutil.copytree(SHARDS, tmp_path / "out")
    plant(out, outside)
    for command in (
        lambda: ModelFolder(out),
        lambda: run_pack(PackSettings(from_=SHARDS, world_size=3, out=out)),
    ):
        with pytest.raises(UserError, match="symbolic link") if plant in REFUSED else nullcontext():
            command()
    if plant in HARMLESS:
        assert ModelFolder(out).world_size == 3 and not any(ModelFolder(out).faults())


def test_links_in_work_that_is_resumed_are_not_written_through(outside, tmp_path):
    work = tmp_path / ".out.partial"
    (work / "trial").mkdir(parents=True)
    (work / "finished").write_text("kept")
    (work / "trial/soft").symlink_to(outside / "notes.txt")
    (work / "hard").hardlink_to(outside / "notes.txt")
    (work / ".file.partial").symlink_to(outside / "new.txt")
    with atomic_folder(tmp_path / "out", resumable=True):
        for name in ("trial/soft", "hard", ".file.partial"):
            (work / name).write_text("changed")
    assert (tmp_path / "out/finished").read_text() == "kept"


def test_a_link_at_a_temporary_files_name_is_not_written_through(outside, tmp_path):
    (tmp_path / ".file.partial").symlink_to(outside / "notes.txt")
    with atomic_file(tmp_path / "file") as temporary:
        temporary.write_text("new")
    assert (tmp_path / "file").read_text() == "new"


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, "") for name in ("checkpoints", "tensorboard")),
        *((name, "new") for name in ("eval.jsonl", "answers-a-step-1.jsonl")),
        *(
            (name, "notes.txt")
            for name in ("chat_template.jinja", "start.safetensors", "wandb.id", "checkpoints/a")
        ),
    ],
)
def test_a_run_with_a_link_that_training_would_follow_is_refused(name, target, outside, tmp_path):
    (run := tmp_path / "run").mkdir()
    (run / "settings.json").write_text('{"loftshard_run_version": 1}')
    (run / name).parent.mkdir(exist_ok=True)
    (run / name).symlink_to(outside / target)
    folder = RunFolder(run)
    for use in (
        folder.find_weights,
        lambda: folder.chat_template,
        lambda: folder.check_usable(TrainSettings(), ""),
    ):
        with pytest.raises(UserError, match=f"{name} is a symbolic link"):
            use()
