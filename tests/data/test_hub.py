"""Data sets through the `datasets` library. A folder stands in for the hub; nothing reaches the network."""

import sys
from types import SimpleNamespace

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loftshard.base.errors import UserError
from loftshard.data.locate import DataSource, locate_data
from loftshard.data.read import read_records
from loftshard.data.record import Text
from loftshard.data.settings import RecordSettings

CARD = """---
configs:
- config_name: short
  data_files: [{split: train, path: short.parquet}]
- config_name: long
  data_files: [{split: train, path: long.parquet}]
---
"""


@pytest.fixture(autouse=True)
def asked(monkeypatch, tmp_path):
    """The names that were looked up on a hub that holds only `owner/set`."""
    names = []

    def dataset_info(self, name, timeout):
        names.append(name)
        if name != "owner/set":
            raise OSError("404 Not Found")
        return SimpleNamespace(sha="abc")

    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", dataset_info)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "json").mkdir()
    return names


def texts(source, **options):
    return [record.text for record in read_records(source, RecordSettings(**options))]


def test_a_folders_splits_are_read_with_cells_as_typed(tmp_path):
    (tmp_path / "json/train.csv").write_text("id,text\n1,007\n2,NA\n")
    (tmp_path / "json/test.csv").write_text("id,text\n1,1.50\n")
    assert texts("json") == ["007", "NA"]
    assert texts("json:test") == ["1.50"]
    with pytest.raises(UserError, match="no split `dev`, only train, test"):
        texts("json:dev")
    before = locate_data("json").identity()
    assert locate_data("json:test").identity() != before
    (tmp_path / "json/train.csv").write_text("id,text\n1,008\n")
    assert locate_data("json").identity() != before


def test_a_configuration_is_chosen_by_flag(tmp_path):
    (tmp_path / "json/README.md").write_text(CARD)
    for name in ("short", "long"):
        pq.write_table(pa.table({"id": [1], "text": [name]}), tmp_path / f"json/{name}.parquet")
    assert texts("json", dataset_config="long") == ["long"]
    with pytest.raises(UserError, match=r"short.*long.*--dataset-config"):
        texts("json")


def test_a_saved_data_set_is_read():
    datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["a", "b"]})).save_to_disk("saved")
    assert texts("saved") == texts("saved/train") == ["a", "b"]


def test_an_empty_folder_is_refused():
    with pytest.raises(UserError, match="json cannot be read"):
        texts("json")


def test_a_hub_data_set_is_read_at_the_revision_that_identifies_it(tmp_path, monkeypatch):
    pq.write_table(pa.table({"text": ["a"]}), tmp_path / "json/test.parquet")
    load, calls = datasets.load_dataset_builder, []

    def from_folder(name, config, revision):
        calls.append((name, revision))
        return load(str(tmp_path / "json"), config)

    monkeypatch.setattr(datasets, "load_dataset_builder", from_folder)
    assert (
        locate_data("owner/set:test")
        == locate_data("hf:owner/set:test")
        == DataSource("hub", "owner/set", "test", "abc")
    )
    assert list(read_records("owner/set:test", RecordSettings())) == [Text("a")]
    assert calls == [("owner/set", "abc")]


@pytest.mark.parametrize(
    "name", ["train", "data/train.jsonl", "data/train.jsnl", "json/train", "./a/b", "a/b/c"]
)
def test_a_mistyped_path_never_reaches_the_hub(name, asked):
    with pytest.raises(UserError, match="no such file"):
        locate_data(name)
    assert asked == []


def test_an_unknown_data_set_costs_one_request(asked):
    with pytest.raises(UserError, match=r"no such file or folder, and the hub .*404"):
        locate_data("owner/typo")
    assert asked == ["owner/typo"]


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match="pip install datasets"):
        texts("json")


@pytest.mark.parametrize(
    ("names", "read", "left_out"),
    [
        (["a.jsonl", "b.jsonl", "c.csv"], 2, "c.csv"),
        (["train.jsonl", "more.jsonl"], 1, "more.jsonl"),
        (["train.jsonl", "train-2.jsonl", "test.jsonl", "README.md", "LICENSE", ".a.jsonl"], 2, None),
    ],
)
def test_a_data_file_that_is_in_no_split_is_named(tmp_path, names, read, left_out):
    for name in names:
        (tmp_path / "json" / name).write_text('{"text": "a"}\n')
    notes = []
    assert len(list(read_records("json", RecordSettings(), notes.append))) == read
    assert [f"not read: {left_out}." in note for note in notes] == ([True] if left_out else [])


def test_offline_the_way_to_a_local_folder_is_given(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"HF_HUB_OFFLINE is set.*hf download owner/set"):
        locate_data("owner/set")
