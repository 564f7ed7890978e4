"""Each example once an epoch, the same steps on any ranks, and labels that never cross an example."""

import itertools
import random

import numpy as np
import pytest
import torch

from tests.support.models import tiny_model
from train.data.packing import plan_rows
from train.data.sampler import Sampler

EOS = 2
SEQ_LEN = 48
COUNT = 41
both_ways = pytest.mark.parametrize("packing", [True, False])


@pytest.fixture
def data(tokenized):
    generator = random.Random(0)
    records = [
        {
            "prompt": f"{number:02}" + "p" * generator.randint(0, 5),
            "completion": "c" * generator.randint(1, 12),
        }
        for number in range(COUNT)
    ]
    return tokenized([*records, {"prompt": "p" * SEQ_LEN, "completion": "never seen"}], seq_len=SEQ_LEN)


def sampler(data, **changes):
    usual = {"batch_size": 5, "micro_batch_size": 2, "packing": True, "seed": 0}
    return Sampler(data, seq_len=SEQ_LEN, **{"process_rank": 0, "world_size": 1, **usual, **changes})


def segments(batch):
    """The tokens and labels of each segment that has labels, worked out from the tensors alone."""
    ids, positions = batch.input_ids.flatten().tolist(), batch.position_ids.flatten().tolist()
    edges = batch.cu_seqlens.tolist()
    targets = dict(zip(batch.label_positions.tolist(), batch.targets.tolist(), strict=True))
    assert (edges[0], edges[-1]) == (0, len(ids))
    assert set(range(0, len(ids), batch.input_ids.shape[1])) <= set(edges)
    assert batch.input_ids.shape[1] <= SEQ_LEN
    assert all(ids[position + 1] == target for position, target in targets.items())
    found = []
    for start, end in itertools.pairwise(edges):
        assert positions[start:end] == list(range(end - start))
        assert end - 1 not in targets
        if labels := [targets[position] for position in range(start, end) if position in targets]:
            found.append((ids[start:end], labels))
    return found


def content(*steps):
    return sorted(each for step in steps for batch in step.micro_batches for each in segments(batch))


@both_ways
def test_each_epoch_holds_each_example_once_with_its_eos_as_a_label_and_no_padding(data, packing):
    expected = sorted(
        (ids.tolist(), ids[mask].tolist()) for ((ids, mask),) in map(data.sequences, range(COUNT))
    )
    assert all(labels[-1] == EOS for _, labels in expected)
    one = sampler(data, packing=packing)
    for epoch in (0, 1, 1000):
        steps = [one.step(epoch * one.steps_per_epoch + index) for index in range(one.steps_per_epoch)]
        assert content(*steps) == expected
        assert all(step.label_count > 0 for step in steps)


@both_ways
@pytest.mark.parametrize(("world_size", "micro_batch_size"), [(1, 5), (2, 1), (2, 2), (3, 1), (7, 3)])
def test_a_step_is_the_same_on_any_ranks_and_all_make_equally_many_passes(
    data, packing, world_size, micro_batch_size
):
    alone = sampler(data, packing=packing)
    shape = {"packing": packing, "world_size": world_size, "micro_batch_size": micro_batch_size}
    ranks = [sampler(data, process_rank=process_rank, **shape) for process_rank in range(world_size)]
    for index in range(alone.steps_per_epoch + 1):
        steps = [each.step(index) for each in ranks]
        examples = content(*steps)
        assert examples == content(alone.step(index))
        assert len({len(step.micro_batches) for step in steps}) == 1
        for step in steps:
            assert step.label_count == sum(len(labels) for _, labels in examples)
            assert step.token_count == sum(len(ids) for ids, _ in examples)
            assert all(len(batch.input_ids) <= micro_batch_size for batch in step.micro_batches)


def test_a_rank_with_no_row_gets_a_pass_with_no_labels(tokenized):
    step = sampler(tokenized([{"text": "abc"}]), process_rank=2, world_size=3).step(4)
    (batch,) = step.micro_batches
    assert (step.label_count, segments(batch)) == (3, [])
    assert batch.cu_seqlens.dtype == torch.int32
    assert batch.targets.dtype == batch.label_positions.dtype == batch.input_ids.dtype == torch.int64


@both_ways
def test_a_step_depends_on_its_index_and_the_seed_alone(data, packing):
    used = sampler(data, packing=packing)
    forward = [content(used.step(index)) for index in range(12)]
    assert [content(sampler(data, packing=packing).step(index)) for index in range(12)] == forward
    assert [content(used.step(index)) for index in reversed(range(12))] == forward[::-1]
    assert content(used.step(used.steps_per_epoch)) != forward[0]
    assert content(sampler(data, packing=packing, seed=-1).step(0)) != forward[0]


def test_examples_get_new_neighbours_each_epoch(data):
    whole = sampler(data, batch_size=COUNT)
    first, second = ({frozenset(row.tolist()) for row in whole.rows(epoch)} for epoch in (0, 1))
    assert first != second


def test_without_shuffling_steps_follow_the_file(data):
    ordered = sampler(data, packing=False, shuffle=False)
    assert sorted(np.concatenate(ordered.rows(1))) == [5, 6, 7, 8, 9]


def test_a_packed_step_gives_the_loss_of_its_examples_one_by_one(data):
    model = tiny_model(dtype=torch.float64)
    (batch,) = sampler(data, micro_batch_size=5).step(0).micro_batches
    with torch.no_grad():
        logits = model(batch.input_ids, position_ids=batch.position_ids, use_cache=False).logits
        packed = (
            -logits.flatten(0, 1)[batch.label_positions].log_softmax(-1).gather(1, batch.targets[:, None])
        )
        alone = 0.0
        for ids, labels in segments(batch):
            scores = model(torch.tensor([ids])).logits[0, -len(labels) - 1 : -1]
            alone += torch.nn.functional.cross_entropy(scores, torch.tensor(labels), reduction="sum").item()
    assert packed.sum().item() == pytest.approx(alone, rel=1e-6)


def test_the_plan_has_as_few_rows_as_first_fit_decreasing():
    generator = np.random.default_rng(0)
    for _ in range(50):
        seq_len = int(generator.integers(2, 100))
        lengths = generator.integers(2, seq_len + 1, size=generator.integers(1, 200), dtype=np.uint32)
        rooms = []
        for length in sorted(lengths.tolist(), reverse=True):
            row = next((row for row, room in enumerate(rooms) if room >= length), len(rooms))
            rooms[row : row + 1] = [(rooms[row] if row < len(rooms) else seq_len) - length]
        plan = plan_rows(lengths, seq_len)
        assert plan.rows == len(rooms)
        assert sorted(plan.slot_lengths) == sorted(lengths)
        assert np.add.reduceat(plan.slot_lengths, plan.starts[:-1]).max() <= seq_len


@pytest.mark.parametrize("count", [7473, 1_000_000])
def test_packing_wastes_under_three_percent_on_lengths_like_gsm8ks(count):
    lengths = np.random.default_rng(0).lognormal(np.log(170), 0.35, count).clip(60, 550).astype(np.uint32)
    assert 1 - lengths.sum() / (plan_rows(lengths, 2048).rows * 2048) < 0.03
