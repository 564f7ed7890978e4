import errno
import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub.serialization._base import parse_size_to_int
from transformers.utils.hub import convert_file_size_to_int

from loftshard.base import console
from loftshard.base.errors import UserError
from loftshard.base.options import Size, options_of
from loftshard.export import command, stream
from loftshard.export.destination import exporting
from loftshard.export.settings import ExportSettings
from loftshard.export.weights import TrainedModel
from loftshard.run.adapter import TrainedWeights


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@pytest.mark.parametrize("name", ["shards", "loftq", "run", "source", "."])
def test_a_folder_that_is_not_an_export_is_left_alone(name, family_run):
    trained = family_run("llama")
    before = contents(trained.folder)
    with pytest.raises(UserError, match="did not write"):
        trained.export(trained.folder / name)
    assert contents(trained.folder) == before


def test_an_export_to_which_the_user_added_a_file_is_left_alone(family_run, tmp_path):
    out = family_run("llama").export(tmp_path / "out", format="peft")
    (out / "base" / "model.gguf").write_text("mine")
    with pytest.raises(UserError, match=r"base/model\.gguf"):
        family_run("llama").export(out)
    with pytest.raises(UserError, match="is a file"):
        family_run("llama").export(out / "base" / "model.gguf")


def export_stub(out, text):
    with exporting(out, {}, None) as work:
        (work / "base").mkdir()
        for name in ("adapter_config.json", "README.md", "base/model.safetensors"):
            (work / name).write_text(text)
    return out


@pytest.mark.parametrize(
    ("name", "hint"),
    [("README.md", ""), ("base/model.safetensors", ""), ("adapter_config.json", ".*new path for the base")],
)
def test_a_file_that_changed_since_the_export_is_not_replaced(name, hint, tmp_path):
    out = export_stub(tmp_path / "out", "old")
    (out / name).write_text("own")
    before = contents(tmp_path)
    with pytest.raises(UserError, match=f"changed since it was exported: {name}{hint}"):
        export_stub(out, "new")
    assert contents(tmp_path) == before
    (out / name).unlink()
    assert (export_stub(out, "new") / name).read_text() == "new"


def test_a_file_that_changes_during_the_export_is_not_replaced(tmp_path):
    out = export_stub(tmp_path / "out", "old")
    with pytest.raises(UserError, match=r"README\.md"), exporting(out, {}, None):
        (out / "README.md").write_text("edited")
    assert (out / "README.md").read_text() == "edited"


def test_a_copy_of_an_export_is_still_an_export(tmp_path):
    copy = shutil.copytree(export_stub(tmp_path / "out", "old"), tmp_path / "copy", copy_function=shutil.copy)
    assert contents(export_stub(copy, "new")) == contents(export_stub(tmp_path / "fresh", "new"))


@pytest.mark.parametrize("last_move", range(6))
def test_a_replacement_that_was_killed_can_be_repeated(last_move, tmp_path, monkeypatch):
    out, rename, moves = export_stub(tmp_path / "out", "old"), Path.rename, iter(range(100))

    def photographed(path, target):
        rename(path, target)
        if next(moves) == last_move:
            shutil.copytree(out, tmp_path / "killed")

    monkeypatch.setattr(Path, "rename", photographed)
    export_stub(out, "new")
    assert (tmp_path / "killed").is_dir()
    assert contents(export_stub(tmp_path / "killed", "new")) == contents(out)


def test_an_earlier_export_is_replaced_whole_even_as_the_working_directory(family_run, tmp_path, monkeypatch):
    trained = family_run("llama")
    fresh = trained.export(tmp_path / "new" / "fresh")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    trained.export(".", format="peft")
    trained.export(".", max_shard_size="50KB", overwrite=True)
    trained.export(".")
    assert contents(Path(".")) == contents(fresh)


