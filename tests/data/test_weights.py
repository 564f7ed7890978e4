"""Mixing sources by weight."""

import json
from collections import Counter

import pytest

from loftshard.data.settings import DataSettings
from loftshard.data.sources import training_sources
from tests.support.models import tiny_tokenizer


@pytest.fixture
def examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_tokenizer().save_pretrained("tokenizer")
    for name in ("a", "b", "c@2"):
        rows = (json.dumps({"prompt": f"{name} {n}", "completion": "x" * (n + 1)}) for n in range(20))
        (tmp_path / name).write_text("\n".join(rows))

    def sides(*names, seed=0, split=None):
        found = []
        for sources in training_sources(names, (), split, seed, DataSettings()):
            data = sources.tokenize(tmp_path / "tokenizer", DataSettings())
            ids = [tuple(data.sequences(index)[0].ids) for index in range(len(data))]
            assert (data.counts.examples, data.counts.tokens) == (len(ids), sum(map(len, ids)))
            assert data.lengths.tolist() == list(map(len, ids))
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


def test_held_out_records_are_neither_weighted_nor_trained_on(examples):
    (trained, held_out), (plain, same) = examples("a@2", split=0.2), examples("a", split=0.2)
    assert held_out == same and trained == plain + plain and not trained & held_out
