"""A built wheel runs the main job on a real model, outside the checkout, beside the user's own train.py."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# The wheel holds every file of these folders, and no other.
PLACES = {"loftshard": "loftshard", "prep": "prep", "train": "train", "pipelines": "prep/pipelines"}


def call(*command, **details):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **details)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder that holds the installed wheel. It comes first on the path, and dependencies come from ours."""
    folder = tmp_path_factory.mktemp("install")
    junk = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "out", "runs", "tests")
    source = shutil.copytree(ROOT, folder / "source", ignore=junk)
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source)
    (wheel,) = folder.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name} == {
        f"{place}/{path.relative_to(source / origin).as_posix()}"
        for origin, place in PLACES.items()
        for path in (source / origin).rglob("*")
        if path.is_file()
    }
    call(
        sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", folder / "site", wheel
    )
    return folder / "site"


def test_the_wheel_prepares_and_trains_a_real_model(installed, tmp_path):
    (tmp_path / "train.py").write_text(
        "import loftshard, train\nprint(train.__file__, loftshard.prepare.__name__)"
    )
    details = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(installed)}}
    details["env"].pop("MODEL", None)
    assert (
        call(sys.executable, "train.py", **details).stdout
        == f"{installed / 'train' / '__init__.py'} prepare\n"
    )

    prep, train = installed / "bin" / "prep", installed / "bin" / "train"
    quickly = ("--rank", 4, "--calibration", "none", "--iters", 1)
    done = call(prep, "run", "default", *quickly, "--world-size", 2, **details)
    assert "SmolLM2-135M" in done.stderr.splitlines()[0] and done.stdout == "out\n"
    held_out = ("--eval-split", 0.1, "--eval-sequences", 6, "--micro-batch-size", 6)
    job = ("--steps", 2, "--seq-len", 48, "--batch-size", 8, "--lr", 1e-3, "--recompute", "none")
    done = call(train, "--shards", "out/", *job, *held_out, **details)
    assert "packaged sample" in done.stderr.splitlines()[0]
    assert "Traceback" not in done.stderr and "deepspeed" not in done.stderr.lower()
    first, last = (
        json.loads(line)["loss"] for line in (tmp_path / done.stdout.strip() / "eval.jsonl").open()
    )
    assert last < first < 4
