"""Reasoning is parted from the answer under every template, and only right answers match."""

import json

import pytest

from loftshard.base.errors import UserError
from loftshard.data import match
from loftshard.data.answers import Answer, AnswerReader
from loftshard.data.record import REASONING, Chat
from loftshard.data.settings import RecordSettings
from loftshard.data.tokenize.encode import Encoder
from loftshard.data.tokenize.tokenizer import load_tokenizer
from tests.data.test_encode import answers, listed
from tests.data.test_published_templates import TEMPLATES, tokenizer_for
from train.generate.printer import Printer

SOLVED = "She sells 9 eggs, for 9 * 2 = $<<9*2=18>>18.\n#### 18"
ASKED = {"role": "user", "content": "Tide?"}
THOUGHT, SAID = "The moon is new, é. " * 5 + "It ebbs.", "It is low at noon, é. " * 5 + "Go."
PLAIN = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|over|>{% endfor %}"
PLAIN += "{{ '<|assistant|>' * add_generation_prompt }}"


def reading(tokenizer):
    encoder = Encoder(tokenizer, RecordSettings(), lambda _: None)
    return encoder, AnswerReader(tokenizer, encoder)


def learned(encoder, **answer):
    """The prompt, and what a perfect model writes after it."""
    (found,) = answers(listed(encoder.encode(Chat((ASKED, {"role": "assistant", **answer}), (1,)))))
    return found


@pytest.mark.parametrize(
    "path", [path for path in TEMPLATES if "training" not in path.stem], ids=lambda path: path.stem
)
def test_a_model_that_writes_its_training_text_gives_its_answer(path, capsys):
    encoder, reader = reading(tokenizer_for(path.read_text(encoding="utf-8")))
    for message in ({}, {REASONING: THOUGHT}):
        try:
            prompt, written = learned(encoder, content=SAID, **message)
        except UserError as error:
            assert "enable_thinking" in str(error)
            continue
        answer, thinks = reader.read(prompt, written), THOUGHT in reader.spell(written)
        assert (answer.text.strip(), answer.reasoning, answer.finished) == (SAID, THOUGHT * thinks, True)
        if thinks:
            end = next(n for n in range(len(written)) if "moon" in reader.spell(written[:n]))
            assert reader.read(prompt, written[:end]) == Answer("", False, "The moon")
            printer = Printer(reader, prompt)
            for count in range(1, len(written) + 1):
                printer.show(written[:count])
            printer.finish(answer)
            assert capsys.readouterr() == (f"{SAID}\n", f"{THOUGHT}\n\n")


@pytest.mark.parametrize(
    ("opening", "closing", "in_prompt", "after"),
    [
        ("◁think▷", "◁/think▷", False, ""),
        ("Thought: ", "\nAnswer: ", False, ""),
        ("```thinking\n", "\n```\n", False, ""),
        ("## Thinking\n", "\n## Answer\n", True, ""),
        ("<|part|>think\n", "<|shut|>", True, ""),
        ("", "<|say|>", False, ""),
        ("<think>", "</think>Reply(", False, ")"),
    ],
)
def test_reasoning_is_parted_by_marks_of_any_form(opening, closing, in_prompt, after):
    reasoned = f"{opening}{{{{ m.thinking }}}}{closing}{{{{ m.content }}}}{after}"
    template = PLAIN.replace(
        "{{ m.content }}", f"{{% if m.thinking %}}{reasoned}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
    )
    encoder, reader = reading(
        tokenizer_for(template.replace("'<|assistant|>'", repr("<|assistant|>" + opening * in_prompt)))
    )
    said = "Low.\nAnswer: so\n```\nGo."
    assert reader.read(*learned(encoder, content=said)) == Answer(said, True)
    prompt, written = learned(encoder, content=said, **{REASONING: THOUGHT})
    assert reader.read(prompt, written) == Answer(said, True, THOUGHT)
    assert not opening or reader.read(prompt, written[:60]).text == ""
    # A reward function must be able to tell the two apart.
    whole = opening * (not in_prompt) + THOUGHT + closing + said + after
    parts = {"content": said, REASONING: THOUGHT} if "<" in closing else {"content": whole}
    assert reader.as_message(prompt, written) == {"role": "assistant", **parts}


