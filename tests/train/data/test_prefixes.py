"""A step in prefix trees has the same labels after the same tokens as in rows, on any ranks, and computes fewer."""

import json
import random
import string

import numpy as np
import pytest

from loftshard.data.batch import collate, collate_tree
from loftshard.data.settings import DataSettings, RecordKind
from train.data.sampler import Sampler
from train.data.show import show_data


def contexts(batch):
    """Each label with all the tokens that it sees, in the order of the labels."""
    ids, bounds = batch.input_ids.flatten().tolist(), batch.cu_seqlens.tolist()
    parents, seen = batch.tree.parents if batch.tree else [-1] * len(bounds[1:]), []
    for start, end, parent in zip(bounds, bounds[1:], parents, strict=False):
        before = seen[bounds[parent + 1] - 1] if parent >= 0 else ()
        seen += [(*before, *ids[start : token + 1]) for token in range(start, end)]
    assert batch.position_ids.flatten().tolist() == [len(each) - 1 for each in seen]
    return [
        (seen[at], target) for at, target in zip(batch.label_positions, batch.targets.tolist(), strict=True)
    ]


def test_random_sequences_keep_their_labels_and_have_each_long_prefix_once():
    generator = np.random.default_rng(0)
    for _ in range(100):
        start = generator.integers(2**18, size=8)
        ends = [
            generator.integers(2, size=generator.integers(6)) * 256 for _ in range(generator.integers(1, 9))
        ]
        sequences = [(np.concatenate([start, end]), generator.random(8 + len(end)) < 0.5) for end in ends]
        batch = collate_tree(sequences)
        assert contexts(batch) == contexts(collate([[each] for each in sequences]))
        distinct = {tuple(ids[: n + 1]) for ids, _ in sequences for n in range(len(ids))}
        assert batch.input_ids.numel() == len(distinct)
        assert batch.for_each_label(batch.distinct(batch.targets)).equal(batch.targets)
        assert len(batch.distinct(batch.targets)) == len(set(contexts(batch)))


def letters(generator, least, most=None):
    return "".join(generator.choices(string.ascii_letters, k=generator.randint(least, most or least)))


def records(kind, count=24):
    generator = random.Random(0)
    prompts = [letters(generator, 150), letters(generator, 90), ""]
    for number in range(count):
        prompt, (answer, other) = (
            prompts[number % 3] + letters(generator, 1, 9),
            (letters(generator, 1, 50) for _ in "ab"),
        )
        if kind is RecordKind.PAIRS:
            yield {"prompt": prompt, "chosen": answer, "rejected": other}
        else:
            yield {"text": prompt + answer} if number % 2 else {"prompt": prompt, "completion": answer}


def sampler(data, **changes):
    usual = {"seq_len": 256, "batch_size": 8, "micro_batch_size": 2, "packing": True, "seed": 0}
    return Sampler(data, **{"process_rank": 0, "world_size": 1, "shares_up_to": 256} | usual | changes)


def labels(steps, pairs):
    """Of pairs, by example and side."""
    found = []
    for batch in (batch for step in steps for batch in step.micro_batches):
        own, edges = contexts(batch), batch.label_edges
        sides = [(batch.examples[n // 2], n % 2, own[edges[n] : edges[n + 1]]) for n in range(len(edges) - 1)]
        found += sides if pairs else own
    return sorted(found)


def computed(steps):
    return sum(batch.input_ids.numel() for step in steps for batch in step.micro_batches)


@pytest.mark.parametrize("kind", [RecordKind.ANSWERS, RecordKind.PAIRS])
@pytest.mark.parametrize(
    ("world_size", "micro_batch_size", "packing"),
    [(1, 1, True), (1, 8, False), (2, 2, True), (3, 1, False), (9, 1, True)],
)
def test_a_step_is_the_same_as_in_rows_and_takes_no_more_passes(
    tokenized, kind, world_size, micro_batch_size, packing
):
    data = tokenized(records(kind), kind=kind)
    shape = {"world_size": world_size, "micro_batch_size": micro_batch_size, "packing": packing}
    trees, rows = (
        [sampler(data, process_rank=rank, shares_up_to=longest, **shape) for rank in range(world_size)]
        for longest in (256, 0)
    )
    totals = np.zeros(2)
    for index in range(rows[0].steps_per_epoch):
        shared, plain = ([each.step(index) for each in ranks] for ranks in (trees, rows))
        assert labels(shared, data.counts.pairs) == labels(plain, data.counts.pairs)
        (passes,) = {len(step.micro_batches) for step in shared}
        assert passes <= len(plain[0].micro_batches)
        assert {step.token_count for step in shared} == {plain[0].token_count}
        assert all(
            b.input_ids.numel() <= trees[0].tree_tokens for s in shared for b in s.micro_batches if b.tree
        )
        totals += computed(shared), computed(plain)
    assert totals[0] < totals[1] * (0.9 if world_size < 3 else 1.001)


def test_examples_with_one_prompt_meet_in_a_pass_and_ranks_get_equal_work(tokenized):
    generator = random.Random(0)
    prompts = [letters(generator, 200) for _ in range(2)]
    data = tokenized([{"prompt": prompts[n % 2], "completion": chr(65 + n) * 39} for n in range(8)])
    for world_size, sizes in ((1, [360, 360]), (2, [360]), (4, [280])):
        for rank in range(world_size):
            step = sampler(data, world_size=world_size, process_rank=rank).step(0)
            assert [batch.input_ids.numel() for batch in step.micro_batches] == sizes
    narrow, wide = sampler(data).forecast([256, 1024])
    assert (narrow.computed, wide.computed, wide.tokens, wide.largest_tree) == (1920, 720, 1920, 720)


@pytest.mark.parametrize(("shared", "own"), [(0, 40), (7, 20), (8, 500)])
def test_a_few_shared_tokens_leave_the_rows_as_they_are(tokenized, shared, own):
    data = tokenized([{"text": "s" * shared + chr(65 + n) * own} for n in range(16)])
    steps = [sampler(data, seq_len=512, shares_up_to=longest).step(0) for longest in (512, 0)]
    for found, expected in zip(*(step.micro_batches for step in steps), strict=True):
        assert not found.tree and found.input_ids.equal(expected.input_ids)


def test_train_data_says_what_share_is_saved(jsonl, byte_tokenizer, capsys):
    source = jsonl([{"prompt": "p" * 300, "completion": chr(65 + n) * 99} for n in range(4)])
    show_data(source, byte_tokenizer, DataSettings(), as_json=False)
    assert "Shared prefixes save up to 56% of the tokens" in capsys.readouterr().out
    for sharing, saving in ((True, 900 / 1600), (False, 0)):
        show_data(source, byte_tokenizer, DataSettings(share_prefixes=sharing), as_json=True)
        assert json.loads(capsys.readouterr().out)["shared_prefix_saving"] == saving
