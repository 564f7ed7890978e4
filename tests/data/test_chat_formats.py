"""Chats as other tools write them, under templates of awkward shapes. `[[` and `]]` surround the labels."""

import itertools
import json
import random

import pytest
from transformers import ByT5Tokenizer

from loftshard.base.errors import UserError
from loftshard.data.chat import render
from loftshard.data.chat.anchors import anchor
from loftshard.data.chat.source import with_defaults
from loftshard.data.read import read_records
from loftshard.data.record import Unlearned
from loftshard.data.schema.columns import Columns
from loftshard.data.settings import RecordSettings
from loftshard.data.tokenize.encode import Encoder
from tests.data.test_encode import answers, labels, listed, make_tokenizer, served

PROMPT = "{% if add_generation_prompt %}<|start|>assistant<|stop|>{% endif %}"
CALLS = (
    "{% for c in m.tool_calls %}<c>{{ c.function.name }}{{ c.function.arguments | tojson }}</c>{% endfor %}"
)
THOUGHT = "{{ '<think>' + m.reasoning + '</think>' if m.reasoning }}"


def template(body="{{ m.content }}", end="<|eot|>", head="", prompt=PROMPT):
    return (
        head + "{% for m in messages %}<|start|>{{ m.role }}<|stop|>" + body + end + "{% endfor %}" + prompt
    )


FULL = template(THOUGHT + "{{ m.content }}" + CALLS, head="{{ tools | tojson if tools }}")
TOOL = {"name": "tide", "description": "Tides.", "parameters": {"type": "object", "properties": {}}}
FUNCTION = {"name": "tide", "arguments": {"port": "Oban"}}
CALL = {"id": "call_0123456789abcdef", "type": "function", "function": FUNCTION}
CALLED = '<c>tide{"port": "Oban"}</c>'


def user(text="Hi", **more):
    return {"role": "user", "content": text, **more}


def bot(text="Yes", **more):
    return {"role": "assistant", "content": text, **more}


REPLY = {"role": "tool", "tool_call_id": CALL["id"], "content": "LOW"}
TOOL_CHAT = {
    "messages": [user(), bot(None, tool_calls=[CALL]), REPLY, bot("Low.")],
    "tools": [{"type": "function", "function": TOOL}],
}


def marked(tokenizer, ids, supervised):
    runs = itertools.groupby(zip(ids, supervised, strict=True), lambda each: each[1])
    pieces = ((tokenizer.decode([token for token, _ in run]), is_label) for is_label, run in runs)
    return "".join(f"[[{text}]]" if is_label else text for text, is_label in pieces)


class Shown:
    def __init__(self, row, source=FULL, tokenizer=None, **options):
        self.notes = []
        self.tokenizer = tokenizer or make_tokenizer(template=source)
        settings = RecordSettings(**options)
        self.record = Columns(settings, self.notes.append).record(
            "line 7", row if isinstance(row, dict) else {"messages": row}
        )
        self.encoder = Encoder(self.tokenizer, settings, self.notes.append)
        self.encoded = listed(self.encoder.encode(self.record))
        self.labels = labels(self.tokenizer, self.encoded)
        self.text = "\n".join(marked(self.tokenizer, *each) for each in self.encoded)
        self.noted = "\n".join(self.notes)
        self.stops = self.tokenizer.convert_ids_to_tokens(self.encoder.stop_ids)


