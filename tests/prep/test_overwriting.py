"""`prep` replaces only what the same job made, since a run works only on the weights that it was trained on."""

import json
import shutil
from pathlib import Path

import pytest

from loftshard.base.errors import UserError
from loftshard.base.overwriting import check_file
from loftshard.format.manifest import read_manifest
from loftshard.format.reader import ModelFolder
from loftshard.hf.source import SourceModel
from loftshard.quantize import driver, layers
from loftshard.run.adapter import TrainedWeights
from loftshard.run.folder import Run
from prep.commands.run import run_pipeline
from tests.support.models import save_tiny_model

GOLDEN = Path(__file__).parents[1] / "golden" / "v2"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    save_tiny_model(folder / "other", seed=1)
    run(save_tiny_model(folder / "source"), folder / "out")
    return folder


@pytest.fixture
def out(made, tmp_path):
    return shutil.copytree(made / "out", tmp_path / "out")


def run(source, out, **values):
    return run_pipeline("plain", {"model": str(source), "rank": 4, **values}, 1, out)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("left", ["both", "stage one", "shards"])
@pytest.mark.parametrize(
    ("model", "values", "difference"),
    [("other", {}, "from other weights"), ("source", {"bits": 3}, "with --bits 4")],
)
def test_another_job_is_refused_before_any_work(made, out, left, model, values, difference, monkeypatch):
    if left == "shards":
        shutil.rmtree(out / "loftq")
    for path in filter(Path.is_file, list(out.iterdir())) if left == "stage one" else ():
        path.unlink()
    before = contents(out)
    with monkeypatch.context() as patch, pytest.raises(UserError, match=f"{difference}.*--overwrite"):
        patch.delattr(driver, "quantize_layers")
        if values:  # That shows with no weights, which may be a long download.
            patch.delattr(SourceModel, "checkpoint")
        run(made / model, out, **values)
    assert contents(out) == before
    run(made / model, out, overwrite=True, **values)
    assert (
        read_manifest(out).model_id
        == read_manifest(out / "loftq").model_id
        != read_manifest(made / "out").model_id
    )


def test_the_same_model_under_another_path_is_the_same_job(made, out, tmp_path, capsys):
    run(shutil.copytree(made / "source", tmp_path / "copy"), out)
    assert "so it is kept" in capsys.readouterr().err
    shutil.rmtree(out / "loftq")
    assert contents(run(made / "source", out)) == contents(made / "out")


def test_sound_weights_are_kept_where_the_same_job_gives_other_bytes(made, out, monkeypatch):
    (out / "loftq" / "report.html").unlink()
    before, as_batch = contents(out), layers.as_batch
    monkeypatch.setattr(layers, "as_batch", lambda *given: as_batch(*given) * 1.001)  # as other hardware may
    with pytest.raises(UserError, match="another quantized model"):
        run(made / "source", out)
    assert before.items() <= contents(out).items()


def test_shards_that_the_first_release_set_aside_open_and_are_pointed_to(out):
    model_id = json.loads((GOLDEN / "shards" / "manifest.json").read_text())["model_id"]
    kept = shutil.copytree(GOLDEN / "shards", out / f"replaced-{model_id[:8]}")
    with pytest.raises(UserError, match=f"give --shards {kept}"):
        TrainedWeights(ModelFolder(out), Run(GOLDEN / "run"))
    assert TrainedWeights(ModelFolder(kept), Run(GOLDEN / "run")).trained


def test_a_file_is_replaced_only_if_it_is_the_jobs_own_and_no_input(tmp_path):
    (tmp_path / "set").mkdir()
    (data := tmp_path / "set" / "data.jsonl").write_text("rows")
    (link := tmp_path / "link").symlink_to(data)
    for out, inputs in ((data, [data]), (data, [tmp_path / "set"]), (link, [data])):
        with pytest.raises(UserError, match="is an input"):
            check_file(out, inputs, lambda _: True)
    with pytest.raises(UserError, match="did not write"):
        check_file(data, [], lambda _: False)
    check_file(data, [tmp_path / "absent"], lambda _: True)
    check_file(tmp_path / "new", [data], lambda _: False)
