"""Each layout is recognised, flags map other columns, and nothing ambiguous is guessed."""

import json

import pytest

from prep.errors import UserError
from prep.records.columns import Columns
from prep.records.record import Chat, Pair, Text
from prep.records.settings import RecordSettings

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
        ([{"role": "user", "content": [{"type": "image"}]}], "not text"),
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