@pytest.mark.parametrize(
    "mark",
    [
        *({key: 0} for key in ("weight", "loss_mask", "loss_scale", "loss_weight")),
        *({key: False} for key in ("train", "training", "loss", "output_with_loss")),
        *({"masked": True}, {"loss": "false"}, {"Loss_Weight": 0.0}),
        *({"label": False}, {"label": 0}),
        {"content": [{"type": "text", "text": "No", "train": False}]},
        {"content": ["N", "o"], "loss": [False, False]},
        {"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]},
    ],
)
def test_a_marked_turn_is_not_learned(mark):
    assert Shown([user(), bot("No") | mark, user(), bot()]).labels == ["Yes<|eot|>"]
    assert Shown([user(), bot("No") | mark]).record == Unlearned()


@pytest.mark.parametrize("tokenizer", [None, ByT5Tokenizer(chat_template=FULL)])
def test_a_marked_part_is_not_learned(tokenizer):
    def learned(answer):
        return [each.strip() for each in Shown([user(), answer], tokenizer=tokenizer).labels if each.strip()]

    def part(text, kind="text", **mark):
        return {"type": kind, "text": text, **mark}

    parts = [part("Paris is", weight=1), part(" wrong, so", train=False), part(" Yes")]
    assert learned(bot(parts)) == ["Paris is", "Yes<|eot|>"]
    assert learned(bot(["Paris is", " wrong, so", " Yes"], loss_scale=[1, 0, 1])) == [
        "Paris is",
        "Yes<|eot|>",
    ]
    assert learned(bot([part("<think>No</think>", weight=0), part("Yes")])) == ["Yes<|eot|>"]
    assert learned(bot([part("No", "reasoning", train=False), part("Yes")])) == [
        "<think>",
        "</think>Yes<|eot|>",
    ]
    ranges = [
        {"begin_offset": 0, "end_offset": 1, "train": False},
        {"begin_offset": 2, "end_offset": 5, "train": True},
    ]
    assert learned(bot("No Yes unlisted", train_detail=ranges)) == ["Yes", "<|eot|>"]


def test_a_marked_record_is_dropped_and_a_class_is_no_mark():
    pair = {"prompt": "a", "completion": "b"}
    for mark in ({"label": False}, {"label": "False"}, {"kto_tag": 0}, {"weight": 0}, {"loss": False}):
        for row in (pair, {"messages": [user(), bot()]}):
            shown = Shown(row | mark)
            assert shown.record == Unlearned() and "not to be learned" in shown.noted
    for row in (
        pair | {"label": True},
        pair | {"label": "sport"},
    ):
        assert Shown(row).labels
    assert Shown({"prompt": "a", "label": False}, completion_column="label").labels == ["false<|eot|>"]


def test_exchanges_and_segments_keep_their_marks():
    exchanges = [
        {"system": "S", "input": "a", "output": "No", "output_with_loss": False},
        {"input": "b", "output": "Yes"},
    ]
    messages = [{"role": "system", "content": "S"}, user("a"), bot("No", weight=0), user("b"), bot()]
    assert Shown({"conversation": exchanges}).text == Shown(messages).text
    assert Shown({"conversation": [{"human": "Hi", "assistant": "Yes"}]}).text == Shown([user(), bot()]).text
    segments = [
        {"label": False, "text": "<s>It is"},
        {"label": True, "text": " Paris</s>"},
        {"label": False, "text": "No"},
    ]
    assert Shown({"segments": segments}).text == "<s>It is[[ Paris</s>]]No"


def test_parts_are_read_as_what_they_are():
    parts = [
        {"type": "reasoning", "value": "Hm"},
        {"type": "text", "value": "Wait"},
        {"type": "tool_call", "value": json.dumps(FUNCTION)},
    ]
    assert Shown([user([{"type": "text", "value": "Hi"}]), bot(parts)]).labels == [
        f"<think>Hm</think>Wait{CALLED}<|eot|>"
    ]
    thinking = [{"type": "thinking", "thinking": "Hm"}, {"type": "output_text", "text": "Yes"}]
    nested = [{"type": "text", "text": "Hm"}]
    for answer in (
        *(bot(thinking), bot(thinking="Hm"), bot(reasoning_content="Hm"), bot(reasoning_content=nested)),
        bot([{"type": "thinking", "thinking": nested}, "Yes"]),
        bot([{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}, "Yes"]),
        bot([{"text": "Hm", "thought": True}, {"text": "Yes"}]),
        bot({"type": "text", "text": "Yes"}, reasoning="Hm"),
    ):
        assert Shown([user(), answer]).labels == ["<think>Hm</think>Yes<|eot|>"]
        with pytest.raises(UserError, match="has reasoning, which the chat template does not print"):
            Shown([user(), answer], template())


def test_a_template_may_want_parts_for_text_and_for_reasoning():
    body = "{% for p in m.content %}{{ '<think>' + p.thinking + '</think>' if p.thinking }}{{ p.text }}{% endfor %}"
    messages = [{"role": "system", "content": "S"}, user(), bot(reasoning="Hm")]
    shown = Shown(messages, template(body))
    assert (shown.text, shown.notes) == (Shown(messages).text, [])


def test_reasoning_in_think_tags_moves_to_the_templates_own_place():
    own = template("{{ '<|eom|>' ~ m.reasoning ~ '<|stop|>' if m.role == 'assistant' }}{{ m.content }}")
    assert Shown([user(), bot("<think>Hm</think>\nYes")], own).labels == ["<|eom|>Hm<|stop|>Yes<|eot|>"]
    parts = bot(["<think>Hm</think>", "Yes"], loss=[0, 1])
    assert Shown([user(), parts], own).labels == ["<|eom|>", "<|stop|>Yes<|eot|>"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (
            {"messages": [user(), bot()], "images": [b"x"]},
            "holds an image, but this model has no vision tower",
        ),
        ({"text": "A dog", "audio_filepath": "a.wav"}, "`audio_filepath` holds audio"),
        ({"question": "a", "answer": "b", "image_1": "a.png"}, "`image_1` holds an image"),
        ([user([]), bot()], "the user's content is null"),
        ([user(), bot(["a", "b"], loss=[True])], "1 marks for 2 parts"),
        ({"text": "A dog", "Image": {"bytes": "x"}}, "holds an image beside plain text"),
        ({"prompt": "a", "completion": "b", "audios": ["a.wav"]}, "`audios` holds audio"),
        ({"messages": [user(videos=["a.mp4"]), bot()]}, "`videos` holds a video"),
        ([user([{"type": "input_audio", "input_audio": {}}]), bot()], "holds audio"),
        (
            [user([{"type": "image_url", "value": "a.png", "text": "alt"}]), bot()],
            "the image a.png is a file",
        ),
        ([user([{"type": "file", "file": "a.pdf"}]), bot()], "has the type `file`"),
        ([user(None), bot()], "line 7, message 1: the user's content is null"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference data"),
        ({"messages": [user(), bot(), user()], "chosen": bot(), "rejected": bot()}, "preference data"),
        ({"input": {}, "preferred_output": [], "non_preferred_output": []}, "preference data"),
        ({"chosen_messages": [], "rejected_messages": []}, "preference data"),
        ({"messages": [user(), bot()], "chat_template_kwargs": {"tokenize": True}}, "`tokenize` cannot be"),
        (
            [user(), bot("", tool_calls=[{"function": {"name": "f", "arguments": "print 1"}}])],
            "not valid JSON",
        ),
    ],
)
def test_what_cannot_be_learned_as_text_is_refused_by_name(row, cause):
    with pytest.raises(UserError, match=cause):
        Shown(row)


def test_a_record_with_no_media_in_such_columns_is_text():
    parts = [{"type": "text", "text": "Hi", "image": None}]
    assert Shown({"messages": [user(parts), bot()], "images": [], "audio": None}).labels == ["Yes<|eot|>"]


def test_the_chosen_answer_of_preference_data_can_be_learned():
    shown = Shown({"messages": [user(), bot()], "rejected_response": "No"})
    assert shown.labels == ["Yes<|eot|>"] and "preference data" in shown.noted
    row = {"conversations": [user()], "chosen": bot(), "rejected": bot("No")}
    assert Shown(row, prompt_column=("conversations",), completion_column="chosen").labels == ["Yes<|eot|>"]


@pytest.mark.parametrize("layout", ["{0}\n{0}\n", "[{0}, {0}]", '{{"data": [{0}, {0}]}}'])
def test_a_bare_list_of_messages_is_a_chat(tmp_path, layout):
    (tmp_path / "a.jsonl").write_text(layout.format(json.dumps([user(), bot()], indent=1)))
    assert list(read_records(tmp_path / "a.jsonl", RecordSettings())) == [Shown([user(), bot()]).record] * 2


def sharegpt(*turns, tools=(TOOL,)):
    return {
        "conversations": [{"from": who, "value": text} for who, text in turns],
        "tools": json.dumps(tools),
    }


@pytest.mark.parametrize(
    "row",
    [
        sharegpt(
            ("human", "Hi"), ("function_call", json.dumps(FUNCTION)), ("observation", "LOW"), ("gpt", "Low.")
        ),
        sharegpt(
            *(("user", "Hi"), ("tool_call", json.dumps({**FUNCTION, "arguments": '{"port": "Oban"}'}))),
            *(("tool_response", "LOW"), ("assistant", "Low.")),
            tools=[json.dumps(TOOL)],
        ),
        *(
            sharegpt(("human", "Hi"), ("function_call", call), ("observation", "LOW"), ("gpt", "Low."))
            for call in (
                json.dumps(json.dumps(FUNCTION)),
                json.dumps([json.dumps(FUNCTION)]),
                f"<tool_call>\n{json.dumps(FUNCTION)}\n</tool_call>",
                """{"name": "tide", "arguments": '{"port": "Oban"}'}""",
            )
        ),
        TOOL_CHAT | {"tools": json.dumps(json.dumps([TOOL]))},
        *(
            TOOL_CHAT | {"messages": [user(), bot([call]), reply, bot("Low.")]}
            for call, reply in (
                (
                    {"type": "tool_use", "id": "a", "name": "tide", "input": {"port": "Oban"}},
                    user([{"type": "tool_result", "tool_use_id": "a", "content": [{"text": "LOW"}]}]),
                ),
                (
                    {"type": "tool_call", "value": FUNCTION},
                    REPLY | {"content": [{"type": "tool_response", "value": {"content": "LOW"}}]},
                ),
            )
        ),
        {
            "messages": [
                user(),
                bot(None, function_call=FUNCTION),
                {"role": "function", "content": "LOW"},
                bot("Low."),
            ],
            "functions": [TOOL],
        },
        TOOL_CHAT
        | {
            "messages": [
                user(),
                bot("", tool_calls=[{"name": "tide", "arguments": json.dumps('{"port": "Oban"}')}]),
                {**REPLY, "tool_call_id": None},
                bot("Low."),
            ]
        },
    ],
)
def test_every_form_of_a_tool_chat_gives_the_same_tokens(row):
    shown = Shown(row)
    assert (shown.text, shown.notes) == (Shown(TOOL_CHAT).text, [])


def test_a_calls_text_may_have_several_lines_and_is_never_learned_escaped():
    call = json.dumps(FUNCTION)
    assert Shown(sharegpt(("human", "Hi"), ("function_call", f"{call}\n{call}"))).labels == [
        f"{CALLED * 2}<|eot|>"
    ]
    twice = sharegpt(("human", "Hi"), ("function_call", json.dumps(call)), tools=())
    assert Shown(twice, template()).labels == [f"{call}<|eot|>"]


def test_a_placeholder_for_an_image_is_refused(tmp_path):
    tokenizer = make_tokenizer(template=FULL)
    tokenizer.name_or_path = str(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"image_token_id": tokenizer.encode("<|user|>")[-1]}))
    assert Shown([user(), bot()], tokenizer=tokenizer).labels
    for row in ([user("<|user|>What is it?"), bot()], {"text": "<|user|>A dog"}):
        with pytest.raises(UserError, match=r"line 7: .* stands for an image"):
            Shown(row, tokenizer=tokenizer)


