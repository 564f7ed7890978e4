"""Preference pairs, as other tools write them. `[[` and `]]` surround the labels."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from loftshard.base.errors import UserError
from loftshard.data.read import holds_pairs, read_records
from loftshard.data.settings import RecordSettings
from loftshard.data.tokenize.encode import Encoder
from tests.data.test_chat_formats import CALL, CALLED, FULL, REPLY, TOOL, bot, marked, user
from tests.data.test_encode import make_tokenizer

SYSTEM = {"role": "system", "content": "Be brief."}
ASKED = "<|start|>user<|stop|>Hi<|eot|><|start|>assistant<|stop|>"
EARLIER = "<|start|>system<|stop|>Be brief.<|eot|><|start|>user<|stop|>So<|eot|><|start|>assistant<|stop|>Well<|eot|>"
HISTORY = [SYSTEM, user("So"), bot("Well"), user()]


def sharegpt(*messages):
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    return [{"from": names[each["role"]], "value": each["content"]} for each in messages]


ONE_TURN = {
    "text": {"prompt": "Hi", "chosen": "Yes", "rejected": "No"},
    "spelled otherwise": {"Question": "Hi", "Chosen response": "Yes", "Rejected response": "No"},
    "text and messages": {"prompt": "Hi", "chosen": [bot()], "rejected": [bot("No")]},
    "ultrafeedback": {
        "prompt": "Hi",
        "chosen": [user(), bot()],
        "rejected": [user(), bot("No")],
        "messages": [user(), bot()],
    },
    "own answer": {"query": "Hi", "response": "Yes", "rejected_response": "No"},
}
SEVERAL_TURNS = {
    "explicit": {"prompt": HISTORY, "chosen": [bot()], "rejected": [bot("No")]},
    "messages and text": {"prompt": HISTORY, "chosen": "Yes", "rejected": "No"},
    "implicit": {"chosen": [*HISTORY, bot()], "rejected": [*HISTORY, bot("No")]},
    "sharegpt": {
        "conversations": sharegpt(*HISTORY[1:]),
        "chosen": sharegpt(bot())[0],
        "rejected": sharegpt(bot("No"))[0],
        "system": "Be brief.",
    },
    "openai": {
        "input": {"messages": HISTORY, "parallel_tool_calls": True},
        "preferred_output": [bot()],
        "non_preferred_output": [bot("No")],
    },
    "alpaca": {
        "instruction": "Hi",
        "input": "",
        "system": "Be brief.",
        "history": [["So", "Well"]],
        "chosen": "Yes",
        "rejected": "No",
    },
    "history beside a question": {
        "system": "Be brief.",
        "history": [["So", "Well"]],
        "question": "Hi",
        "response_chosen": "Yes",
        "response_rejected": "No",
    },
    "swift's history": {
        "system": "Be brief.",
        "history": [["So", "Well"]],
        "query": "Hi",
        "response": "Yes",
        "rejected_response": "No",
    },
    "swift": {"messages": [*HISTORY, bot()], "rejected_response": "No"},
    "swift's whole chats": {"messages": [*HISTORY, bot()], "rejected_messages": [*HISTORY, bot("No")]},
}


@pytest.fixture(scope="module")
def tokenizer():
    return make_tokenizer(template=FULL)


def write(path, row):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]
            csv.writer(file).writerows([row, cells])
    else:
        path.write_text(json.dumps(row) + "\n")
    return path


@pytest.fixture
def shown(tmp_path, tokenizer):
    def show(row, suffix=".jsonl", **options):
        settings = RecordSettings(**options)
        (record,) = read_records(write(tmp_path / f"pairs{suffix}", row), settings, as_pairs=True)
        pair = Encoder(tokenizer, settings).encode(record)
        texts = [
            "\n".join(marked(tokenizer, *each) for each in side) for side in (pair.sequences, pair.rejected)
        ]
        return [text.removeprefix(tokenizer.bos_token or "") for text in texts]

    return show


@pytest.mark.parametrize("form", [*ONE_TURN, *SEVERAL_TURNS])
def test_every_form_in_every_file_format_gives_the_same_labels(shown, form):
    prompt = ASKED if form in ONE_TURN else EARLIER + ASKED
    for suffix in (".jsonl", ".csv", ".parquet"):
        assert shown((ONE_TURN | SEVERAL_TURNS)[form], suffix) == [
            f"{prompt}[[Yes<|eot|>]]",
            f"{prompt}[[No<|eot|>]]",
        ]


def test_plain_text_is_taken_as_typed(shown, tokenizer):
    end = tokenizer.eos_token
    expected = [f"The sky is[[ blue.{end}]]", f"The sky is[[ green.{end}]]"]
    explicit = {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}
    assert shown(explicit, chat_template="none") == expected
    implicit = shown({"chosen": "The sky is blue.", "rejected": "The sky is green."})
    assert [text.replace(" [[", "[[ ") for text in implicit] == expected


def test_openais_tools_and_calls_reach_the_template(shown):
    request = {"messages": [user()], "tools": [{"type": "function", "function": TOOL}]}
    row = {
        "input": request,
        "preferred_output": [bot(None, tool_calls=[CALL])],
        "non_preferred_output": [bot()],
    }
    chosen, rejected = shown(row)
    assert chosen.endswith(f"[[{CALLED}<|eot|>]]") and "Tides." in chosen and "Tides." in rejected


def test_columns_may_be_named(shown):
    names = {"prompt_column": ("ask",), "chosen_column": "good", "rejected_column": "bad"}
    assert shown({"ask": "Hi", "good": "Yes", "bad": "No"}, **names) == shown(ONE_TURN["text"])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "completion": "b"}, "DPO needs pairs.*--objective sft"),
        ({"prompt": "a", "completion": "b", "label": True}, "DPO needs pairs"),
        ({"prompt": "a", "chosen": "b"}, "not a pair: it has `chosen` and no answer"),
        ({"prompt": "a", "rejected": "b"}, "not a pair: it has `rejected` and no answer"),
        ({"prompt": "a", "chosen": "b", "rejected": None}, "not a pair: its `rejected` is null"),
        ({"messages": [user()], "rejected_response": "No"}, "does not end with the assistant's answer"),
        ({"ask": "a", "chosen": "b", "rejected": "c"}, "same prompt.*--prompt-column"),
        ({"chosen": [user("a"), bot()], "rejected": [user("b"), bot("No")]}, "same prompt"),
        *(
            (
                {"chosen": form.format("the tide", "Low"), "rejected": form.format("the time", "Late")},
                "same prompt",
            )
            for form in (
                "Human: Name {}.\n\nAssistant: {}.",
                "What is {}? {}.",
                "Name {}.\n{}.",
                "Q: a\nA: b\nQ: {}\nA: {}",
            )
        ),
        ({"chosen": "Tide is low", "rejected": "Time is late"}, "same prompt"),
        ({"chosen": [bot()], "rejected": [bot("No")]}, "same prompt"),
        ({"prompt": "a", "chosen": [bot()], "rejected": "No"}, "one answer is text"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "images": ["a.png"]}, "holds an image"),
    ],
)
def test_what_is_not_a_pair_is_refused_with_its_place(shown, row, cause):
    with pytest.raises(UserError, match=f"pairs.jsonl, line 1: .*{cause}"):
        shown(row)


def test_data_that_reads_both_ways_is_read_as_expected(tmp_path):
    rows = (ONE_TURN["text"], ONE_TURN["ultrafeedback"], {"prompt": "a", "completion": "b"})
    found = [
        [holds_pairs(write(tmp_path / "data.jsonl", row), RecordSettings(), expected) for row in rows]
        for expected in (False, True)
    ]
    assert found == [[True, False, False], [True, True, False]]


def test_transcripts_that_part_inside_an_answer_are_a_pair(shown):
    start = "Human: Why?\n\nAssistant: So.\n\nHuman: And?\n\nAssistant: It is"
    chosen, _ = shown({"chosen": f"{start} Paris", "rejected": f"{start} Yes"})
    assert chosen == f"{start}[[ Paris</s>]]"


@pytest.mark.parametrize("rejected", ["No", [bot("No")]])
def test_a_rejected_response_replaces_all_that_follows_the_last_question(shown, rejected):
    chat = [user(), bot(None, tool_calls=[CALL]), REPLY, bot()]
    chosen, other = shown({"messages": chat, "rejected_response": rejected})
    assert chosen.startswith(f"{ASKED}[[{CALLED}<|eot|>]]") and chosen.endswith("[[Yes<|eot|>]]")
    assert other == f"{ASKED}[[No<|eot|>]]"


def test_a_first_pair_that_is_broken_is_still_a_pair(tmp_path):
    row = {"prompt": "a", "chosen": "b", "rejected": None}
    for suffix in (".jsonl", ".parquet"):
        assert holds_pairs(write(tmp_path / f"data{suffix}", row), RecordSettings())
