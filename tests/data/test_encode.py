"""Tokens equal the template's own, and labels are exactly what the model should write."""

import itertools
import json
import random
import re

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from loftshard.base.errors import UserError
from loftshard.data.record import Chat, Pair, Text
from loftshard.data.schema.columns import Columns
from loftshard.data.settings import RecordSettings
from loftshard.data.tokenize.encode import Encoder

# Each is written to behave as its family's template does. None marks the assistant's turns.
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA2 = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}{{ bos_token }}[INST] "
    "{% if loop.first and messages[0].role == 'system' %}<<SYS>>{{ messages[0].content }}<</SYS>>{% endif %}"
    "{{ m.content | trim }} [/INST]{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)
LLAMA3 = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}<|stop|>\n\n{% if m.tool_calls %}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|eom|>"
    "{% else %}{{ m.content | trim }}<|eot|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant<|stop|>\n\n{% endif %}"
)
# The system prompt moves to the last user's turn.
MISTRAL = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST]"
    "{% if loop.revindex <= 2 and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content }}[/INST]{% elif m.role == 'assistant' %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)
GEMMA = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}"
    "{% endif %}<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n{{ m.content | trim }}"
    "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
# Only the last turn keeps its reasoning, and gets an empty block if it has none.
QWEN3 = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% set parts = m.content.split('</think>') %}"
    "{% if m.role == 'assistant' and loop.last %}<think>\n"
    "{{ parts[0].replace('<think>', '') if parts[1:] }}\n</think>\n\n{% endif %}{{ parts[-1] }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PHI3 = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% else %}{{ eos_token }}{% endif %}"
)
# The last turn closes with another token than the earlier ones.
HARMONY = (
    "<|start|>system<|stop|>Be kind<|eom|>{% for m in messages %}<|start|>{{ m.role }}<|stop|>{{ m.content }}"
    "{{ '<|eot|>' if loop.last and m.role == 'assistant' else '<|eom|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant<|stop|>{% endif %}"
)
# The response closes with one token and the turn with another.
COMMAND = (
    "{% for m in messages %}<|start|>{{ m.role }}<|stop|>{{ m.content }}"
    "{{ '<|eom|>' if m.role == 'assistant' }}<|eot|>{% endfor %}<|start|>assistant<|stop|>"
)
NO_GENERATION_PROMPT = "{% for m in messages %}### {{ m.role }}:\n{{ m.content + eos_token }}{% endfor %}"
NO_END_OF_TURN = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}"

TEMPLATES = {
    "chatml": (CHATML, ["Yes<|im_end|>", "It is 42.<|im_end|>"]),
    "llama2": (LLAMA2, [" Yes </s>", " It is 42. </s>"]),
    "llama3": (LLAMA3, ["Yes<|eot|>", "It is 42.<|eot|>"]),
    "mistral": (MISTRAL, ["Yes</s>", "It is 42.</s>"]),
    "gemma": (GEMMA, ["Yes<end_of_turn>", "It is 42.<end_of_turn>"]),
    "qwen3": (QWEN3, ["<think>\n\n</think>\n\nYes<|im_end|>", "<think>\n\n</think>\n\nIt is 42.<|im_end|>"]),
    "phi3": (PHI3, ["Yes<|end|>", "It is 42.<|end|>"]),
    "harmony": (HARMONY, ["Yes<|eot|>", "It is 42.<|eot|>"]),
    "command": (COMMAND, ["Yes<|eom|><|eot|>", "It is 42.<|eom|><|eot|>"]),
    "no generation prompt": (
        NO_GENERATION_PROMPT,
        ["### assistant:\nYes</s>", "### assistant:\nIt is 42.</s>"],
    ),
    "no end of turn": (NO_END_OF_TURN, ["assistant:\nYes</s>", "assistant:\nIt is 42.</s>"]),
}
MARKERS = ["<|im_start|>", "<|im_end|>", "<|start|>", "<|stop|>", "<|eot|>", "<|eom|>", "[INST]", "[/INST]"]
MARKERS += ["<start_of_turn>", "<end_of_turn>", "<think>", "</think>"]
# Phi-3's tokens swallow the whitespace after them.
MARKERS += [AddedToken(f"<|{name}|>", rstrip=True) for name in ("system", "user", "assistant", "end")]


