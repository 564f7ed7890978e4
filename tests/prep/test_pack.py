"""`prep pack`, `verify` and `inspect`, through the command line."""

import json
import resource
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from loftshard.format.reader import ModelFolder
from prep.cli import main
from tests.support.damage import DAMAGE, RANK_FILE
from tests.support.shards import make_shards, reshard


def prep(*arguments):
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    return result.exit_code, result.output


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pack")
    make_shards(folder, world_size=2)
    make_shards(folder / "other", world_size=2, model_details={"seed": 1})
    return folder


def test_each_rank_file_holds_its_zero_padded_slice_of_each_parameter(made, tmp_path):
    whole = {
        name: t for path in (made / "loftq").glob("*.safetensors") for name, t in load_file(path).items()
    }
    files = [load_file(path) for path in sorted(reshard(made / "loftq", 3, tmp_path / "out").glob("rank-*"))]
    assert len(files) == 3
    assert all(file.keys() == whole.keys() for file in files)
    assert (files[0]["model.layers.0.packed"].dtype, files[0]["model.layers.0.lora"].dtype) == (
        torch.bfloat16,
        torch.float32,
    )
    for name, tensor in whole.items():
        assert {len(file[name]) for file in files} == {-(-tensor.numel() // 3)}
        joined, raw = (
            torch.cat([file[name] for file in files]).view(torch.uint8),
            tensor.flatten().view(torch.uint8),
        )
        assert torch.equal(joined[: len(raw)], raw)
        assert not joined[len(raw) :].any()


@pytest.mark.parametrize("between", [1, 3, 97])
def test_resharding_there_and_back_in_place_gives_the_same_bytes(made, tmp_path, between):
    out = shutil.copytree(made / "shards", tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    assert prep("pack", "--from", out, "--world-size", between, "--out", out)[0] == 0
    assert len(list(out.glob("rank-*"))) == between
    assert prep("pack", "--from", out, "--world-size", 2, "--out", out)[0] == 0
    assert contents(out) == {**contents(made / "shards"), "notes.txt": b"mine"}


def test_there_may_be_more_rank_files_than_may_be_open(made, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        reshard(reshard(made / "loftq", 300, tmp_path / "many"), 2, tmp_path / "back")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert contents(tmp_path / "back") == contents(made / "shards")


def test_shards_go_beside_their_stage_one_folder(made, tmp_path, monkeypatch):
    shutil.copytree(made / "loftq", tmp_path / "out" / "loftq")
    monkeypatch.chdir(tmp_path)
    assert prep("pack", "--world-size", 2)[0] == 0
    assert prep("verify", "out")[0] == prep("verify", "out/loftq")[0] == 0


@pytest.mark.parametrize("name", ["thesis.txt", "config.json", "manifest.json"])
def test_a_folder_that_is_not_ours_is_left_as_it_is(made, tmp_path, name):
    (tmp_path / name).write_text("{}")
    status, output = prep("pack", "--from", made / "loftq", "--out", tmp_path)
    assert status and name in output and "--out" in output
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_packing_over_the_stage_one_folder_is_refused(made):
    status, output = prep("pack", "--from", made / "loftq", "--out", made / "loftq")
    assert status and "stage-one" in output


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_rank_file_is_named_and_is_never_resharded(made, tmp_path, damage):
    out = shutil.copytree(made / "shards", tmp_path / "out")
    words = DAMAGE[damage](out / RANK_FILE, made / "other" / "shards")
    for command in (["verify", out], ["pack", "--from", out, "--world-size", 3, "--out", tmp_path / "new"]):
        status, output = prep(*command)
        assert status and RANK_FILE in output and words in output
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"format_version": 2', '"format_version": 9', "Upgrade loftshard"),
        ('"lora_scale": 2.0', '"lora_scale": 1.0', "damaged"),
        ('"world_size": 2', '"world_size": 3', "damaged"),
        ('"name": "config.json"', '"name": "../config.json"', "outside the folder"),
        ('"layers"', "", "not valid JSON"),
    ],
)
def test_a_changed_manifest_is_refused(made, tmp_path, old, new, words):
    path = shutil.copytree(made / "shards", tmp_path / "out") / "manifest.json"
    path.write_text(path.read_text().replace(old, new))
    status, output = prep("inspect", path.parent)
    assert status and words in output


@pytest.mark.parametrize("moves_allowed", range(7))
def test_replacing_shards_gives_the_old_or_the_new_whenever_it_is_cut(
    made, tmp_path, monkeypatch, moves_allowed
):
    out, moves = shutil.copytree(made / "shards", tmp_path / "out"), iter(range(moves_allowed))

    def until_cut(move):
        def cut(*arguments):
            if next(moves, None) is None:
                raise KeyboardInterrupt
            return move(*arguments)

        return cut

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", until_cut(Path.rename))
        patch.setattr(Path, "replace", until_cut(Path.replace))
        reshard(made / "other" / "loftq", 2, out, overwrite=True)
    assert prep("verify", out)[0] == 0
    assert contents(out) == contents(made / "other" / "shards" if moves_allowed else made / "shards")


def test_another_models_shards_are_replaced_only_when_asked(made, tmp_path):
    out = shutil.copytree(made / "shards", tmp_path / "out")
    command = ["pack", "--from", made / "other" / "loftq", "--world-size", 2, "--out", out]
    status, output = prep(*command)
    assert status and "another quantized model" in output and "--overwrite" in output
    assert contents(out) == contents(made / "shards")
    assert prep(*command, "--overwrite")[0] == 0
    assert contents(out) == contents(made / "other" / "shards")


def test_a_killed_attempts_files_count_as_free_space(made, tmp_path, monkeypatch):
    shutil.copytree(made / "shards", tmp_path / ".out.partial")
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10_000))
    assert contents(reshard(made / "loftq", 2, tmp_path / "out")) == contents(made / "shards")


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(made, monkeypatch):
    monkeypatch.setenv("HOME", str(made))
    assert prep("verify", "~/shards")[0] == prep("inspect", "~/shards")[0] == 0


@pytest.mark.parametrize(
    ("name", "change"),
    [("config.json", {"rms_norm_eps": 0.1}), ("tokenizer_config.json", {"chat_template": "{{ messages }}"})],
)
def test_the_same_weights_under_another_config_or_tokenizer_are_another_model(made, tmp_path, name, change):
    source = shutil.copytree(made / "source", tmp_path / "source")
    (source / name).write_text(json.dumps(json.loads((source / name).read_text()) | change))
    settings = ["--rank", "4", "--alpha", "8", "--calibration", "none"]
    assert prep("loftq", "--model", source, *settings, "--out", tmp_path / "loftq")[0] == 0
    ours, other = (ModelFolder(folder / "loftq").manifest for folder in (made, tmp_path))
    assert ours.parameters == other.parameters and ours.model_id != other.model_id


def test_inspect_counts_what_the_source_has(made):
    source = load_file(made / "source" / "model.safetensors")
    facts = json.loads(prep("inspect", made / "shards", "--json")[1])
    assert facts["matrix_weights"] == sum(
        tensor.numel() for name, tensor in source.items() if "_proj" in name
    )
    assert facts["matrix_weights"] + facts["other_parameters"] == sum(
        tensor.numel() for tensor in source.values()
    )
    assert (facts["world_size"], facts["model_id"]) == (2, ModelFolder(made / "loftq").manifest.model_id)
    assert "14 at 4 bits, rank 4" in prep("inspect", made / "loftq")[1]
