"""Shared prefixes on real ranks: the losses of plain PyTorch on separate rows, from fewer tokens."""

import io
import json
import random
from contextlib import redirect_stderr
from unittest.mock import patch

import pytest

from tests.support import reference, runs
from tests.support.ranks import run_ranks
from tests.support.runs import column
from tests.support.shards import make_shards

STEPS, SEQ_LEN = 3, 128
# With tied tables, BAdam's last block has only the head's bias.
BIAS_ALONE = {
    "optimizer": "badam",
    "block_order": "descending",
    "train_head": True,
    "train_embeddings": True,
    "steps": 1,
}
PROMPTS = (
    "You add numbers, and answer with nothing but their sum. ",
    "Add them up, one after the other: ",
    "",
)


def write(path, pairs):
    """Plain text among them makes shared tokens labels of several examples."""
    draw, rows = random.Random(0), []
    for number in range(30):
        terms = [draw.randrange(3) for _ in range(draw.randint(1, 3))]
        prompt, answer = PROMPTS[number % 5 // 2] + "+".join(map(str, terms)) + "=", str(sum(terms))
        text = {"text": prompt + answer} if number % 3 else {"prompt": prompt, "completion": answer}
        rows.append({"prompt": prompt, "chosen": answer, "rejected": "no idea"} if pairs else text)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def on_ranks(world, folder):
    common = {"shards": folder / "shards", "seq_len": SEQ_LEN}
    found = {}

    def train(name, data, stop_after=None, **values):
        with redirect_stderr(io.StringIO()) as said:
            values = {"data": str(folder / data), "out": folder / name, "steps": STEPS} | common | values
            trainer, sizes = runs.trainer(world, **values), []
        trainer.model.layers[0].module.register_forward_pre_hook(
            lambda _, args: sizes.append(args[0].shape[:2].numel())
        )
        trainer.train(lambda: trainer.global_step == stop_after)
        trainer.close()
        world.barrier()
        found[name] = runs.read_metrics(folder / name), world.sum(sum(sizes))[0], said.getvalue()

    train("sft", "sft.jsonl", train_embeddings=True)
    train("resumed", "sft.jsonl", 1, train_embeddings=True, share_prefixes=False)
    train("resumed", "sft.jsonl", resume=True, share_prefixes=True, micro_batch_size=1, recompute="all")
    train("dropout", "sft.jsonl", lora_dropout=0.1, steps=1)
    with patch("loftshard.model.head.multiplies_plainly", return_value=False):
        train("stock head", "sft.jsonl", steps=1)
    for sharing in (True, False):
        train(
            f"bias {sharing}",
            "sft.jsonl",
            shards=folder / "tied" / "shards",
            **BIAS_ALONE,
            share_prefixes=sharing,
        )
        train(f"dpo {sharing}", "dpo.jsonl", objective="dpo", batch_size=3, share_prefixes=sharing)
        given = {"data": str(folder / "sft.jsonl"), "run": folder / "sft", "share_prefixes": sharing}
        found[f"evaluation {sharing}"] = runs.evaluate(world, **common, **given)
    return found


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefixes")
    shards = make_shards(folder, world_size=2)
    make_shards(folder / "tied", "phi", 2, {"tie_word_embeddings": True, "num_hidden_layers": 1})
    data, _ = write(folder / "sft.jsonl", False), write(folder / "dpo.jsonl", True)
    return shards, data, run_ranks(2, on_ranks, folder)[0]


def test_training_matches_plain_pytorch_and_resumes_with_or_without_sharing(trained):
    shards, data, found = trained
    model, steps = reference.peft_model(shards), reference.examples_by_step(shards, data, STEPS, SEQ_LEN)
    model.get_input_embeddings().requires_grad_()
    losses, norms = reference.train_plainly(model, steps, column(found["sft"][0], "lr"))
    for metrics, _, said in (found["sft"], found["resumed"]):
        assert column(metrics, "loss") == pytest.approx(losses, rel=1e-5)
        assert column(metrics, "grad_norm") == pytest.approx(norms, rel=1e-5)
        assert "Shared prefixes save about" in said
    assert found["sft"][1] < 0.7 * sum(len(ids) for step in steps for ids, _ in step)


def test_preferences_and_evaluation_are_the_same_without_sharing(trained):
    found = trained[2]
    (shared, fewer, _), (plain, tokens, said) = found["dpo True"], found["dpo False"]
    for key in ("loss", "grad_norm", "logp_chosen", "logp_rejected"):
        assert column(shared, key) == pytest.approx(column(plain, key), rel=1e-5)
    assert fewer < tokens / 2 and "refixes" not in said.replace(str(trained[0].parent), "")
    shared, plain = found["evaluation True"], found["evaluation False"]
    assert (shared.tokens, shared.token_accuracy) == (plain.tokens, plain.token_accuracy)
    assert shared.loss == pytest.approx(plain.loss, rel=1e-6)


def test_a_trained_bias_has_its_frozen_head_when_repeated_labels_are_weighed(trained):
    (shared,), (plain,) = (trained[2][f"bias {sharing}"][0] for sharing in (True, False))
    assert shared["grad_norm"] == pytest.approx(plain["grad_norm"], rel=1e-5) and plain["grad_norm"] > 0


def test_a_familys_own_head_finds_the_embedding_that_it_is_tied_to(trained):
    (metrics, _, said), usual = trained[2]["stock head"], trained[2]["sft"][0]
    assert metrics[0]["loss"] == pytest.approx(usual[0]["loss"], rel=1e-5) and "not a plain linear" in said


def test_dropout_is_named_as_the_reason_not_to_share(trained):
    assert "Prefixes are not shared: --lora-dropout" in trained[2]["dropout"][2]
