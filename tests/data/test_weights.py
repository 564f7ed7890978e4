"""Mixing sources by weight."""

import json
from collections import Counter
from pathlib import Path

import pytest

from loftshard.base.errors import UserError
from loftshard.data.settings import DataSettings, RecordKind
from loftshard.data.sources import training_sources
from loftshard.objectives.dpo import DPO
from tests.support.models import tiny_tokenizer
from tests.support.trl_reference import write_preferences
from train.batching import Batches
from train.data.order import Order
from train.reference import unscored_steps


@pytest.fixture
def examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_tokenizer().save_pretrained("tokenizer")
    for name in ("a", "b", "c@2"):
        rows = (json.dumps({"prompt": f"{name} {n}", "completion": "x" * (n + 1)}) for n in range(20))
        (tmp_path / name).write_text("\n".join(rows))

    def sides(*names, seed=0, split=None, epoch=0, packing=True, kind=RecordKind.ANSWERS):
        """What the steps of one epoch hold."""
        found, settings = [], DataSettings(kind=kind, completion_tokens=1)
        for sources in training_sources(names, (), split, seed, settings):
            data = sources.tokenize(tmp_path / "tokenizer", settings)
            order = Order(data, seq_len=64, batch_size=2, packing=packing, seed=seed)
            steps = range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)
            planned = [row for step in steps for row in order.rows(step)]
            rows = [[tuple(data.sequences(n)[0].ids) for n in row] for row in planned]
            ids = [each for row in rows for each in row]
            assert all(sum(map(len, row)) <= 64 or len(row) == 1 for row in rows)
            assert data.counts.examples == len(ids) == len({n for row in planned for n in row})
            assert epoch or data.counts.tokens == sum(map(len, ids))
            found.append(Counter(ids))
        return found

    return sides


def test_a_share_is_a_seeded_choice_and_a_multiple_repeats_every_example(examples):
    (whole,), (share,), (more,) = examples("a"), examples("a@0.3"), examples("a@2.5")
    assert share.total() == len(share) == 6 and share <= whole
    assert [share] == examples("a@.3") != examples("a@0.3", seed=1)
    assert more.keys() == whole.keys() and Counter(more.values()) == {2: 10, 3: 10}
    assert examples("a@0.3", "b") == [share + examples("b")[0]]
    assert examples("c@2")[0].total() == 20 and examples("c@2@2")[0].total() == 40


@pytest.mark.parametrize("how", [{}, {"packing": False}, {"kind": RecordKind.PROMPTS}])
def test_each_epoch_takes_another_share_so_that_all_are_taken_equally_often(examples, how):
    (a,), (b,) = examples("a", **how), examples("b", **how)
    epochs = [examples("b", "a@0.3", "c@2@0.05", "b@1.5", epoch=epoch, **how)[0] for epoch in range(10)]
    assert all(sum(each[ids] for ids in a) == 6 and each.total() == 57 for each in epochs)
    assert a <= sum(epochs[:4], Counter())
    total = sum(epochs, Counter())
    assert {total[ids] for ids in a} == {3} and {total[ids] for ids in b} == {25}


def test_dpo_scores_the_pairs_of_later_epochs_before_it_trains(examples, tmp_path):
    write_preferences(tmp_path / "pairs.jsonl", 20)
    settings = DPO().reading(DataSettings())
    data = training_sources(["pairs.jsonl@1.3"], (), None, 0, settings)[0].tokenize(
        Path("tokenizer"), settings
    )
    order = Order(data, seq_len=64, batch_size=2, packing=True, seed=0)
    steps = range(10 * order.steps_per_epoch)
    scored, trained = (
        {n for step in some for row in order.rows(step) for n in row}
        for some in (unscored_steps(Batches(DPO(), order, len(steps))), steps)
    )
    assert scored == trained and len(trained) == 40


@pytest.mark.parametrize("name", ["a@30%", "a@0,3", "hf:owner/name@main"])
def test_what_is_no_weight_gets_a_hint(examples, name):
    with pytest.raises(UserError, match="can only be the weight"):
        examples(name)


def test_held_out_records_are_neither_weighted_nor_trained_on(examples):
    (trained, held_out), (plain, same) = examples("a@2", split=0.2), examples("a", split=0.2)
    assert held_out == same and trained == plain + plain and not trained & held_out