def make_tokenizer(style="bytes", template=None, bos=True):
    """Whole words as single tokens, in GPT-2's style or SentencePiece's. Its pad token is EOS."""
    tokenizer = Tokenizer(models.BPE())
    alphabet = [chr(code) for code in (0, 10, *range(33, 127))]
    if style == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Replace("▁", " ")
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(["Yes It is Yes Paris is It Paris user assistant"], trainer)
    steps = [processors.ByteLevel(trim_offsets=True)] if style == "bytes" else []
    steps += [processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])] if bos else []
    tokenizer.post_processor = processors.Sequence(steps)
    tokenizer.add_special_tokens(MARKERS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
    )


def chat(*texts, system=None):
    roles = itertools.cycle(("user", "assistant"))
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": role, "content": text} for text, role in zip(texts, roles, strict=False)]
    return Chat(tuple(messages), tuple(n for n, m in enumerate(messages) if m["role"] == "assistant"))


def listed(encoded):
    return [(ids.tolist(), supervised.tolist()) for ids, supervised in encoded.sequences + encoded.rejected]


def encode(tokenizer, record, **options):
    return listed(Encoder(tokenizer, RecordSettings(**options)).encode(record))


def answers(sequences):
    """Each run of labels, with all the tokens before it."""
    return [
        (ids[: run.start()], ids[run.start() : run.end()])
        for ids, supervised in sequences
        for run in re.finditer(rb"\x01+", bytes(supervised))
    ]


def labels(tokenizer, sequences):
    return [tokenizer.decode(learned) for _, learned in answers(sequences)]


def served(tokenizer, record):
    """transformers' prompt for each answer."""
    return [
        tokenizer.apply_chat_template(
            list(record.messages[:index]), add_generation_prompt=True, return_dict=False
        )
        for index in record.learned
    ]


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("family", TEMPLATES)
def test_each_answer_follows_its_served_prompt_and_a_chat_is_split_only_for_that(family, style):
    template, turns = TEMPLATES[family]
    tokenizer = make_tokenizer(style, template)
    # The user says the assistant's words too, so searching for an answer's text would mislabel.
    record = chat("Yes", "Yes", "It is 42.", "It is 42.", system=None if family == "gemma" else "Yes")
    encoded = encode(tokenizer, record)
    assert [prompt for prompt, _ in answers(encoded)] == served(tokenizer, record)
    assert labels(tokenizer, encoded) == turns
    assert encoded[-1][0][:2] != [tokenizer.bos_token_id] * 2
    if family in ("mistral", "qwen3", "harmony", "no end of turn"):
        assert len(encoded) == 2
    else:
        assert [ids for ids, _ in encoded] == [
            tokenizer.apply_chat_template(list(record.messages), return_dict=False)
        ]


@pytest.mark.parametrize("family", TEMPLATES)
def test_generation_is_fed_the_tokens_that_came_before_the_labels_in_training(family):
    tokenizer = make_tokenizer(template=TEMPLATES[family][0])
    encoder, encoded = Encoder(tokenizer, RecordSettings()), encode(tokenizer, Pair("It is", "Paris", "\n"))
    assert encoded == encode(tokenizer, chat("It is", "Paris"))
    ((prompt, learned),) = answers(encoded)
    assert encoder.encode_prompt("It is") == prompt and learned[-1] in encoder.stop_ids


def turns(each="", end="<|eot|>", prompt=""):
    return (
        "{% for m in messages %}<|{{ m.role }}|>" + each + "{{ m.content }}" + end + "{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>" + prompt + "{% endif %}"
    )


@pytest.mark.parametrize(
    "template",
    [
        turns(each="{{ '*' if loop.revindex > 5 }}"),
        turns(each="{{ '*' if loop.length > 6 and loop.first }}"),
        turns(each="{{ '*' if m.role == 'user' and loop.last }}"),
        turns(prompt="{{ '<think></think>' if '/quiet' in messages[-1].content }}"),
        turns(each="{{ m.content | length }}"),
        turns().replace(
            "{% if add_gen", "{{ '<|system|>Obey.<|eot|>' if add_generation_prompt }}{% if add_gen"
        ),
        turns().replace("<|{{ m.role }}|>", "{{ m.role }}: ").replace("<|assistant|>", "assistant: "),
    ],
    ids=[
        "old turns",
        "long chats",
        "last question",
        "a switch",
        "counted words",
        "a reminder",
        "a shared token",
    ],
)
def test_whatever_changes_as_a_chat_grows_each_answer_follows_its_served_prompt(template):
    tokenizer, generator = make_tokenizer(template=template), random.Random(0)
    texts = ("Yes", "It is Paris", "Paris /quiet")
    records = [chat(*generator.choices(texts, k=2 * generator.randint(1, 6))) for _ in range(30)]
    for record, encoded in zip(
        records, Encoder(tokenizer, RecordSettings()).encode_batch(records), strict=True
    ):
        assert [prompt for prompt, _ in answers(listed(encoded))] == served(tokenizer, record)
        written = [text.lstrip("0123456789") for text in labels(tokenizer, listed(encoded))]
        assert written == [record.messages[index]["content"] + "<|eot|>" for index in record.learned]