def test_a_mark_at_which_the_template_cuts_earlier_answers_ends_the_reasoning():
    cut = "m.content if loop.last else m.content.split('</plan>')[-1]"
    encoder, reader = reading(tokenizer_for(PLAIN.replace("m.content", cut)))
    prompt, written = learned(encoder, content="<plan>Hm.</plan>low")
    assert reader.read(prompt, written) == Answer("low", True, "Hm.")
    assert reader.read(prompt, written[:8]).text == ""


def test_a_spelled_end_of_turn_does_not_cut_an_answer_that_only_resembles_it():
    encoder, reader = reading(tokenizer_for(PLAIN.replace("<|over|>", "\n###\n")))
    prompt, written = learned(encoder, content=SOLVED)
    ends = [count for count in range(1, len(written) + 1) if reader.spells_stop(written[:count])]
    assert ends == [len(written)] and reader.read(prompt, written) == Answer(SOLVED + "\n", True)


def test_generation_stops_where_the_template_for_images_does(tmp_path):
    tokenizer_for(PLAIN + "{# <|seen|> #}").save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": PLAIN.replace("over", "seen")}))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.decode(reading(tokenizer)[1].stop_ids) == "<|over|><|seen|></s>"


def test_an_end_of_turn_that_is_no_special_token_is_no_part_of_the_answer():
    tokenizer = tokenizer_for("")
    tokenizer.add_tokens(["<|over|>"])
    tokenizer.chat_template = PLAIN
    encoder, reader = reading(tokenizer)
    assert reader.read(*learned(encoder, content="<think>Hm.</think> low")) == Answer("low", True, "Hm.")
    assert reader.reference("<think>Hm.</think>low<|over|>\n") == "low"


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("Paris", [" Paris\n", r"It is \boxed{Paris}."], ["paris", "Paris.", "It is Paris", "", r"\boxed{Pairs}"]),
        ("42", [r"So \boxed{42}.", "6 * 7\n#### 42"], ["142", "not 42", r"\boxed{42x}"]),
        (
            SOLVED,
            ["Another way.\n#### 18", "#### $18.00", "So she makes $18.", r"9 + 9 = \boxed{18} in 1 day",
             "#### Step 1\nIt is 18", "#### 18 dollars", "The answer is 9, twice.\n#### 18"],
            ["18 eggs.\n#### 17", "#### -18", "It is 180", "It is 0.18", "18, or 19", "#### 17 or 18", ""],
        ),
        ("#### 1,000", ["1000", "It costs $1,000."], ["1", "100"]),
        (r"So \boxed{\frac{1}{2}}.", [r"\boxed{ 0.5 }", r"\frac{1}{2}"], [r"\boxed{\frac{1}{3}}", "2"]),
        (r"\boxed{7}", [r"\boxed{\sqrt{49}}"], [r"\boxed{7\pi}", r"\boxed{\sqrt{7}}", r"7, so \boxed{(}",
                                                r"#### 7\pi"]),
        ("#### 7", ["It is **7**.", r"\fbox{7}", r"\boxed{7\text{ m}}", "It is 7km", "#### 7\nThat took 2 steps"],
         [r"\boxed{7t}", r"\boxed{7\mathrm{i}}", r"It is 7\pi", "It is 7x", r"\boxed{} 7", "#### 8\nOr 7"]),
        (r"\boxed{2\pi r h}", [r"\boxed{2h\pi r}"], [r"\boxed{2\pi r}", r"\boxed{2\pi r t}"]),
        (r"\boxed{5\text{ cm}}", [r"\boxed{5}", r"\boxed{5\,\mathrm{cm}}"], [r"\boxed{5\text{ km}}", "#### 5 miles"]),
        ("1.6e-19", [r"\boxed{16\times10^{-20}}"], [r"\boxed{3.2\times10^{-19}}", r"\boxed{0}"]),
        ("2024-01-05", [r"\boxed{2024-01-05}"], [r"\boxed{2024-05-01}", r"\boxed{2018}"]),
    ],
)  # fmt: skip
def test_exact_match(reference, right, wrong):
    given = (reference, *right, *wrong)
    assert [text for text in given if match.is_match(Answer(text, True), reference)] == [reference, *right]
    assert not match.is_match(Answer(reference, False), reference)


def test_an_answer_that_cannot_be_computed_is_no_match(monkeypatch):
    monkeypatch.setattr(match, "_SECONDS", 0.3)
    assert not match.is_match(Answer(r"\boxed{9^{9^{9^{9^9}}}}", True), r"\boxed{7}")
    monkeypatch.undo()
    assert match.is_match(Answer(r"\boxed{7.0}", True), r"\boxed{7}")
