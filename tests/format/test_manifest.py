"""A field that is added to a manifest's records changes no stored folder."""

import json
from dataclasses import field, make_dataclass, replace
from pathlib import Path

import pytest

from loftshard.base.errors import FormatError
from loftshard.format import manifest as module
from loftshard.format.manifest import MANIFEST_NAME, read_manifest, write_manifest

GOLDEN = Path(__file__).parents[1] / "golden" / "v1"


def add_field(monkeypatch, record, **default):
    extended = make_dataclass(
        record, [("added", object, field(**default))], bases=(getattr(module, record),), frozen=True
    )
    monkeypatch.setattr(module, record, extended)


def with_added(manifest, record, value):
    """The manifest, with `added` set on one record."""

    def first(records, **changes):
        return (replace(records[0], **changes), *records[1:])

    if record == "ParameterSpec":
        return replace(manifest, parameters=first(manifest.parameters, added=value))
    if record == "LayerSpec":
        return replace(manifest, layers=first(manifest.layers, added=value))
    matrices = first(manifest.layers[0].matrices, added=value)
    return replace(manifest, layers=first(manifest.layers, matrices=matrices))


@pytest.mark.parametrize("default", [{"default": None}, {"default_factory": tuple}])
@pytest.mark.parametrize("folder", ["loftq", "shards"])
def test_with_new_fields_version_1_reads_and_is_written_back_byte_for_byte(
    folder, default, tmp_path, monkeypatch
):
    for record in ("MatrixSpec", "LayerSpec", "ParameterSpec", "FileSpec", "SourceIdentity"):
        add_field(monkeypatch, record, **default)
    stored, manifest = (GOLDEN / folder / MANIFEST_NAME).read_bytes(), read_manifest(GOLDEN / folder)
    assert not manifest.matrices[0].added
    assert manifest.model_id == json.loads(stored)["model_id"]
    write_manifest(tmp_path, manifest)
    assert (tmp_path / MANIFEST_NAME).read_bytes() == stored


@pytest.mark.parametrize("record", ["MatrixSpec", "LayerSpec", "ParameterSpec"])
def test_a_new_field_off_its_default_is_stored_and_hashed(record, tmp_path, monkeypatch):
    add_field(monkeypatch, record, default=0)
    old = read_manifest(GOLDEN / "shards")
    new = with_added(old, record, 7)
    assert new.model_id != old.model_id
    write_manifest(tmp_path, new)
    assert read_manifest(tmp_path) == new
    path = tmp_path / MANIFEST_NAME
    path.write_text(path.read_text().replace('"added": 7', '"added": 8'))
    with pytest.raises(FormatError, match="damaged"):
        read_manifest(tmp_path)
