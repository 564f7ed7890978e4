"""What is made to be shared names no local file, and takes in none through a link."""

import json
import shutil
from pathlib import Path

import pytest

from loftshard.base.errors import UserError
from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from loftshard.format.manifest import read_manifest
from loftshard.hf.hub import locate, weight_files
from tests.support.models import save_tiny_model
from tests.support.shards import reshard
from tests.support.stage_one import prepare, write_text_data

GOLDEN = Path(__file__).parents[1] / "golden" / "v2"


def files_that_hold(folder, *words):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.name for path in files if any(word.encode() in path.read_bytes() for word in words)}


def edit(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_only_an_adapters_config_names_a_local_folder(tmp_path):
    source = save_tiny_model(tmp_path / "secret-home" / "secret-model", hidden_size=64, intermediate_size=128)
    edit(source / "config.json", _name_or_path="/secret-older", attn_implementation="sdpa")
    edit(source / "tokenizer_config.json", name_or_path="/secret-older")
    data = str(Path(write_text_data(tmp_path)).rename(tmp_path / "secret-data.jsonl"))
    (template := tmp_path / "secret.jinja").write_text(
        "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    )
    settings = {"calibration": data, "calibration_tokens": 64}
    stage_one = prepare(source, tmp_path / "public" / "loftq", chat_template=str(template), **settings)
    shards = reshard(stage_one, 1, tmp_path / "public")
    for format, details in {
        "merged": {},
        "peft": {},
        "compressed-tensors": settings,
        "gguf": settings,
    }.items():
        export(ExportSettings(shards, format=format, out=shards / format, **details))
    assert files_that_hold(shards, "secret", str(tmp_path)) == {"adapter_config.json"}
    assert "attn_implementation" not in (shards / "merged" / "config.json").read_text()


def test_a_stored_folder_and_run_lose_their_paths_when_packed_or_exported(tmp_path):
    source = save_tiny_model(tmp_path / "secret-model")
    old = prepare(source, tmp_path / "old", calibration="none")
    manifest = json.loads((old / "manifest.json").read_text())
    del manifest["settings"]["source_path_hint"]
    manifest["settings"] |= {"model": "secret-model", "chat_template": "secret.jinja"}
    manifest["source"]["name"] = "secret-model"  # as it was typed
    edit(old / "manifest.json", **manifest)
    shards = reshard(old, 2, tmp_path / "public")
    assert read_manifest(shards).model_id == manifest["model_id"]
    for name, folder in (("from-old", old), ("from-new", shards)):
        export(ExportSettings(folder, out=shards / name))
    assert not files_that_hold(shards, "secret")

    out = export(ExportSettings(GOLDEN / "shards", GOLDEN / "run", base="quantized", out=tmp_path / "run"))
    assert not files_that_hold(out, "preferred", "chat.jinja", "`first`", "`shards`")
    assert "| lr | `0.003` |" in (out / "README.md").read_text()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    "name", ["tokenizer_notes.txt", "additional_chat_templates/a.jinja", "extra.safetensors"]
)
def test_a_link_out_of_a_models_folder_is_refused(llama, tmp_path, name):
    source = shutil.copytree(llama, tmp_path / "source")
    (private := tmp_path / Path(name).name).write_text("private")
    (source / name).parent.mkdir(exist_ok=True)
    (source / name).symlink_to(private)
    files = {"a": "model.safetensors", "b": "extra.safetensors"}
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with pytest.raises(UserError, match=f"{name} is a link to {private}"):
        weight_files(locate(str(source)))


def test_links_are_no_models_own_for_leading_where_a_decoy_does(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    (source / "model.safetensors").rename(source / "weights")
    (source / "model.safetensors.index.json").write_text('{"weight_map": {"a": "weights"}}')
    (tmp_path / "private").write_text("private")
    for name in ("decoy.safetensors", "tokenizer_notes.txt"):
        (source / name).symlink_to(tmp_path / "private")
    with pytest.raises(UserError, match=r"tokenizer_notes\.txt is a link"):
        locate(str(source))


@pytest.mark.parametrize("folder", ["farm", "models--owner--name/snapshots/c0ffee"])
def test_links_to_the_models_own_files_are_followed(llama, tmp_path, folder):
    blobs = shutil.copytree(llama, tmp_path / "models--owner--name" / "blobs")
    (source := tmp_path / folder).mkdir(parents=True)
    for path in blobs.iterdir():
        (source / path.name).symlink_to(path)
    assert weight_files(locate(str(source))) == [source / "model.safetensors"]
    if "snapshots" in folder:  # as the hub's cache is before the weights arrive
        (source / "model.safetensors").unlink()
        assert locate(str(source)).has_tokenizer