def test_calls_in_messages_of_their_own_are_one_turn_and_replies_find_their_calls():
    other = json.dumps({"name": "wind", "arguments": {}})
    turns = [("user", "Hi"), ("assistant", "Wait"), ("tool_call", json.dumps(FUNCTION)), ("tool_call", other)]
    row = sharegpt(*turns, ("tool_response", {"height": 1}), ("tool_response", "calm"))
    shown = Shown(
        row,
        FULL.replace("<c>", "<c>{{ c.id }}").replace(
            "{{ m.content }}", "{{ m.tool_call_id }}{{ m.content }}"
        ),
    )
    assert shown.labels == ['Wait<c>call00000tide{"port": "Oban"}</c><c>call00001wind{}</c><|eot|>']
    assert 'call00000{"height": 1}' in shown.text and "call00001calm" in shown.text


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("c.function.arguments | tojson", "c.function.arguments"),
        ("c.function.name }}{{ c.function.arguments", "c.name }}{{ c.arguments"),
        ("tools | tojson if tools", "tools[0].name if tools"),
        ("<c>", "{{ raise_exception('9') if c.id | length != 9 }}<c>"),
        ("{{ m.content }}", "{{ m.name + ':' if m.role == 'tool' }}{{ m.content }}"),
        ("tools | tojson if tools", "tools[0].function.name + tools[0].function.description if tools"),
    ],
)
def test_tools_and_calls_are_put_in_the_form_that_the_template_reads(old, new):
    shown = Shown(TOOL_CHAT | {"tools": [{"name": "tide"}]}, FULL.replace(old, new))
    assert (shown.labels, shown.notes) == ([f"{CALLED}<|eot|>", "Low.<|eot|>"], [])


