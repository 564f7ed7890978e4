"""Tokens that a model never learned: which rows are trained, and that they train as in plain PyTorch."""

import io
import math
from contextlib import redirect_stderr
from unittest.mock import patch

import pytest
import torch

from loftshard.format.reader import ModelFolder
from loftshard.quantize.settings import LoftqSettings
from loftshard.run.adapter import TrainedWeights
from loftshard.run.folder import Run
from prep.commands.loftq import run_loftq
from tests.support import reference, runs
from tests.support.matrices import draw
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.ranks import run_ranks
from tests.support.runs import column, read_metrics
from tests.support.shards import reshard
from train import untrained_tokens

STEPS = 3
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
BADAM = {"optimizer": "badam", "switch_every": 2, "block_order": "ascending"}
# Gemma ties its tables, scales its embeddings and caps its logits.
VARIANTS = {
    "rows": ("qwen2", {}),
    "whole embedding": ("qwen2", {"train_embeddings": True}),
    "whole head": ("qwen2", {"train_head": True}),
    "tied": ("gemma2", {}),
    "badam": ("gemma2", BADAM),
}
TOKEN = tiny_tokenizer().vocab
WRITTEN, READ = sorted([TOKEN["</s>"], TOKEN["3"]]), [TOKEN["7"]]
ROWS = {
    **{name: {HEAD: WRITTEN, EMBEDDING: READ} for name in ("rows", "whole embedding", "whole head")},
    **{name: {EMBEDDING: sorted(WRITTEN + READ)} for name in ("tied", "badam")},
}


def settings(root, name, out=None):
    family, flags = VARIANTS[name]
    paths = {"shards": root / family / "shards", "data": root / "sums.jsonl", "out": root / (out or name)}
    return {**paths, "steps": STEPS, **flags}


def on_three_ranks(world, root):
    with redirect_stderr(io.StringIO()) as said:
        for name in VARIANTS:
            runs.train(world, **settings(root, name))
    runs.train(world, 1, **settings(root, "badam", "resumed"))
    second = settings(root, "rows", "second") | {"data": root / "pairs.jsonl", "objective": "dpo"}
    runs.train(world, init_from=root / "rows", **second)
    untrained_tokens._CHUNK_ELEMENTS = 1000
    trainer = runs.trainer(world, **settings(root, "rows", "unused"))
    with patch("train.trainer.untrained_token_rows", return_value={}):
        runs.train(world, **settings(root, "rows", "no rows"))
    untrained_tokens._LEARNED_PROBABILITY = 1e-4  # which a random model passes
    sure = runs.trainer(world, **settings(root, "rows", "unused")).info.token_rows
    return said.getvalue(), untrained_tokens.sketch_rows(trainer.partitions, HEAD), sure


def on_one_rank(world, root):
    runs.train(world, resume=True, **settings(root, "badam", "resumed"))
    return runs.evaluate(world, shards=root / "qwen2" / "shards", run=root / "rows", data=root / "sums.jsonl")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("embeddings")
    for family in ("qwen2", "gemma2"):
        model, source = tiny_model(family), root / family / "source"
        embedding, head = model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data
        embedding[TOKEN["7"]] *= 1e-3
        embedding[[TOKEN["+"], TOKEN["y"]]] = (
            0  # an ordinary token that is only in prompts, and one not in the data
        )
        head[TOKEN["</s>"]] = head[TOKEN["z"]] + 0.02 * head[TOKEN["x"]]
        head[TOKEN["3"]] = head.mean(0)
        head[TOKEN["y"]] = 0
        model.save_pretrained(source)
        tiny_tokenizer().save_pretrained(source)
        stage_one = run_loftq(
            LoftqSettings(model=str(source), rank=4, calibration="none", out=root / family / "loftq")
        )
        reshard(stage_one, 3, root / family / "shards")
    runs.write_pairs(root / "sums.jsonl")
    (root / "pairs.jsonl").write_text('{"prompt": "3=", "chosen": "y", "rejected": "3"}')
    return root, run_ranks(3, on_three_ranks, root), run_ranks(1, on_one_rank, root)[0]


class WithRows(torch.nn.Module):
    def __init__(self, ids, width):
        super().__init__()
        self.ids, self.added = torch.tensor(ids), torch.nn.Parameter(torch.zeros(len(ids), width))

    def forward(self, table):
        return table.index_add(0, self.ids, self.added)