def test_a_tokenizer_with_no_offsets_and_no_marker_tokens_gives_the_same_labels():
    tokenizer = ByT5Tokenizer(chat_template=CHATML)
    assert labels(tokenizer, encode(tokenizer, chat("a", "Yes", "b", "It is 42."))) == TEMPLATES["chatml"][1]


def test_every_answer_is_learned_with_its_reasoning_though_later_prompts_lack_it():
    tokenizer = make_tokenizer(template=QWEN3)
    encoded = encode(tokenizer, chat("a", "<think>Hm</think>Yes", "b", "<think>So</think>No"))
    assert labels(tokenizer, encoded) == [
        "<think>\nHm\n</think>\n\nYes<|im_end|>",
        "<think>\nSo\n</think>\n\nNo<|im_end|>",
    ]
    assert "Hm" not in tokenizer.decode(encoded[1][0])


QUESTION, ANSWER = chat("a", "Yes").messages
THOUGHT, REASONED = {**ANSWER, "content": "<think>Hm</think>Yes"}, {**ANSWER, "reasoning_content": "Hm"}
OWN_PLACE = "{{ '<think>' + m.reasoning + '</think>' if m.reasoning }}"
STRIPPING = turns(prompt="<think>\n").replace("m.content", "m.content.split('</think>')[-1]")


@pytest.mark.parametrize(
    ("template", "answer", "written"),
    [
        (turns(prompt="<think></think>"), ANSWER, "Yes"),
        (turns(OWN_PLACE, prompt="<think>"), ANSWER, "</think>Yes"),
        (turns(OWN_PLACE, prompt="<think>"), REASONED, "Hm</think>Yes"),
        (turns(OWN_PLACE, prompt="<think>\n"), REASONED, "Hm</think>Yes"),
        (turns("{{ '</think>' if m.role == 'assistant' }}", prompt="<think>"), REASONED, "Hm</think>Yes"),
        (STRIPPING, ANSWER, "\n</think>\n\nYes"),
        (STRIPPING, THOUGHT, "Hm\n</think>\n\nYes"),
        (STRIPPING, REASONED, "Hm\n</think>\n\nYes"),
        (STRIPPING, REASONED | {"unlearned": {"reasoning_content": [(0, 2)]}}, "\n</think>\n\nYes"),
    ],
)
def test_a_thought_that_the_prompt_opens_is_filled_and_closed(template, answer, written):
    tokenizer, record = make_tokenizer(template=template), Chat((QUESTION, answer), (1,))
    ((ids, _),) = encoded = encode(tokenizer, record)
    (prompt,) = served(tokenizer, record)
    assert ids[: len(prompt)] == prompt and labels(tokenizer, encoded) == [written + "<|eot|>"]


def test_reasoning_is_not_learned_after_a_thought_that_both_prompt_and_turn_close():
    tokenizer = make_tokenizer(template=turns("{{ '</think>' if m.role == 'assistant' }}", prompt="</think>"))
    for answer in (THOUGHT, REASONED):
        with pytest.raises(UserError, match="message 2 has reasoning"):
            encode(tokenizer, Chat((QUESTION, answer), (1,)))


@pytest.mark.parametrize("answer", [THOUGHT, REASONED])
def test_reasoning_after_a_prompt_that_rules_it_out_is_refused_until_an_argument_decides(answer):
    tokenizer = make_tokenizer(
        template=turns(OWN_PLACE, prompt="{{ '<think></think>' if not enable_thinking }}")
    )
    record = Chat((QUESTION, answer), (1,))
    with pytest.raises(UserError, match=r"message 2 has reasoning.*enable_thinking"):
        encode(tokenizer, record)
    on, off = (
        encode(tokenizer, record, chat_template_kwargs={"enable_thinking": each}) for each in (True, False)
    )
    assert labels(tokenizer, on + off) == ["<think>Hm</think>Yes<|eot|>", "Yes<|eot|>"]