def test_tools_that_move_to_the_last_question_stand_where_each_prompt_has_them():
    asked = "{% set asked = messages | selectattr('role', 'eq', 'user') | list %}"
    source = asked + FULL.replace("{{ tools | tojson if tools }}", "").replace(
        "<|start|>{{", "{{ tools | tojson if m == asked[-1] }}<|start|>{{"
    )
    for question in ("Hi", "Thanks"):  # The template cannot tell equal questions apart.
        shown = Shown(TOOL_CHAT | {"messages": [*TOOL_CHAT["messages"], user(question), bot()]}, source)
        assert shown.labels == [f"{CALLED}<|eot|>", "Low.<|eot|>", "Yes<|eot|>"]
        assert len(shown.encoded) == (1 if question == "Hi" else 2)
        assert all("Tides." in shown.tokenizer.decode(prompt) for prompt, _ in answers(shown.encoded))


@pytest.mark.parametrize(
    ("end", "earlier", "stops"),
    [
        ("{{ eos_token if m.role == 'assistant' }}", "</s>", []),
        ("{{ '<|eot|>' if m.role == 'assistant' }}", "<|eot|>", ["<|eot|>"]),
        ("{{ '<|eot|>' if m.role == 'assistant' and loop.last }}", "", ["<|eot|>"]),
        ("", "", []),
    ],
)
def test_a_token_that_also_closes_the_reasoning_is_no_stop_token(end, earlier, stops):
    source = template("{{ '<think>' + m.thinking + '<|eom|>' if m.thinking }}{{ m.content }}<|eom|>", end)
    shown = Shown([user(), bot(), user(), bot(reasoning="Hm")], source)
    last = earlier or "".join(stops) or "</s>"
    assert shown.labels == [f"Yes<|eom|>{last}", f"<think>Hm<|eom|>Yes<|eom|>{last}"]
    assert (shown.stops, len(shown.encoded)) == (["</s>", *stops], 1 if earlier else 2)


