"""Preference pairs in the token store, in batches and in `train data`. The tokenizer has one token for each byte."""

import json

import pytest

from loftshard.base.errors import UserError
from loftshard.base.options import from_values
from loftshard.data.settings import DataSettings, RecordKind
from loftshard.data.sources import Sources
from tests.support.trl_reference import preferences
from train.data.sampler import Sampler
from train.data.show import show_data
from train.resolve import suited_objective
from train.settings import TrainSettings


def pair(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def test_long_answers_are_cut_and_pairs_that_compare_nothing_are_dropped(tokenized):
    useless = [
        pair("p", "a", "a"),
        pair("p", "a", ""),
        pair("p" * 8, "a", "b"),
        pair("pppp", "samea", "sameb"),
    ]
    data = tokenized([pair("pp", "a" * 20, "b"), *useless], kind=RecordKind.PAIRS, seq_len=8)
    assert [(len(ids), int(labels.sum())) for ids, labels in data.sequences(0)] == [(8, 6), (4, 2)]
    counts = data.counts
    assert (counts.pairs, counts.truncated, counts.truncated_tokens, counts.longest_record) == (1, 1, 15, 23)
    assert (counts.dropped_identical, counts.dropped_empty, counts.dropped_long_prompt) == (1, 1, 2)
    for row, remedy in zip(
        useless, ("identical", "two answers", "Raise --seq-len", "Raise --seq-len"), strict=True
    ):
        with pytest.raises(UserError, match=f"no usable example.*{remedy}"):
            tokenized([row], kind=RecordKind.PAIRS, seq_len=8)


@pytest.mark.parametrize("packing", [True, False])
def test_no_pair_is_parted_by_packing_ranks_or_micro_batches(jsonl, byte_tokenizer, packing):
    rows = preferences(23)
    sources = Sources([jsonl(rows[:9], "first.jsonl"), jsonl(rows[9:], "second.jsonl")])
    data = sources.tokenize(byte_tokenizer, DataSettings(kind=RecordKind.PAIRS, seq_len=40))
    seen, sizes = [], {"seq_len": 40, "batch_size": 7, "micro_batch_size": 2, "world_size": 3}
    for process_rank in range(3):
        sampler = Sampler(data, packing=packing, seed=0, process_rank=process_rank, **sizes)
        for batch in (b for step in range(sampler.steps_per_epoch) for b in sampler.step(step).micro_batches):
            answers = [rows[index][side] for index in batch.examples for side in ("chosen", "rejected")]
            assert (batch.label_edges[1:] - batch.label_edges[:-1]).tolist() == [
                len(text) + 1 for text in answers
            ]
            assert batch.input_ids.shape[1] <= (80 if packing else 40)
            seen += batch.examples
    assert sorted(seen) == list(range(23))


def test_train_data_recognizes_pairs_and_shows_both_answers(jsonl, byte_tokenizer, capsys):
    source = jsonl([pair("2+2=", "4", "five")])
    settings = suited_objective(source, DataSettings())().reading(DataSettings())
    show_data(source, byte_tokenizer, settings, as_json=False)
    shown = capsys.readouterr().out
    assert "1 pair," in shown and "2+2=[[4</s>]]" in shown and "2+2=[[five</s>]]" in shown
    show_data(source, byte_tokenizer, settings, as_json=True)
    assert json.loads(capsys.readouterr().out).items() >= {"pairs": 1, "tokens": 15}.items()
    with pytest.raises(UserError, match="give --objective dpo"):
        show_data(source, byte_tokenizer, DataSettings(), as_json=False)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"beta": 0.1}, "--beta belongs to --objective dpo"),
        ({"chosen_column": "good"}, "Add --objective dpo"),
        ({"objective": "dpo", "beta": 0.0}, "more than 0"),
        ({"objective": "dpo"}, "needs --data"),
    ],
)
def test_options_that_do_not_fit_the_objective_are_refused(values, cause):
    with pytest.raises(UserError, match=cause):
        from_values(TrainSettings, values)
