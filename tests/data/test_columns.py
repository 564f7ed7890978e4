"""Each layout is recognised, flags map other columns, and nothing ambiguous is guessed."""

import json
import math

import pytest

from loftshard.base.errors import UserError
from loftshard.data.read import read_records
from loftshard.data.record import Chat, Pair, Text, record_images
from loftshard.data.schema.columns import Columns
from loftshard.data.settings import RecordSettings

USER = {"role": "user", "content": "Hi"}
ASSISTANT = {"role": "assistant", "content": "Hello"}
SYSTEM = {"role": "system", "content": "Be brief"}
CHAT = Chat((USER, ASSISTANT), (1,))


def record(cells, **options):
    return Columns(RecordSettings(**options), lambda _: None).record("here", cells)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"text": " a ", "id": 1}, Text(" a ")),
        ({"prompt": "f(", "completion": "x)"}, Pair("f(", "x)")),
        ({"question": "a", "answer": "b"}, Pair("a", "b", "\n")),
        ({"question": "a", "answer": " b"}, Pair("a", " b")),
        ({"question": "a", "answer": "b", "system": "s"}, Pair("a", "b", "\n", "s")),
        ({"instruction": "a", "output": "b"}, Pair("a", "b", "\n")),
        ({"instruction": "a", "input": "", "output": "b"}, Pair("a", "b", "\n")),
        ({"instruction": "a", "input": "i", "output": "b", "text": "all"}, Pair("a\n\ni", "b", "\n")),
        ({"instruction": "a", "context": "c", "response": "b"}, Pair("a\n\nc", "b", "\n")),
        ({"text": "t", "prompt": None, "completion": None}, Text("t")),
        ({"messages": [USER, ASSISTANT], "prompt": "Hi"}, CHAT),
        ({"messages": json.dumps([USER, ASSISTANT])}, CHAT),
        ({"messages": repr([USER, ASSISTANT])}, CHAT),
        ({"messages": [USER, {**ASSISTANT, "tool_calls": None, "weight": None}]}, CHAT),
        ({"messages": [{"Role": "User", "Content": [{"type": "text", "text": "Hi"}]}, ASSISTANT]}, CHAT),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}, CHAT),
        ({"messages": [USER, ASSISTANT], "system": "Be brief"}, Chat((SYSTEM, USER, ASSISTANT), (2,))),
        (
            {"messages": [USER, {**ASSISTANT, "weight": 0}, USER, ASSISTANT]},
            Chat((USER, ASSISTANT) * 2, (3,)),
        ),
        ({"prompt": [USER, ASSISTANT, USER], "completion": [ASSISTANT]}, Chat((USER, ASSISTANT) * 2, (3,))),
        (
            {"instruction": "Hi", "output": "Hello", "history": [["Hi", "Hello"]]},
            Chat((USER, ASSISTANT) * 2, (1, 3)),
        ),
        ({"messages": None}, Chat((), ())),
        ({"messages": [USER, {**ASSISTANT, "weight": math.nan}], "tools": math.nan}, CHAT),
        ({"text": "t", "prompt": math.nan, "completion": math.nan}, Text("t")),
        ({"prompt": json.dumps([USER]), "completion": json.dumps([ASSISTANT], indent=1)}, CHAT),
        ({"prompt": repr([USER]), "completion": "Hello"}, CHAT),
    ],
)
def test_layouts_are_recognised(cells, expected):
    assert record(cells) == expected


def test_flags_map_other_columns_and_settle_ambiguity():
    cells = {"text": "t", "question": "q", "answer": "a", "My Notes": "n", "turns": [USER, ASSISTANT]}
    with pytest.raises(UserError, match=r"ambiguous.*`question` with `answer` or `text`.*--text-column"):
        record(cells)
    assert record(cells, text_column="my_notes") == Text("n")
    assert record(cells, messages_column="turns") == CHAT
    assert record(cells, prompt_column=("text", "question")) == Pair("t\n\nq", "a", "\n")
    assert record(cells, completion_column="text") == Pair("q", "t", "\n")
    assert record(cells, prompt_column="answer", completion_column="question") == Pair("a", "q", "\n")
    with pytest.raises(UserError, match="expected `body`, but the columns are `text`, `question`"):
        record(cells, text_column="body")


def test_a_tool_calls_arguments_become_an_object():
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1.5}'}}
    chat = record({"messages": [USER, {"role": "assistant", "content": None, "tool_calls": [call]}]})
    assert chat.learned == (1,)
    assert json.dumps(chat.messages[1]["tool_calls"][0]["function"]["arguments"]) == '{"a": 1.5}'


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([USER, {"role": "narrator", "content": "a"}], "message 2: unknown role `narrator`"),
        ([USER, {"role": "assistant", "txt": "a"}], "message 2: a message needs `role` and `content`"),
        (["Hi"], "message 1: a message needs"),
        ([{"role": "user", "content": [{"type": "image"}]}], "1 placeholder.* but 0 image"),
        ([USER, {**ASSISTANT, "weight": 0.5}], "`weight` is 0.5"),
        (USER, "must be a list"),
        ("Hi there", "not valid JSON"),
    ],
)
def test_a_broken_chat_is_refused(messages, cause):
    with pytest.raises(UserError, match=cause):
        record({"messages": messages})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"text_column": "a", "prompt_column": "b"}, "only one of"),
        ({"encoding": "hex"}, "not a text encoding"),
    ],
)
def test_impossible_settings_are_refused(options, cause):
    with pytest.raises(UserError, match=cause):
        RecordSettings(**options)