@pytest.mark.parametrize("header", ["", "<say>"])
def test_a_prompt_that_ends_every_chat_is_no_part_of_a_turn(header):
    body = "{{ '<say>' if m.role == 'assistant' }}{{ m.content }}"
    source = template(body, prompt="<|start|><assistant>{{ '" + header + "' if add_generation_prompt }}")
    shown = Shown([user(), bot()] * 2, source.replace("{{ m.role }}<|stop|>", "<{{ m.role }}>"))
    assert shown.labels == [("" if header else "<say>") + "Yes<|eot|>"] * 2
    assert shown.stops == ["</s>", "<|eot|>"]


def test_a_turn_that_only_the_next_one_closes_still_learns_its_end():
    end = "{{ '<|eom|>' if m.role == 'user' else '' if loop.last else '<|eot|>' }}"
    shown = Shown([user(), bot()] * 2, template(end=end))
    assert (shown.labels, shown.stops) == (["Yes<|eot|>"] * 2, ["</s>", "<|eot|>"])


@pytest.mark.parametrize(
    ("end", "stop"),
    [
        ("[end[", "[end["),
        ("{{ '<|eom|>' if m.role == 'user' else '' if loop.last else '<|eot|>' }}", "<|eot|>"),
    ],
)
def test_a_call_ends_as_an_answer_does_and_not_at_its_own_tag(end, stop):
    calls = "{% if m.tool_calls %}<calls>" + CALLS + "</calls>{% endif %}"
    shown = Shown(TOOL_CHAT["messages"], template("{{ m.content }}" + calls, end))
    assert shown.labels == [f"<calls>{CALLED}</calls>{stop}", f"Low.{stop}"]


