"""An untied model with tokens that it never learned: the warning, and training its tables in full."""

import io
from contextlib import redirect_stderr

import pytest
import torch
from safetensors.torch import load_file

from loftshard.quantize.settings import LoftqSettings
from prep.commands.loftq import run_loftq
from tests.support import reference, runs
from tests.support.matrices import draw
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.ranks import run_ranks
from tests.support.runs import column
from tests.support.shards import reshard
from train.data import untrained_tokens

STEPS = 3
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
VARIANTS = {(): {}, (EMBEDDING,): {"train_embeddings": True}, (HEAD,): {"train_head": True}}
VARIANTS[EMBEDDING, HEAD] = {"train_embeddings": True, "train_head": True}


def train_variants(world, root, data):
    found = {}
    for index, (tables, flags) in enumerate(VARIANTS.items()):
        with redirect_stderr(io.StringIO()) as said:
            metrics = runs.train(
                world, shards=root / "shards", data=data, out=root / f"{index}", steps=STEPS, **flags
            )
        warnings = [line for line in said.getvalue().splitlines() if "untrained" in line]
        found[tables] = metrics, warnings, root / f"{index}"
    untrained_tokens._CHUNK_ELEMENTS = 1000
    trainer = runs.trainer(world, shards=root / "shards", data=data, out=root / "unused")
    return found, untrained_tokens.sketch_rows(trainer.partitions, HEAD)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("embeddings")
    model, tokenizer = tiny_model("qwen2"), tiny_tokenizer()
    embedding, head, token = model.get_parameter(EMBEDDING), model.get_parameter(HEAD), tokenizer.vocab
    with torch.no_grad():
        embedding[token["7"]] *= 1e-3
        embedding[[token["+"], token["z"]]] = 0  # one only in prompts, and one not in the data
        head[token["</s>"]] = head[token["z"]] + 0.02 * head[token["y"]]
        head[token["3"]] = head.mean(0)
    model.save_pretrained(root / "source")
    tokenizer.save_pretrained(root / "source")
    settings = LoftqSettings(model=str(root / "source"), rank=4, calibration="none", out=root / "loftq")
    shards, data = reshard(run_loftq(settings), 3, root / "shards"), runs.write_pairs(root / "pairs.jsonl")
    return shards, data, run_ranks(3, train_variants, root, data)


@pytest.mark.parametrize("trained", VARIANTS)
def test_the_first_rank_names_the_tokens_and_the_flag_for_each_frozen_table(job, trained):
    first, *others = (found[trained][1] for found, _ in job[2])
    token = tiny_tokenizer().vocab
    expected = {
        HEAD: (f"2 supervised token(s): '</s>' (id 2), '3' (id {token['3']}).", "--train-head"),
        EMBEDDING: (f"1 supervised token(s): '7' (id {token['7']}).", "--train-embeddings"),
    }
    frozen = [parts for table, parts in expected.items() if table not in trained]
    for warning, (names, flag) in zip(first, frozen, strict=True):
        assert names in warning and flag in warning
    assert not any(others)


def test_rows_that_are_cut_between_ranks_are_projected_whole(job):
    head = reference.stock_model(job[0]).get_parameter(HEAD)
    expected = head @ torch.randn(80, 64, generator=torch.Generator().manual_seed(0))
    for _, sketch in job[2]:
        torch.testing.assert_close(sketch, expected)


def test_rows_that_only_resemble_each_other_raise_no_alarm():
    # A large shared direction, norms that vary threefold, and pairs as close as "a" and "an".
    table = draw(2000, 64) * torch.linspace(0.5, 1.5, 2000)[:, None] + 5
    table[1::2] = table[::2] + 0.3 * draw(1000, 64)
    assert untrained_tokens.untrained_rows(table, range(2000)) == []


@pytest.mark.parametrize("trained", list(VARIANTS)[1:])
def test_untied_tables_train_as_in_plain_pytorch(job, trained):
    shards, data, results = job
    metrics, _, run = results[0][0][trained]
    model = reference.peft_model(shards)
    for name in trained:
        model.get_parameter(name).requires_grad_()
    steps = reference.examples_by_step(shards, data, STEPS)
    losses, norms = reference.train_plainly(model, steps, column(metrics, "lr"))
    assert column(metrics, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(metrics, "grad_norm") == pytest.approx(norms, rel=1e-4)
    saved = load_file(run / "adapter.safetensors")
    assert saved.keys() & {EMBEDDING, HEAD} == set(trained)
    for name in trained:
        torch.testing.assert_close(
            saved[name], model.get_parameter(name).to(saved[name].dtype), atol=1e-3, rtol=0
        )
