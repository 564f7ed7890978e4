"""An export replaces only the same job's, and never its own source."""

import json
import shutil

import pytest

from loftshard.base.errors import UserError
from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from loftshard.format.checksummed import writing_checksummed
from loftshard.format.safetensors_io import TensorEntry
from loftshard.run.adapter import run_metadata
from loftshard.run.folder import ADAPTER_NAME, Run
from tests.support.stage_one import folder_bytes, prepare


def train_to(trained, step, seconds=1.0):
    """As `train` leaves a run at that step: its log, a checkpoint and the adapter."""
    rows = (json.dumps({"step": n, "loss": 1.0, "tokens_per_second": seconds}) for n in range(1, step + 1))
    (trained.run / "metrics.jsonl").write_text("\n".join(rows))
    checkpoint = Run(trained.run).checkpoint_path(step)
    checkpoint.parent.mkdir(exist_ok=True)
    entries = [TensorEntry(name, "F32", tuple(value.shape)) for name, value in trained.values.items()]
    for path in (checkpoint, trained.run / ADAPTER_NAME):
        with writing_checksummed(
            path, entries, run_metadata(trained.shards.manifest.model_id, step)
        ) as write:
            for value in trained.values.values():
                write(value * (1 + step * seconds / 100))
    return checkpoint


def test_only_what_the_run_can_make_again_is_replaced(train, family_run, tmp_path):
    trained, out = train(), tmp_path / "out"

    def refused(cause, job=trained, **settings):
        before = folder_bytes(out)
        with pytest.raises(UserError, match=f"{cause}.*--overwrite"):
            job.export(out, **settings)
        assert folder_bytes(out) == before

    train_to(trained, 2)
    first = folder_bytes(trained.export(out))
    assert folder_bytes(trained.export(out)) == first
    refused("has no --run", run=None)
    refused("another model", family_run("mistral"))
    refused("an export with --format merged --base quantized", format="peft")
    refused("an export with --format merged --base quantized", base="original")

    exported = train_to(trained, 4)
    assert folder_bytes(trained.export(out)) != first
    train_to(trained, 6)
    exported.unlink()
    refused("step 4 of this run, which the run has not kept")
    trained.export(out, overwrite=True)

    train_to(trained, 6, seconds=2.0)  # The run was deleted, and another was given its name.
    refused("another run")
    listing = json.loads((out / "loftshard-export.json").read_text())
    (out / "loftshard-export.json").write_text(json.dumps({"files": listing["files"]}))
    refused("does not say which run")


@pytest.mark.parametrize(("earlier", "inside"), [("merged", ""), ("peft", "base")])
def test_the_source_is_not_replaced_even_with_overwrite(earlier, inside, family_run, tmp_path):
    out = family_run("llama").export(tmp_path / "out", format=earlier)
    shards = prepare(out / inside, tmp_path / "again", calibration="none")
    before = folder_bytes(out / inside)
    for details in ({}, {"base": "quantized"}, {"format": "peft"}, {"format": "bnb"}):
        with pytest.raises(UserError, match="would overwrite the source model"):
            export(ExportSettings(shards, out=out, overwrite=True, **details))
    assert folder_bytes(out / inside) == before


def test_an_untrained_export_that_is_given_as_the_source_is_not_replaced(family_run, tmp_path):
    trained = family_run("llama")
    source = trained.export(tmp_path / "source", base="original", run=None)
    with pytest.raises(UserError, match="would overwrite the source model"):
        trained.export(source, base="original", model=str(source), overwrite=True)


def test_a_killed_exports_files_count_as_free_space(family_run, tmp_path, monkeypatch):
    trained = family_run("llama")
    expected = folder_bytes(trained.export(tmp_path / ".out.exporting"))
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=50_000))
    assert folder_bytes(trained.export(tmp_path / "out")) == expected