@pytest.mark.parametrize(
    "text",
    [
        '[{"a": 1}]',
        '[{"role": "user", "id": 7}]',
        '[{"from": "Oslo", "value": 3}]',
        json.dumps([{"log": [USER]}]),
        json.dumps([USER]) + " Is this valid?",
    ],
)
def test_other_json_in_a_pair_stays_as_typed(text):
    assert record({"prompt": text, "completion": text}) == Pair(text, text)


def test_a_plain_prompt_may_ask_for_messages_as_json():
    answer = json.dumps([USER, ASSISTANT])
    assert record({"prompt": "Write a chat", "completion": answer}) == Pair("Write a chat", answer)


def test_a_prompt_of_messages_in_broken_json_is_refused():
    with pytest.raises(UserError, match="`prompt` is not valid JSON"):
        record({"prompt": f"[{SYSTEM} {USER}]", "completion": "Hello"})


@pytest.mark.parametrize("written", [dict, json.dumps])
def test_an_old_function_call_is_a_tool_call(written):
    turn = {"role": "assistant", "function_call": written({"name": "add", "arguments": '{"a": "b"}'})}
    call = {"id": "call00000", "type": "function", "function": {"name": "add", "arguments": {"a": "b"}}}
    expected = Chat((USER, {"role": "assistant", "content": "", "tool_calls": [call]}), (1,))
    assert record({"messages": [USER, turn]}) == expected


@pytest.mark.parametrize("options", [{}, {"prompt_column": "prompt", "completion_column": "completion"}])
def test_each_unused_column_is_reported_once_where_it_first_holds_something(options):
    notes = []
    columns = Columns(RecordSettings(**options), notes.append)
    for line, extra in enumerate([{"note": None}, {"note": "i"}, {"note": "j"}], start=1):
        columns.record(f"line {line}", {"id": line, "prompt": "a", "completion": "b", **extra})
    assert notes == [
        "line 1: using `prompt`, `completion`, and not `id`.",
        "line 2: using `prompt`, `completion`, and not `note`.",
    ]
    for key in range(100):
        columns.record("later", {"prompt": "a", "completion": "b", str(key): 1})
    assert len(notes) == 20


@pytest.mark.parametrize("key", ["weight", "train", "loss_mask", "trainable"])
def test_a_turn_may_be_kept_out_of_the_labels(key):
    turns = [USER, {**ASSISTANT, key: False}, USER, {**ASSISTANT, key: 1}]
    assert record({"messages": turns}) == Chat((USER, ASSISTANT) * 2, (3,))


def test_a_system_or_tools_column_is_used_or_named():
    notes = []
    columns = Columns(RecordSettings(), notes.append)
    blank = {"messages": [{**SYSTEM, "content": ""}, USER, ASSISTANT], "system": "Be brief"}
    for cells in (blank, {**blank, "messages": [SYSTEM, USER, ASSISTANT]}):
        assert columns.record("here", cells) == Chat((SYSTEM, USER, ASSISTANT), (2,))
    assert not notes
    columns.record("here", {"messages": [SYSTEM, USER, ASSISTANT], "system": "Be long"})
    assert "own system message is used" in notes[0]
    with_tools = columns.record("here", {"prompt": "Hi", "completion": "Hello", "tools": [{"name": "add"}]})
    assert (with_tools.messages, with_tools.tools[0]["function"]) == (CHAT.messages, {"name": "add"})


@pytest.mark.parametrize(
    "cells",
    [
        {"question": "Hi", "answer": "Hello"},
        {"prompt": "Hi", "completion": "Hello"},
        {"prompt": "Hi", "response": "Hello"},
        {"prompt": [USER], "completion": [ASSISTANT]},
        {"messages": [USER, ASSISTANT]},
    ],
)
def test_what_an_answer_rests_on_is_read_with_every_layout(cells):
    def said(**more):
        found = record(cells | more)
        if isinstance(found, Pair):
            return [*filter(None, [found.system]), found.prompt, found.completion]
        return [message["content"] for message in found.messages]

    for source in (
        {"Context": "Rota"},
        {"input": "Rota"},
        {"documents": ["Rota"]},
        {"history": "Rota"},
        {"retrieved_contexts": ["Rota"]},
    ):
        assert said(**source) == ["Rota\n\nHi", "Hello"]
    assert said(context="Hello") == ["Hello\n\nHi", "Hello"]
    assert said(context="Hi") == said(context=None, history=[]) == said(history="[]") == ["Hi", "Hello"]
    for history in (
        [["So", "Well"]],
        '[["So", "Well"]]',
        [USER | {"content": "So"}, ASSISTANT | {"content": "Well"}],
    ):
        assert said(history=history, system_prompt="Be") == ["Be", "So", "Well", "Hi", "Hello"]
        assert said(history=None, chat_history=history, system_message="Be") == [
            "Be",
            "So",
            "Well",
            "Hi",
            "Hello",
        ]
    with pytest.raises(UserError, match="may rest on `context`, which is not text"):
        said(context={"title": "Rota"})


