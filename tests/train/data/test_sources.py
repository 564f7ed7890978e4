"""Several sources, and --eval-split."""

import itertools
import json
import re
from collections import Counter

import pytest

from loftshard.base.errors import UserError
from loftshard.data.settings import DataSettings, RecordKind
from loftshard.data.sources import Sources, training_sources
from loftshard.data.split import Split, count_copies
from tests.support.models import tiny_tokenizer
from train.data.show import show_data

SETTINGS, TOKENIZER = DataSettings(seq_len=32), tiny_tokenizer()


def pairs(numbers):
    return [{"prompt": f"{n}=", "completion": "x" * (n % 5 + 1)} for n in numbers]


def texts(data):
    return [TOKENIZER.decode(data.sequences(n)[0][0], skip_special_tokens=True) for n in range(len(data))]


@pytest.fixture
def sides(byte_tokenizer):
    def divide(*names, share=0.25, seed=0):
        split = Split(names, SETTINGS, share, seed)
        return [
            texts(Sources(names, split, side).tokenize(byte_tokenizer, SETTINGS)) for side in (False, True)
        ]

    return divide


def test_sources_are_as_one_file_of_them_all_and_are_counted_apart(jsonl, byte_tokenizer, capsys):
    records = pairs(range(7)), [{"text": "é" * 40}, {"text": ""}]
    names = jsonl(records[0], "a.jsonl"), jsonl(records[1], "b.jsonl")
    joined, whole = (
        Sources(each).tokenize(byte_tokenizer, SETTINGS)
        for each in (names, [jsonl([*records[0], *records[1]])])
    )
    assert texts(joined) == texts(whole) and joined.counts == whole.counts
    assert joined.supervised_token_ids() == whole.supervised_token_ids()
    assert [line.partition(" example")[0] for line in joined.description("Data").splitlines()] == [
        "Data in total: 10",
        f"  {names[0]}: 7",
        f"  {names[1]}: 3",
    ]
    show_data(names, byte_tokenizer, SETTINGS, as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert [report["examples"], *(each["examples"] for each in report["sources"])] == [10, 7, 3]


def test_a_split_is_an_exact_share_whatever_the_files_order_and_format(jsonl, sides, tmp_path):
    records = pairs(range(40))
    trained, held_out = sides(jsonl(records))
    assert len(held_out) == 10
    assert sorted(trained + held_out) == sorted(row["prompt"] + row["completion"] for row in records)
    table = tmp_path / "rest.csv"
    table.write_text(
        "completion,prompt\n" + "".join(f"{r['completion']},{r['prompt']}\n" for r in records[:0:-1])
    )
    assert sorted(sides(str(table), jsonl(records[:1], "first.jsonl"))[1]) == sorted(held_out)
    assert set(sides(jsonl(records), seed=1)[1]) != set(held_out)


def test_nothing_that_is_held_out_is_also_trained_on(jsonl, sides):
    trained, held_out = sides(jsonl(pairs(range(30)), "a.jsonl"), jsonl(pairs(range(10, 20)) * 3, "b.jsonl"))
    assert len(trained) + len(held_out) == 60 and not set(trained) & set(held_out)
    assert 4 in Counter(held_out).values()
    # Each of these texts is three examples.
    trained, held_out = sides(jsonl([{"text": letter * 80} for letter in "abcd"]))
    assert len(held_out) == 3 and not set("".join(trained)) & set("".join(held_out))


def test_the_answers_to_one_prompt_stay_together_in_any_form(jsonl):
    def chat(*texts):
        roles = ("user", "assistant") * 2
        return {
            "messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        }

    def held_out(names, settings):
        (stream, *others) = Sources(names, Split(names, settings, 0.2, 0), held_out=True).records(settings)
        return Counter(re.search(r"<\d+>", repr(record))[0] for record in itertools.chain(stream, *others))

    prompts = [f"<{n}>" for n in range(20)]
    columns = jsonl(
        [{"prompt": p, "completion": answer} for p in prompts for answer in "ab"], "columns.jsonl"
    )
    chats = jsonl(
        [each for p in prompts for each in (chat(p, "c"), chat(p, "c", "Why?", "d"))], "chats.jsonl"
    )
    ranked = [{"prompt": p, "chosen": a, "rejected": b} for p in prompts for a, b in ("ab", "ac", "bc")]
    found = held_out([columns, chats], SETTINGS)
    assert list(found.values()) == [4] * 4
    # So a second stage is not evaluated on prompts that the first was trained on.
    assert held_out([jsonl(ranked)], DataSettings(kind=RecordKind.PAIRS)) == dict.fromkeys(found, 3)


@pytest.mark.parametrize("kind", [RecordKind.ANSWERS, RecordKind.PROMPTS])
@pytest.mark.parametrize("question", ["Line\n{}?", "A poem:"])
def test_given_held_out_data_is_found_among_the_trained_in_any_form(jsonl, kind, question):
    rows = [(question.format(n), f"It is\n{n}") for n in range(20)]
    settings, is_task = DataSettings(kind=kind), kind is RecordKind.PROMPTS
    trained = jsonl([{"prompt": asked, "completion": said} for asked, said in rows], "trained.jsonl")

    def turn(role, text):
        return {"role": role, "content": text.replace("\n", "\r\n"), "id": "m1"}

    chats = [{"messages": [turn("user", asked), turn("assistant", said)]} for asked, said in rows[:4]]
    held_out = jsonl(chats, "held-out.jsonl")

    def sides(**how):
        found = training_sources([trained], [held_out], None, 0, settings, **how)
        return [list(itertools.chain(*each.records(settings))) for each in found]

    assert sides(unseen=True)[1] == [] and count_copies(*reversed(sides())) == (4, 4)
    if "{}" in question or not is_task:
        assert list(map(len, sides(taken=True))) == [16, 4]


def test_a_prompt_that_many_records_share_does_not_upset_the_share(jsonl, sides):
    poems = [{"prompt": "A poem:", "completion": str(n)} for n in range(20)]
    assert len(sides(jsonl(poems))[1]) == 5
    assert {len(sides(jsonl(poems + pairs(range(20))), seed=seed)[1]) for seed in range(3)} == {10}


def test_each_side_gets_a_record_or_the_split_is_refused(jsonl, sides, byte_tokenizer):
    three = jsonl([*pairs(range(3)), {"text": ""}])
    assert [len(sides(three, share=share)[1]) for share in (0.01, 0.99)] == [1, 2]
    with pytest.raises(UserError, match="two different records"):
        sides(jsonl(pairs([1, 1]), "same.jsonl"))
    long = jsonl([{"prompt": letter * 40, "completion": "x"} for letter in "ab"], "long.jsonl")
    with pytest.raises(UserError, match=r"Raise --seq-len"):
        Sources([long], Split([long], SETTINGS, 0.5, 0), held_out=True).tokenize(byte_tokenizer, SETTINGS)
    with pytest.raises(UserError, match=r"empty\.jsonl holds no records"):
        sides(three, jsonl([], "empty.jsonl"))