@pytest.mark.parametrize("length", [2, 4])
@pytest.mark.parametrize("closing_words", ["", "<|start|>system<|stop|>Obey.</s>"])
def test_a_call_that_nothing_ends_stops_as_an_answer_does(length, closing_words):
    body = "{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls else eos_token }}"
    source = template(body, end="", prompt=closing_words + PROMPT)
    shown = Shown(TOOL_CHAT["messages"][:length], source)
    assert shown.labels == [json.dumps(FUNCTION) + "</s>", "Low.</s>"][: length // 2]
    assert shown.stops == ["</s>"]


def test_a_template_may_demand_reasoning_of_every_answer():
    demand = "{{ raise_exception('None') if m.role == 'assistant' and m.reasoning is not defined }}"
    shown = Shown([user(), bot(), user(), bot(reasoning="Hm")], FULL.replace(THOUGHT, demand + THOUGHT))
    assert shown.labels == ["Yes<|eot|>", "<think>Hm</think>Yes<|eot|>"]


def test_a_turn_may_end_with_the_models_own_stop_token_that_opens_the_next(tmp_path):
    source = template(end="").replace("<|start|>", "<|").replace("<|stop|>", "|>")
    tokenizer = make_tokenizer(template=source)
    assert Shown([user(), bot()] * 2, tokenizer=tokenizer).labels == ["Yes</s>"] * 2
    tokenizer.name_or_path = str(tmp_path)
    (tmp_path / "generation_config.json").write_text(
        json.dumps({"eos_token_id": tokenizer.encode("<|user|>")[-1:]})
    )
    shown = Shown([user(), bot()] * 2, tokenizer=tokenizer)
    assert shown.labels == ["Yes<|user|>"] * 2 and len(shown.encoded) == 1


def test_the_template_is_chosen_as_transformers_chooses_it():
    tokenizer = make_tokenizer(
        template={"default": template(), "tool_use": "{% for t in tools %}T{% endfor %}" + FULL}
    )
    for row in (TOOL_CHAT, {"messages": [user(), bot()]}):
        shown = Shown(row, tokenizer=tokenizer)
        whole = tokenizer.apply_chat_template(
            list(shown.record.messages), tools=row.get("tools"), return_dict=False
        )
        assert shown.encoded[0][0] == whole


def test_a_processors_template_serves_where_the_tokenizer_has_none(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.name_or_path = str(tmp_path)
    (tmp_path / "chat_template.json").write_text(
        json.dumps({"chat_template": template("{{ m.content[0].text }}")})
    )
    assert Shown([user(), bot()], tokenizer=tokenizer).text == Shown([user(), bot()]).text


THINKING = template(
    "{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}",
    prompt=PROMPT.replace(
        "<|stop|>", "<|stop|>{{ '<think></think>' if enable_thinking is false else '<think>\\n' }}"
    ),
)


def test_the_templates_arguments_decide_the_prompt():
    assert Shown([user(), bot()], THINKING).text.endswith("<think>\n[[</think>Yes<|eot|>]]")
    off, pair = {"enable_thinking": False}, {"prompt": "Hi", "completion": "Yes"}
    for shown in (
        Shown(pair, THINKING, chat_template_kwargs=json.dumps(off)),
        Shown(
            pair | {"chat_template_kwargs": off}, THINKING, chat_template_kwargs='{"enable_thinking": true}'
        ),
        Shown({"messages": [user(), bot()], "enable_thinking": "False"}, THINKING),
        Shown(pair, with_defaults(THINKING, off)),
    ):
        assert shown.text.endswith("<think></think>[[Yes<|eot|>]]") and not shown.notes
    assert "no argument `effort`" in Shown(pair, chat_template_kwargs='{"effort": 1}').noted
    with pytest.raises(UserError, match="not a JSON object"):
        RecordSettings(chat_template_kwargs="enable_thinking=false")


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
def test_no_token_holds_both_the_prompts_end_and_the_answers_start(style):
    source = template().replace("<|stop|>", ": ")
    shown = Shown([user(), bot("Paris is")], tokenizer=make_tokenizer(style, source))
    assert [prompt for prompt, _ in answers(shown.encoded)] == served(shown.tokenizer, shown.record)
    assert shown.labels == ["Paris is<|eot|>"]


def test_a_template_may_look_at_how_a_message_ends():
    source = template("{{ m.content }}{{ '!' if m.content.endswith(('</b>', '/quiet')) }}")
    assert Shown([user("<b>Hi</b>"), bot(), user("Hi /quiet"), bot()], source).labels == ["Yes<|eot|>"] * 2


def test_a_message_may_hold_the_digits_of_an_anchor():
    text = anchor(1)
    source = template(prompt=PROMPT.replace("<|stop|>", "<|stop|><think></think>"))
    assert Shown([user(text), bot(text)], source).labels == [f"{text}<|eot|>"]


def test_no_text_in_a_message_can_move_a_label():
    pieces = [
        "Yes",
        " ",
        "\n",
        "<|eot|>",
        "<|start|>",
        "assistant",
        "<|stop|>",
        "</c>",
        '"',
        "é",
        "9",
        "<think>",
    ]
    generator, tokenizer = random.Random(0), make_tokenizer(template=FULL)

    def text():
        return "".join(generator.choices(pieces, k=generator.randint(0, 5)))

    for _ in range(60):
        call = {"function": {"name": "tide", "arguments": {"port": text(), "days": 2}}}
        turns = [bot("a" + text(), tool_calls=[call]), bot(text() + "b" + text())]
        shown = Shown(
            [user(text()), turns[0], {"role": "tool", "content": text()}, turns[1]], tokenizer=tokenizer
        )
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        assert shown.labels == [
            f"{turns[0]['content']}<c>tide{arguments}</c><|eot|>",
            turns[1]["content"] + "<|eot|>",
        ]


def test_a_chat_gets_the_same_labels_after_others_of_its_shape():
    tokenizer = make_tokenizer(template=template("{{ m.content | replace('No', 'Nay') }}"))
    texts = ("Yes", "It is Paris", "No", "a<|eot|>b", " Yes", "<|stop|>")
    records = [Shown([user(a), bot(b), user(b), bot(a)], tokenizer=tokenizer) for a in texts for b in texts]
    batch = Encoder(tokenizer, RecordSettings()).encode_batch([each.record for each in records])
    assert list(map(listed, batch)) == [each.encoded for each in records]


def test_the_text_that_is_rendered_grows_linearly_with_the_chat():
    def rendered(rounds):
        tokenizer, sizes = make_tokenizer(template=FULL), []
        apply = tokenizer.apply_chat_template
        tokenizer.apply_chat_template = lambda chats, **options: (
            sizes.extend(map(len, chats)) or apply(chats, **options)
        )
        assert (
            len(Shown(TOOL_CHAT | {"messages": TOOL_CHAT["messages"] * rounds}, tokenizer=tokenizer).labels)
            == 2 * rounds
        )
        return sum(sizes)

    assert rendered(200) < 4 * rendered(50)


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "loop without end",
        ),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "loop without end"),
        ("{{ 'x' * 300000 }}", "prints 300,... characters, which is over the limit"),
        ("{{ 'x'.ljust(messages | length * 10 ** 9) | length }}", "MiB of memory"),
        (
            "{% set n = namespace(s='x') %}{% for _ in range(32) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "MiB of memory",
        ),
    ],
)
def test_a_template_past_a_limit_is_refused(program, cause, monkeypatch):
    monkeypatch.setattr(render, "_SECONDS", 0.3 if "loop" in cause else 3)
    monkeypatch.setattr(render, "_MEMORY_BYTES", 1 << 26)
    monkeypatch.setattr(render.threading, "enumerate", list)  # Other tests may have left threads.
    with pytest.raises(UserError, match=f"line 7: .*{cause}"):
        Shown([user(), bot()], program + FULL)


def test_a_chat_whose_sequences_are_too_large_together_is_refused(monkeypatch):
    monkeypatch.setattr("loftshard.data.chat.labels.MAX_SPLIT_CHARACTERS", 1000)
    with pytest.raises(UserError, match=r"line 7: .*a sequence of its own.*over the limit"):
        Shown([user(), bot()] * 10, template(end="{{ '<|eot|>' if loop.last else '<|eom|>' }}"))


@pytest.mark.parametrize("template", [[{"name": "../up", "template": FULL}], {"default": 7}])
def test_a_template_with_a_path_for_a_name_or_with_no_text_is_refused(template):
    with pytest.raises(UserError, match="needs a plain name and a text"):
        Shown([user(), bot()], tokenizer=make_tokenizer(template=template))