@pytest.mark.parametrize("earlier", [False, True])
def test_a_disk_that_fills_leaves_everything_as_it_was(earlier, family_run, tmp_path, monkeypatch):
    trained = family_run("llama")
    if earlier:
        trained.export(tmp_path / "out", run=None)
    before = contents(tmp_path)

    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(stream, "tensor_bytes", fail)
    with pytest.raises(UserError, match="Free some disk space"):
        trained.export(tmp_path / "out", overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("failing_move", range(4))
def test_an_interrupted_replacement_is_undone(failing_move, tmp_path, monkeypatch):
    def write(text):
        with exporting(tmp_path, {}, None) as work:
            (work / "config.json").write_text(text)
            (work / "model.safetensors").write_text(text)

    write("old")
    before, rename, moves = contents(tmp_path), Path.rename, iter(range(100))

    def interrupted(path, target):
        if next(moves) == failing_move:
            assert failing_move == 0 or not (tmp_path / "config.json").exists()
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write("new")
    assert contents(tmp_path) == before


def test_a_killed_exports_leftovers_are_cleared_and_a_live_one_is_not_disturbed(tmp_path):
    (tmp_path / ".out.exporting" / "base").mkdir(parents=True)
    with exporting(tmp_path / "out", {}, None) as work:
        (work / "config.json").write_text("{}")
        with pytest.raises(UserError, match="Another export"), exporting(tmp_path / "out", {}, None):
            pass
    assert contents(tmp_path).keys() == {"out", "out/config.json", "out/loftshard-export.json"}


def test_disk_space_is_checked_before_anything_is_written(family_run, tmp_path, monkeypatch):
    trained = family_run("llama")
    needed = (trained.export(tmp_path / "fits") / "model.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed - 1))
    with pytest.raises(UserError, match="of disk space"):
        trained.export(tmp_path / "out")
    assert [entry.name for entry in tmp_path.iterdir()] == ["fits"]


def test_a_run_from_another_base_is_refused(family_run, tmp_path):
    with pytest.raises(UserError, match="another base model"):
        family_run("llama").export(tmp_path / "out", run=family_run("mistral").run)


@pytest.mark.parametrize("name", ["rank-00001-of-00002.safetensors", "tokenizer.json"])
def test_a_damaged_file_is_refused_by_name(name, family_run, tmp_path):
    shards = shutil.copytree(family_run("llama").shards.path, tmp_path / "shards")
    data = bytearray((shards / name).read_bytes())
    data[len(data) // 2] ^= 1
    (shards / name).write_bytes(data)
    with pytest.raises(UserError, match=name):
        family_run("llama").export(tmp_path / "out", shards=shards, run=None)
    assert [entry.name for entry in tmp_path.iterdir()] == ["shards"]


@pytest.mark.parametrize("format", ["merged", "peft"])
def test_a_diverged_run_is_refused(format, train, tmp_path):
    trained = train()
    trained.values["model.layers.1.lora"][5] = float("nan")
    trained.save()
    with pytest.raises(UserError, match=r"NaN.*layers\.1"):
        trained.export(tmp_path / "out", format=format)
    assert not (tmp_path / "out").exists()


def test_a_run_that_is_saved_again_meanwhile_is_not_mixed(train, tmp_path, monkeypatch):
    trained, model_card = train(), command.model_card
    monkeypatch.setattr(command, "model_card", lambda plan: trained.save() or model_card(plan))
    with pytest.raises(UserError, match="saved again"):
        trained.export(tmp_path / "out")


@pytest.mark.parametrize("format", ["merged", "peft"])
def test_no_more_than_one_layer_and_one_output_tensor_are_alive(format, train, tmp_path, monkeypatch):
    trained = train(model_details={"num_hidden_layers": 4})
    most = {}

    def watch(owner):
        read, seen = owner.read, []

        def watched(*details):
            tensor = read(*details)
            seen.append(weakref.ref(tensor))
            most[owner] = max(most.get(owner, 0), sum(each() is not None for each in seen))
            return tensor

        monkeypatch.setattr(owner, "read", watched)

    watch(TrainedWeights)
    watch(TrainedModel)
    trained.export(tmp_path / "out", format=format)
    assert most[TrainedModel] == 1
    assert most[TrainedWeights] <= 3  # a layer's packed and lora, and a norm


def test_sizes_are_read_as_transformers_reads_them():
    def ours(text):
        return ExportSettings(out="x", max_shard_size=text).max_shard_size

    for text in ("5GB", "200MB", "50KB", "3GiB", "500MiB", "7kib"):
        assert ours(text) == convert_file_size_to_int(text)
    for text in (
        "1.5 GB",
        "200mb",
        "2TB",
    ):  # `save_pretrained` hands its size to the hub, which reads these too
        assert ours(text) == parse_size_to_int(text)
    assert ours("1.5 GiB") == 3 * 2**29


def test_only_a_unit_with_a_b_and_no_i_is_decimal():
    assert {Size.parse(text) for text in ("24", "24g", "24 GiB", "24576M")} == {24 * 2**30}
    assert {Size.parse(text) for text in ("24GB", "24000 mb")} == {24 * 10**9}


def test_every_choice_of_format_has_a_class():
    (option,) = (option for option in options_of(ExportSettings) if option.name == "format")
    assert set(option.choices) == {format for format, _ in command.FORMATS}


@pytest.mark.parametrize("format", ["merged", "peft"])
def test_a_log_gets_the_rate_and_the_time_left(format, family_run, tmp_path, monkeypatch, capsys):
    trained = family_run("llama")
    capsys.readouterr()
    monkeypatch.setattr(console, "_LOG_INTERVAL_SECONDS", 0)
    trained.export(tmp_path / "out", format=format)
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Exporting:")]
    assert "B/s" in lines[1] and " left" in lines[1]
    assert "(100%)" in lines[-1]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"out": None}, "needs --out"),
        ({"format": "awq"}, "merged, peft, bnb"),
        ({"max_shard_size": "5000000000"}, "must be a size"),
        ({"max_shard_size": "0GB"}, "must be a size"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(UserError, match=cause):
        ExportSettings(**{"out": "x", **settings})


def test_the_settings_import_nothing_heavy():
    check = "import sys, loftshard.export.settings; assert not {'torch', 'numpy'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", check], check=True)
