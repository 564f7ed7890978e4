"""With no flags: nothing is cut, a small data set gets enough steps, and held-out data is held out."""

import io
import json
from contextlib import redirect_stderr

import pytest
import torch

from loftshard.base.errors import UserError
from tests.support import reference, runs
from tests.support.ranks import run_ranks
from tests.support.runs import column, read_metrics
from tests.support.shards import make_shards
from train.data.sizes import BatchSize
from train.resolve import resolve_evaluation, resolve_training

DEFAULTS = {"seq_len": None, "batch_size": None}
LONG = {"prompt": "Count.", "completion": "1 " * 700}
DECAY = {"weight_decay": 30.0, "lr": 1e-2, "steps": 3}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def sums(numbers):
    return [{"prompt": f"{n} and 3?", "completion": f"It is {n + 3}."} for n in numbers]


def letters(each):
    """What is learned from some of these makes the others less likely."""
    return [{"prompt": str(number), "completion": letter * 40} for number, letter in enumerate(each)]


def train_each(world, root):
    shards, out = root / "shards", root / f"mixed-{world.world_size}"
    mixed = {"data": root / "mixed.jsonl", "eval_data": root / "overlapping.jsonl", **DEFAULTS}
    trainer = runs.trainer(world, shards=shards, steps=2, out=out, **mixed)
    sampler = trainer.batches.sampler
    epoch = [sampler.step(index) for index in range(sampler.steps_per_epoch)]
    with redirect_stderr(io.StringIO()) as said:
        trainer.train()
    trainer.close()
    if world.world_size == 1:
        runs.train(world, shards=shards, data=root / "sums.jsonl", out=root / "decayed", **DECAY)
        runs.train(world, 1, shards=shards, data=root / "sums.jsonl", out=root / "resumed", **DECAY)
        runs.train(world, shards=shards, data=root / "sums.jsonl", out=root / "resumed", resume=True, **DECAY)
        worse = {"eval_split": 0.2, "steps": 5, "lr": 0.02, "train_head": True, "out": root / "worse"}
        with redirect_stderr(said):
            runs.train(world, shards=shards, data=root / "letters.jsonl", **worse)
    return [step.label_count for step in epoch], said.getvalue()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("defaults")
    make_shards(root, model_details={"max_position_embeddings": 2048})
    write(root / "mixed.jsonl", [*sums(range(300)), LONG])
    write(root / "overlapping.jsonl", [*sums([0, 1, 300, 301]), {**sums([2])[0], "completion": "5"}])
    runs.write_pairs(root / "sums.jsonl")
    write(root / "letters.jsonl", letters("abcde"))
    return root


@pytest.fixture(scope="module")
def found(root):
    return [run_ranks(world_size, train_each, root)[0] for world_size in (1, 2)]


def tokenized(root, **values):
    job = resolve_training({"shards": root / "shards", **values})
    return job.settings, *job.tokenize()


def test_one_long_answer_is_learned_whole_and_costs_the_rest_no_steps_at_any_world_size(root, found):
    (labels, _), (on_two, _) = found
    answers = [row["completion"] for row in (*sums(range(300)), LONG)]
    assert labels == on_two and len(labels) == 38 and sum(labels) == sum(len(each) + 1 for each in answers)
    one, two = (column(read_metrics(root / f"mixed-{size}"), "loss") for size in (1, 2))
    assert one == pytest.approx(two, rel=1e-5)


@pytest.mark.parametrize(
    ("count", "flags", "size"),
    [
        (20, {}, (1, 3)),
        (300, {"batch_size": 8}, (8, 1024)),
        (3000, {}, (8, 83)),
        (3000, {"seq_len": 64}, (8, 64)),
    ],
)
def test_only_a_small_data_sets_default_batch_shrinks(root, tmp_path, count, flags, size):
    data = write(tmp_path / "data.jsonl", sums(range(count)))
    assert BatchSize.for_training(*tokenized(root, data=data, **flags)) == BatchSize(*size)