def test_a_greeting_for_which_there_is_no_prompt_is_not_learned():
    tokenizer = make_tokenizer(template="{{ messages[0].role }}" + CHATML)
    record = Chat(({**ANSWER, "content": "Hello"}, QUESTION, ANSWER), (0, 2))
    assert labels(tokenizer, encode(tokenizer, record)) == ["Yes<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "call"),
    [
        (LLAMA3, '{"name": "add"}<|eom|>'),
        (QWEN3, '<think>\n\n</think>\n\n<call>{"name": "add"}</call><|im_end|>'),
    ],
)
def test_a_tool_call_is_learned_and_the_tools_reply_is_not(template, call):
    tokenizer = make_tokenizer(template=template)
    question, answer = chat("a", "Yes").messages
    calling = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add"}}]}
    record = Chat((question, calling, {"role": "tool", "content": "42"}, answer), (1, 3))
    first, second = labels(tokenizer, encode(tokenizer, record))
    assert first == call
    assert "Yes" in second and "42" not in second


def test_awkward_turns_are_labelled_exactly():
    tokenizer = make_tokenizer(template=CHATML)
    inner = "a<|im_end|>\n<|im_start|>user\n😀"
    assert labels(tokenizer, encode(tokenizer, chat("q", inner, "unanswered"))) == [inner + "<|im_end|>"]
    skipping = Chat(chat("a", "No", "b", "Yes").messages, (3,))
    assert labels(tokenizer, encode(tokenizer, skipping)) == ["Yes<|im_end|>"]
    for template, turn in ((LLAMA3, "Yes<|eot|>"), (PHI3, "Yes <|end|>")):
        tokenizer = make_tokenizer(template=template)
        assert labels(tokenizer, encode(tokenizer, chat("q", "\n Yes "))) == [turn]


def calling(*names, content=""):
    calls = [{"function": {"name": name, "arguments": {"x": 1}}} for name in names]
    return {"role": "assistant", "content": content, "tool_calls": calls}


NO_THINKING = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
FIRST_CALL = CHATML.replace(
    "{{ m.content }}", "{{ m.tool_calls[0] | tojson if m.tool_calls else m.content }}"
)


SYSTEM, REPLY = {"role": "system", "content": "Rota"}, {"role": "tool", "content": "42"}


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        (
            CHATML.replace("in messages", "in messages if m.role != 'system'"),
            Chat((SYSTEM, QUESTION, ANSWER), (2,)),
            "message 1 .*`system`",
        ),
        (
            LLAMA3.replace("in messages", "in messages if m.role != 'tool'"),
            Chat((QUESTION, calling("add"), REPLY, ANSWER), (3,)),
            "message 3 .*`tool`",
        ),
        (
            CHATML.replace("in messages", "in messages[-2:]"),
            chat("a", "b", "c", "d"),
            "message 1 .*message 4 may rest",
        ),
        (CHATML.replace("m.content", "m.content[:30]"), chat("a" * 40, "b"), "message 1"),
        (CHATML, Chat((QUESTION, calling("add"), REPLY, ANSWER), (3,)), "message 2 .a tool call.*may rest"),
        (
            FIRST_CALL,
            Chat((QUESTION, calling("add", "cut")), (1,)),
            "message 2 .a tool call.*cannot be learned",
        ),
        (CHATML, Chat((QUESTION, ANSWER), (1,), ({"name": "add"},)), "the list of tools"),
    ],
)
def test_an_answer_that_rests_on_what_the_template_does_not_print_is_refused(template, record, cause):
    with pytest.raises(UserError, match=f"the chat: the chat template does not print .*{cause}"):
        encode(make_tokenizer(template=template), record)


@pytest.mark.parametrize(("template", "answer"), [(NO_THINKING, THOUGHT), (CHATML, REASONED)])
def test_reasoning_that_the_template_drops_is_refused_until_thinking_is_turned_off(template, answer):
    tokenizer, notes = make_tokenizer(template=template), []
    plain, reasoned = Chat((QUESTION, ANSWER), (1,)), Chat((QUESTION, answer), (1,))
    with pytest.raises(UserError, match="has reasoning, which the chat template does not print"):
        Encoder(tokenizer, RecordSettings()).encode_batch([plain, reasoned])
    off = RecordSettings(chat_template_kwargs='{"enable_thinking": false}')
    (ids, _), (lenient, _) = (
        encoder.encode(reasoned).sequences[0]
        for encoder in (
            Encoder(tokenizer, off, notes.append),
            Encoder(tokenizer, RecordSettings(), strict=False),
        )
    )
    assert ids.tolist() == lenient.tolist() and len(notes) == 1 and "thinking is turned off" in notes[0]