def trained_plainly(root, name):
    """Stock PEFT, in which a table is its weight with a parameter added to some rows."""
    given = settings(root, name)
    model = reference.peft_model(given["shards"])
    scales, tables = {}, {table: model.get_submodule(table.rpartition(".")[0]) for table in (EMBEDDING, HEAD)}
    for table, ids in ROWS[name].items():
        weight = model.get_parameter(table)
        weight.requires_grad_({EMBEDDING: "train_embeddings", HEAD: "train_head"}[table] in given)
        rows = WithRows(ids, weight.shape[1])
        scales[rows.added] = 100 * weight.square().mean().sqrt().item()
        for module in [each for each in tables.values() if each.weight is weight]:
            torch.nn.utils.parametrize.register_parametrization(module, "weight", rows)

    def block_of(visit):
        adapters = [p for key, p in model.model.layers[visit].named_parameters() if "lora_" in key]
        return [*adapters, *scales]

    steps = reference.examples_by_step(given["shards"], given["data"], STEPS)
    blocks, rates = (block_of, 2) if name == "badam" else (), column(read_metrics(root / name), "lr")
    assert min(scales.values()) > 1.5
    return model, tables, *reference.train_plainly(model, steps, rates, *blocks, lr_scales=scales)


@pytest.mark.parametrize("name", VARIANTS)
def test_just_the_untrained_rows_that_the_data_needs_train_as_in_plain_pytorch(job, name):
    root, metrics = job[0], read_metrics(job[0] / name)
    weights = TrainedWeights(ModelFolder(settings(root, name)["shards"]), Run(root / name))
    assert weights.rows == {table: ids for table, ids in ROWS[name].items() if table not in weights.trained}
    _, tables, losses, norms = trained_plainly(root, name)
    assert column(metrics, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(metrics, "grad_norm") == pytest.approx(norms, rel=1e-4)
    for table, module in tables.items():
        torch.testing.assert_close(weights.read(table).float(), module.weight, atol=3e-4, rtol=0)


def test_the_first_rank_names_the_tokens(job):
    first, *others = (said for said, *_ in job[1])
    assert "are trained too: '</s>', '3', '7'." in first and not any("trained too" in each for each in others)


def test_a_token_that_the_model_already_predicts_gets_no_row(job):
    assert all(sure == {EMBEDDING: READ} for *_, sure in job[1])


def test_the_rows_reach_an_evaluation_and_outlive_a_resume_on_one_rank(job):
    root = job[0]
    (examples,) = reference.examples_by_step(root / "qwen2" / "shards", root / "sums.jsonl", 1, batch_size=99)
    expected = reference.mean_loss(trained_plainly(root, "rows")[0], examples)
    assert job[2].loss == pytest.approx(expected.item(), rel=1e-5)
    resumed, whole = (column(read_metrics(root / name), "loss") for name in ("resumed", "badam"))
    assert resumed == pytest.approx(whole, rel=1e-5)


def test_dpo_starts_from_the_first_stages_rows_and_adds_its_own(job):
    root, shards = job[0], ModelFolder(job[0] / "qwen2" / "shards")
    first, start, second = (
        TrainedWeights(shards, Run(root / name), step)
        for name, step in (("rows", None), ("second", 0), ("second", None))
    )
    assert second.rows == {table: sorted([*ids, TOKEN["y"]]) for table, ids in ROWS["rows"].items()}
    assert all(torch.equal(first.read(table), start.read(table)) for table in second.rows)
    assert read_metrics(root / "second")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    # The chosen token's row moves one way, and the rejected one's the other.
    chosen, rejected = (second.read(HEAD) - start.read(HEAD))[[TOKEN["y"], TOKEN["3"]]]
    assert torch.cosine_similarity(chosen, rejected, 0) < -0.5


def test_no_table_is_gathered_for_backward(job):
    table_bytes = 2 * ModelFolder(job[0] / "qwen2" / "shards").manifest.parameter_by_name[HEAD].elements
    with_rows, without = (read_metrics(job[0] / name)[1]["gathered_bytes"] for name in ("rows", "no rows"))
    assert without <= with_rows < without + table_bytes / 4


def test_rows_that_are_cut_between_ranks_are_projected_whole(job):
    head = reference.stock_model(job[0] / "qwen2" / "shards").get_parameter(HEAD)
    expected = head @ torch.randn(80, 64, generator=torch.Generator().manual_seed(0))
    for _, sketch, *_ in job[1]:
        torch.testing.assert_close(sketch, expected)


def test_rows_that_only_resemble_each_other_raise_no_alarm():
    # A large shared direction, norms that vary threefold, and pairs as close as "a" and "an".
    table = draw(2000, 64) * torch.linspace(0.5, 1.5, 2000)[:, None] + 5
    table[1::2] = table[::2] + 0.3 * draw(1000, 64)
    assert untrained_tokens.untrained_rows(table, range(2000)) == []
