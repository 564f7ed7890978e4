"""Records that a program gives to `finetune`."""

import datetime
from pathlib import Path

import datasets
import numpy as np
import pandas
import PIL.Image
import pytest

from loftshard import UserError
from loftshard.api.records import data_files
from loftshard.data.read import read_records
from loftshard.data.record import record_images
from loftshard.data.settings import RecordSettings


def read(data):
    (name,) = data_files(data)
    return list(read_records(name, RecordSettings()))


def test_a_dataset_s_calls_gain_no_arguments_of_other_calls():
    def chat(**arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call]}]}

    chats = [chat(city="Oslo"), chat(days=3)]
    assert [each.messages for each in read(datasets.Dataset.from_list(chats))] == [
        each.messages for each in read(chats)
    ]


def test_tables_and_numpy_s_values_are_the_records_that_they_hold():
    rows = [{"prompt": "2+2", "completion": np.int64(4), "asked": datetime.date(2020, 1, 1)}]
    for data in (
        rows,
        iter(rows),
        pandas.DataFrame(rows),
        datasets.Dataset.from_list(rows).with_format("numpy"),
    ):
        assert [(each.prompt, each.completion) for each in read(data)] == [("2+2", "4")]


def test_an_image_is_found_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (image := PIL.Image.effect_noise((8, 8), 50)).save("a.png")
    answer = {"role": "assistant", "content": "a.png"}
    part = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}
    columns = {"prompt": "?", "completion": "a.png"}
    stored = datasets.Dataset.from_list([{**columns, "image": image}])
    rows = [{**columns, "images": [each]} for each in ("a.png", Path("a.png"), image)]
    for record in read([*rows, {"messages": [part, answer]}]) + read(stored):
        assert [each.read() for each in record_images(record)] == [Path("a.png").read_bytes()]
        assert record.messages[-1]["content"] == "a.png"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ([], "is empty"),
        (3, "is no data"),
        (datasets.DatasetDict(), "one split of a dataset"),
        ([{"text": b"a"}], "Record 1 .* Parquet"),
        ([{"text": "a"}, ("b", "c")], "Record 2 is a tuple"),
        (["a.jsonl", {"text": "a"}], "both files' names and records"),
    ],
)
def test_what_is_no_data_is_refused(data, words):
    with pytest.raises(UserError, match=words):
        data_files(data)