@pytest.mark.parametrize(
    ("template", "record", "warning"),
    [
        (LLAMA3, Chat((QUESTION, calling("add", content="Wait")), (1,)), "the text beside a tool call"),
        (QWEN3, Chat((QUESTION, THOUGHT, QUESTION, THOUGHT), (1, 3)), None),
        (
            CHATML.replace("m.content", "m.content if loop.last else m.content.split('[/MUSE]')[-1]"),
            chat("a", "[MUSE]Hm[/MUSE]Yes", "b", "No"),
            None,
        ),
        (QWEN3, Chat((QUESTION, calling("add", "cut", content="Wait")), (1,)), None),
        (CHATML, Chat((QUESTION, ANSWER, QUESTION, calling("add")), (1,)), None),
        ("{{ tools | tojson }}" + CHATML, Chat((QUESTION, ANSWER), (1,), ({"name": "add"},)), None),
        (
            CHATML,
            Chat((SYSTEM | {"content": '{"name": "add"}'}, QUESTION, ANSWER), (2,), ({"name": "add"},)),
            None,
        ),
    ],
)
def test_a_part_of_an_answer_that_the_template_has_no_place_for_is_counted(template, record, warning):
    notes = []
    encoded = Encoder(make_tokenizer(template=template), RecordSettings(), notes.append).encode_batch(
        [record] * 2
    )
    assert [each.omitted_messages for each in encoded] == [bool(warning)] * 2
    assert [warning in note for note in notes] == ([True] if warning else [])


# Calls, replies and the answer are one turn. The model asks for a reply by opening it. One with no call is left out.
INLINE_REPLIES = (
    "{% set last = namespace(calls=none, role=none) %}{% for m in messages %}{% if m.role != 'tool' %}"
    "{% if m.role != last.role %}<|im_start|>{{ m.role }}\n{% endif %}{{ m.content }}{% for call in m.tool_calls %}"
    "<call>{{ call.function.name }}</call>{% endfor %}{% if m.tool_calls %}<|start|>"
    "{% elif loop.last or loop.nextitem.role != 'tool' %}<|im_end|>{% endif %}"
    "{% set last.calls = m.tool_calls %}{% set last.role = m.role %}{% elif last.calls %}"
    "{{ '<|start|>' if loop.previtem.role == 'tool' }}{{ m.content | tojson }}<|stop|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt and last.role == 'user' %}<|im_start|>assistant\n{% endif %}"
)


def test_a_reply_inside_the_assistants_turn_is_not_learned():
    tokenizer = make_tokenizer(template=INLINE_REPLIES)
    replies = [{"role": "tool", "content": text} for text in ('a "secret"', "Yes")]
    record = Chat((QUESTION, calling("add", "cut"), *replies, ANSWER, QUESTION, ANSWER), (1, 4, 6))
    assert labels(tokenizer, encode(tokenizer, record)) == [
        "<call>add</call><call>cut</call><|start|>",
        "Yes<|im_end|>",
        "Yes<|im_end|>",
    ]


def test_a_template_may_want_a_calls_arguments_as_text():
    tokenizer = make_tokenizer(
        template=QWEN3.replace("call.function | tojson", "call.function.name + call.function.arguments")
    )
    (turn,) = labels(tokenizer, encode(tokenizer, Chat((QUESTION, calling("add")), (1,))))
    assert turn.endswith('<call>add{"x": 1}</call><|im_end|>')


@pytest.mark.parametrize(
    ("template", "turn"),
    [(LLAMA3, '{"name": "add", "arguments": {}}<|eom|>'), (CHATML, '{"name":"add"}<|im_end|>')],
)
def test_sharegpts_call_is_the_templates_own_or_else_stays_as_typed(template, turn):
    turns = [{"from": "human", "value": "a"}, {"from": "function_call", "value": '{"name":"add"}'}]
    tokenizer = make_tokenizer(template=template)
    encoded = encode(tokenizer, Columns(RecordSettings(), print).record("here", {"conversations": turns}))
    assert labels(tokenizer, encoded) == [turn]


