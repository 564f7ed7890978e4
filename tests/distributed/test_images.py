"""Training on images with real ranks, beside stock transformers and PEFT on one chat at a time."""

import base64
import math

import pytest
import torch

from loftshard.data.record import images_in
from loftshard.data.settings import DataSettings, RecordKind
from loftshard.data.sources import Sources
from loftshard.data.tokenize.cache import tokenize
from tests.support import reference, rewards, runs
from tests.support.images import CHATS, make_vision_shards, said, stock_logprobs, write_records
from tests.support.ranks import run_ranks
from tests.support.runs import column
from train.data.order import Order

STEPS, SEQ_LEN = 3, 256
FAMILIES = ("qwen3_vl", "gemma3")
ANSWERS = ([said("assistant", "A cat.")], [said("assistant", "No idea.")])
PAIRS = [{"prompt": chat[:2], "chosen": ANSWERS[0], "rejected": ANSWERS[1]} for chat in CHATS[1:]]


def on_ranks(world, folder):
    found = {}
    for family in FAMILIES:
        common = {"shards": folder / family / "shards", "seq_len": SEQ_LEN}
        # With two rows in a step, a rank's pass often has no image.
        job = common | {
            "data": str(folder / "sft.jsonl"),
            "steps": STEPS,
            "batch_size": 2,
            "out": folder / family / "run",
        }
        if world.world_size > 1:
            runs.train(world, 1, **job, recompute="all", share_prefixes=False)
            continue
        found[family] = runs.train(world, **job, resume=True)
        found[family, "eval"] = runs.evaluate(world, **common, data=job["data"], run=job["out"])
    if world.world_size > 1:
        pairs = {"data": str(folder / "dpo.jsonl"), "objective": "dpo", "steps": 2, "out": folder / "dpo"}
        found["dpo"] = runs.train(world, **common, **pairs)
        sampling = {
            "objective": "grpo",
            "reward": rewards.named("token_sum"),
            "generations": 3,
            "max_new_tokens": 4,
        }
        tasks = {"data": str(folder / "grpo.jsonl"), "steps": 2, "batch_size": 3, "out": folder / "grpo"}
        shards = {"shards": folder / FAMILIES[0] / "shards", "seq_len": None}
        found["grpo"] = runs.train(world, **shards, **sampling, **tasks)
    return found


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for family in FAMILIES:
        make_vision_shards(folder / family, family, world_size=2)
    write_records(folder / "sft.jsonl", CHATS), write_records(folder / "dpo.jsonl", PAIRS)
    url = "data:image/png;base64," + base64.b64encode((folder / "1.png").read_bytes()).decode()
    write_records(
        folder / "grpo.jsonl", [{"prompt": "What?", "image": each} for each in ("0.png", url, None)]
    )
    return folder, run_ranks(2, on_ranks, folder)[0] | run_ranks(1, on_ranks, folder)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_begun_on_two_ranks_and_resumed_on_one_matches_stock_training(trained, family):
    (folder, found), shards = trained, trained[0] / family / "shards"
    model = reference.peft_model(shards, source=folder / family / "source")
    data = tokenize(str(folder / "sft.jsonl"), shards, DataSettings(seq_len=SEQ_LEN))
    order = Order(data, seq_len=SEQ_LEN, batch_size=2, packing=True, seed=0)

    def loss_of(examples):
        labels = [data.sequences(index)[0].supervised for index in examples]
        both = zip(examples, labels, strict=True)
        return -torch.cat(
            [stock_logprobs(model, shards, CHATS[index], folder, own) for index, own in both]
        ).mean()

    adam = torch.optim.AdamW(
        trainable := [p for p in model.parameters() if p.requires_grad], weight_decay=0.0
    )
    assert len(found[family]) == STEPS
    for step, row in enumerate(found[family]):
        (loss := loss_of([int(index) for own in order.rows(step) for index in own])).backward()
        norm, adam.param_groups[0]["lr"] = torch.nn.utils.clip_grad_norm_(trainable, 1.0), row["lr"]
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        adam.step()
        adam.zero_grad()
    assert found[family, "eval"].loss == pytest.approx(loss_of(range(len(CHATS))).item(), rel=1e-4)


def test_preferences_are_scored_with_their_images(trained):
    (folder, found), shards = trained, trained[0] / FAMILIES[-1] / "shards"
    model = reference.peft_model(shards, source=shards.parent / "source")
    data = tokenize(str(folder / "dpo.jsonl"), shards, DataSettings(kind=RecordKind.PAIRS))
    sums = [
        stock_logprobs(
            model, shards, pair["prompt"] + pair["chosen"], folder, data.sequences(index)[0].supervised
        ).sum()
        for index, pair in enumerate(PAIRS)
    ]
    first, second = column(found["dpo"], "loss")
    assert found["dpo"][0]["logp_chosen"] == pytest.approx(torch.stack(sums).mean().item(), rel=1e-5)
    assert first == pytest.approx(math.log(2), rel=1e-5) and second < first


def test_completions_are_sampled_and_trained_with_their_images(trained):
    (folder, found), shards = trained, trained[0] / FAMILIES[0] / "shards"
    assert all(row["logprob_gap"] < 1e-4 and row["grad_norm"] > 0 for row in found["grpo"])
    (sample, _), settings = (
        runs.read_metrics(folder / "grpo", "completions.jsonl"),
        DataSettings(kind=RecordKind.PROMPTS),
    )
    assert len(sample["completions"]) == 3
    data = Sources([str(folder / "grpo.jsonl")]).tokenize(shards, settings)
    for index in (0, 1):
        ((_, _, image),) = images_in(data.prompt(index))
        assert images_in(data.sequences(index)[0])[0].image.read() == (folder / f"{index}.png").read_bytes()
        assert not isinstance(image.source, bytes) and data.tasks[index].prompt.images == [image]
    assert [task.columns["image"] for task in data.tasks] == ["0.png", None, None]