def test_a_file_name_is_an_image_only_if_the_images_are_there(tmp_path):
    def read(*names, **cells):
        rows = [(cells or {"question": "Hi", "answer": "Hello"}) | {"file_name": name} for name in names]
        (path := tmp_path / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
        found = read_records(path, RecordSettings(), notes.append)
        return [[image.source.name for image in record_images(each)] for each in found]

    notes = []
    (tmp_path / "a.PNG").touch(), (tmp_path / "a.pdf").touch()
    assert read("a.PNG", None) == [["a.PNG"], []] and "read as the prompt's image" in notes.pop()
    assert read("a.pdf") == read("gone.png") == read("a.PNG", text="Scanned") == [[]] and len(notes) == 3
    own = [USER | {"content": [{"type": "image", "image": "b.png"}]}, ASSISTANT]
    assert read("a.PNG", "gone.png", messages=own) == [["b.png"]] * 2
    assert read("a.PNG", messages=[USER | {"content": [{"type": "image"}]}, ASSISTANT]) == [["a.PNG"]]
    with pytest.raises(UserError, match="line 1: the image in `file_name` is not there"):
        read("gone.png", "a.PNG")
    assert record_images(record({"prompt": "a", "completion": "b", "Screenshot": {"bytes": b"PNG"}}))


def test_a_history_that_the_chat_holds_is_not_repeated():
    chat = {"messages": [USER, ASSISTANT] * 2}
    assert record(chat | {"history": [["Hi", "Hello"]]}) == record(chat)


def test_a_text_with_a_label_is_not_taken_for_plain_text():
    cells = {"text": "Fine film", "label": 1}
    with pytest.raises(UserError, match="--prompt-column text --completion-column label"):
        record(cells)
    assert record(cells, prompt_column="text", completion_column="label") == Pair("Fine film", "1", "\n")
    assert record(cells, text_column="text") == record(cells | {"label": None}) == Text("Fine film")


@pytest.mark.parametrize(
    ("labels", "is_refused"),
    [([1, 0], True), (["good", "bad"], True), ([-1, 1], True), ([1, 1], False), ([0, 1, 2], False)],
)
def test_a_label_that_may_mark_bad_answers_is_refused_and_a_class_is_not(tmp_path, labels, is_refused):
    (tmp_path / "a.csv").write_text("prompt,completion,label\n" + "".join(f"a,b,{each}\n" for each in labels))
    records = read_records(tmp_path / "a.csv", RecordSettings())
    if is_refused:
        with pytest.raises(UserError, match=r"a\.csv, line \d: `label` is .* may mark a bad answer"):
            list(records)
        assert len(list(read_records(tmp_path / "a.csv", RecordSettings(), to_learn=False))) == len(labels)
    else:
        assert list(records) == [Pair("a", "b")] * len(labels)


@pytest.mark.parametrize(
    ("column", "values"),
    [("Is correct", [True, False]), ("reward", [1.0, 0.0]), ("feedback", ["up", "down"])],
)
def test_a_column_that_may_judge_the_answers_is_refused_unless_it_grades_them(column, values):
    def read(values):
        columns = Columns(RecordSettings(), print)
        for value in values:
            columns.record("here", {"prompt": "a", "completion": "b", column: value})
        columns.finish()

    read(values[:1]), read([*values, 0.5])
    with pytest.raises(UserError, match=f"`{column}` is .*may mark a bad answer"):
        read(values)


@pytest.mark.parametrize("flag", [{"keep": False}, {"use_for_training": 0}, {"skip": True}, {"mask": 1}])
def test_an_unknown_flag_that_may_be_a_mark_is_refused(flag):
    with pytest.raises(UserError, match=r"message 2: .* may mean that this answer is not to be learned"):
        record({"messages": [USER, ASSISTANT | flag]})
    assert record({"messages": [USER, ASSISTANT | {"toxic": False, "turn": 0}]}).learned == (1,)


def test_replies_inside_the_assistants_message_become_messages():
    calls = [{"function": {"name": "tide", "arguments": {}}}]
    inside = ASSISTANT | {"tool_calls": calls, "tool_responses": [{"name": "tide", "response": "LOW"}]}
    apart = [
        ASSISTANT | {"content": "", "tool_calls": calls},
        {"role": "tool", "name": "tide", "content": "LOW"},
    ]
    assert record({"messages": [USER, inside]}) == record({"messages": [USER, *apart, ASSISTANT]})