def test_an_end_of_turn_that_is_no_token_gets_a_warning_and_is_a_stop_string():
    notes = []
    spelled = Encoder(
        make_tokenizer(template=CHATML.replace("im_end", "done")), RecordSettings(), notes.append
    )
    assert spelled.stop_text == "<|done|>" and "not a token" in notes[0]
    assert Encoder(make_tokenizer(template=CHATML), RecordSettings()).stop_text == ""


def test_text_that_has_been_through_a_template_gets_no_second_end():
    tokenizer = make_tokenizer(bos=False)
    for record in (Text("It is</s>\n"), Pair("It", " is</s>\n")):
        assert tokenizer.decode(encode(tokenizer, record)[0][0]) == "It is</s>\n"


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day():
    tokenizer = make_tokenizer(template="{{ strftime_now('%d %b %Y') }}" + CHATML)
    assert tokenizer.decode(encode(tokenizer, chat("a", "b"))[0][0]).startswith("26 Jul 2024")


def test_a_templates_refusal_names_the_record():
    record = Chat(chat("a", "b", system="c").messages, (2,), where="a.jsonl, line 7")
    with pytest.raises(UserError, match=r"a\.jsonl, line 7: the chat template fails: No system role"):
        encode(make_tokenizer(template=GEMMA), record)


def test_a_chat_needs_a_template_and_a_file_can_give_one(tmp_path):
    tokenizer = make_tokenizer()
    with pytest.raises(UserError, match="--chat-template FILE"):
        encode(tokenizer, chat("a", "Yes"))
    (tmp_path / "a.jinja").write_bytes(CHATML.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "a.json").write_text(json.dumps({"chat_template": CHATML}))
    for name in ("a.jinja", "a.json"):
        given = encode(tokenizer, chat("a", "Yes"), chat_template=tmp_path / name)
        assert given == encode(make_tokenizer(template=CHATML), chat("a", "Yes"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        ("[" * 100_000, "holds no chat template"),
        ("Hello", "holds no chat template"),
        ("{% for m in messages", "template fails"),
    ],
    ids=["missing", "nested", "no template", "cut"],
)
def test_a_bad_template_file_is_refused(tmp_path, content, cause):
    path = tmp_path / ("a.json" if str(content).startswith("[") else "a.jinja")
    if content:
        path.write_text(content)
    with pytest.raises(UserError, match=cause):
        encode(make_tokenizer(), chat("a", "b"), chat_template=path)


@pytest.mark.parametrize("bos", [True, False])
def test_text_has_one_bos_and_one_eos_and_every_token_after_the_first_is_a_label(bos):
    tokenizer = make_tokenizer(template=CHATML, bos=bos)
    ids = [*tokenizer("It is Paris")["input_ids"], tokenizer.eos_token_id]
    for text in ("It is Paris", "<s>" * bos + "It is Paris</s>"):
        assert encode(tokenizer, Text(text)) == [(ids, [False] + [True] * (len(ids) - 1))]


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
@pytest.mark.parametrize(
    "pair",
    [Pair("It is", " Paris"), Pair("It is ", "Paris"), Pair("It is Pa", "ris"), Pair("It", "Yes", "\n")],
)
def test_only_the_completion_and_eos_are_labels_and_no_token_straddles_the_join(style, pair):
    tokenizer = make_tokenizer(style)
    encoder = Encoder(tokenizer, RecordSettings())
    encoded = listed(encoder.encode(pair))
    ((prompt, _),) = answers(encoded)
    assert prompt == tokenizer(pair.prompt)["input_ids"] == encoder.encode_prompt(pair.prompt)
    assert labels(tokenizer, encoded) == [pair.separator + pair.completion + "</s>"]


def test_a_pair_skips_the_template_on_request_or_if_it_is_already_formatted():
    plain, templated = make_tokenizer(), make_tokenizer(template=CHATML)
    assert encode(templated, Pair("a", "b"), chat_template="none") == encode(plain, Pair("a", "b"))
    formatted = Pair("<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n", "b")
    assert encode(templated, formatted) == encode(plain, formatted)


def test_a_mixed_batch_keeps_its_order_and_empty_records_have_no_tokens():
    encoder = Encoder(make_tokenizer(template=CHATML), RecordSettings())
    records = [chat("a", "b"), Text(" "), Text("a"), Pair("a", ""), Pair("", "b"), Pair("c", "d"), chat("a")]
    batch = list(map(listed, encoder.encode_batch(records)))
    assert batch == [listed(encoder.encode(record)) for record in records]
    assert list(map(bool, batch)) == [True, False, True, False, False, True, False]