def test_text_is_split_and_an_answer_beyond_the_model_is_cut_only_on_request(root, tmp_path):
    counts = tokenized(root, data=write(tmp_path / "text.jsonl", [{"text": "a" * 5000}]))[1].counts
    assert (counts.seq_len, counts.examples, counts.truncated) == (1024, 5, 0)
    data = write(tmp_path / "long.jsonl", [{"prompt": "a", "completion": "b" * 3000}])
    with pytest.raises(UserError, match=r"longer than the model's 2,048 positions.*--seq-len 2048"):
        tokenized(root, data=data)
    assert tokenized(root, data=data, seq_len=2048)[1].counts.truncated == 1


def test_eval_takes_the_runs_length(root, found):
    def truncated(run):
        job = resolve_evaluation({"shards": root / "shards", "run": root / run, "data": root / "mixed.jsonl"})
        return job.tokenize()[0].counts.truncated

    assert (truncated("mixed-1"), truncated("decayed")) == (0, 1)


def test_what_is_trained_on_is_not_held_out(root, found):
    tokens = sum(len(row["completion"]) + 1 for row in sums([300, 301]))
    assert column(read_metrics(root / "mixed-2", "eval.jsonl"), "tokens") == [tokens, tokens]
    job = resolve_evaluation({"shards": root / "shards", "run": root / "mixed-2"})
    assert job.tokenize()[0].counts.supervised_tokens == tokens


@pytest.mark.parametrize(
    ("count", "given", "sides"), [(100, 100, [95, 5]), (100, 20, [80, 20]), (2, 2, [1, 1])]
)
def test_held_out_data_that_is_all_in_the_data_is_taken_out_of_it(root, tmp_path, count, given, sides):
    data, held_out = (write(tmp_path / f"{n}.jsonl", sums(range(n))) for n in (count, given))
    _, *parts = tokenized(root, data=data, eval_data=held_out)
    first, second = ({each.sequences(n)[0].ids.tobytes() for n in range(len(each))} for each in parts)
    assert [len(first), len(second)] == sides and not first & second
    with pytest.raises(UserError, match="same single record"):
        tokenized(root, data=(one := write(tmp_path / "one.jsonl", sums([1]))), eval_data=one)


def test_a_run_that_got_worse_recommends_no_export_and_its_split_cannot_drift(root, found):
    assert "No step has lowered" in found[0][1] and found[0][1].count("train export") == 1
    job = resolve_evaluation({"shards": root / "shards", "run": root / "worse"})
    job.tokenize()
    write(root / "letters.jsonl", letters("abcdefghij"))
    with pytest.raises(UserError, match="does not give the held-out tokens"):
        resolve_evaluation({"shards": root / "shards", "run": root / "worse"}).tokenize()


def test_weight_decay_is_adamws_on_what_training_has_added(root, found):
    model, metrics = reference.peft_model(root / "shards"), read_metrics(root / "decayed")
    adapter = {name: p for name, p in model.named_parameters() if p.requires_grad}
    added = {name: torch.zeros_like(p, requires_grad=True) for name, p in adapter.items()}
    adam, losses = torch.optim.AdamW(added.values(), weight_decay=DECAY["weight_decay"]), []

    def shifted(input_ids):
        values = {name: p.detach() + added[name] for name, p in adapter.items()}
        return torch.func.functional_call(model, values, kwargs={"input_ids": input_ids})

    for examples, row in zip(
        reference.examples_by_step(root / "shards", root / "sums.jsonl", 3), metrics, strict=True
    ):
        adam.param_groups[0]["lr"] = row["lr"]
        adam.zero_grad()
        (loss := reference.mean_loss(shifted, examples)).backward()
        torch.nn.utils.clip_grad_norm_(added.values(), 1.0)
        adam.step()
        losses.append(loss.item())
    assert column(metrics, "loss") == pytest.approx(losses, rel=1e-5)
    assert (root / "resumed/adapter.safetensors").read_bytes() == (
        root / "decayed/adapter.safetensors"
    ).read_bytes()
