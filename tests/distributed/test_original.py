"""`--base original` scores and generates with the very model that an export holds."""

import json
import re
from pathlib import Path

import pytest
import torch

from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from loftshard.format.reader import ModelFolder
from loftshard.model.padded import run_padded
from loftshard.run.folder import Run
from tests.support import reference, runs
from tests.support.models import load_stock
from tests.support.ranks import run_ranks
from tests.support.shards import make_shards
from train.load import load_whole, open_weights
from train.settings import ModelSettings, WeightsSettings

FAMILIES = ("gpt2", "mixtral")  # transposed matrices and tied tables; stacks of experts
PAIR = {"prompt": "1+1=", "chosen": "2", "rejected": "11"}


def resident_kib_of_merged_weights():
    mappings = re.findall(r"/#\d+ \(deleted\)\n(?:.*\n)+?Rss: +(\d+)", Path("/proc/self/smaps").read_text())
    return list(map(int, mappings))


def train_and_score(world, root):
    found = {}
    for family in FAMILIES:
        both = {"shards": root / family / "shards", "data": root / "data.jsonl"}
        runs.train(world, steps=2, lr=2e-2, train_head=True, out=root / family / "run", **both)
        found[family] = runs.evaluate(world, run=root / family / "run", base="original", **both)
    both["data"] = root / "pairs.jsonl"
    found["pairs"] = runs.evaluate(world, run=root / family / "run", base="original", **both)
    return found, resident_kib_of_merged_weights()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("original")
    for family in FAMILIES:
        make_shards(root / family, family, bits=2)
    runs.write_pairs(root / "data.jsonl")
    (root / "pairs.jsonl").write_text(json.dumps(PAIR))
    return root, *run_ranks(2, train_and_score, root)[1]


def exported(folder):
    out = export(ExportSettings(folder / "shards", folder / "run", out=folder / "export", base="original"))
    return load_stock(out, dtype=torch.float32)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_loss_and_the_logits_are_the_exports(job, family):
    root, found, _ = job
    folder, stock = root / family, exported(root / family)
    (examples,) = reference.examples_by_step(folder / "shards", root / "data.jsonl", 1, batch_size=99)
    assert found[family].loss == pytest.approx(reference.mean_loss(stock, examples).item(), rel=1e-5)
    settings = WeightsSettings(folder / "run", base="original")
    weights = open_weights(ModelFolder(folder / "shards"), Run(folder / "run"), settings, ModelSettings())
    model, ids = load_whole(ModelSettings(), weights, torch.device("cpu")), examples[0][0][None]
    torch.testing.assert_close(run_padded(model, ids, None, None, None, True)[1], stock(ids).logits)


@torch.no_grad()
def test_the_reference_of_a_pair_is_the_source(job):
    root, found, _ = job
    folder = root / FAMILIES[-1]
    (root / "chosen.jsonl").write_text(json.dumps({"prompt": PAIR["prompt"], "completion": PAIR["chosen"]}))
    (examples,) = reference.examples_by_step(folder / "shards", root / "chosen.jsonl", 1)
    source = load_stock(folder / "source", dtype=torch.float32)
    gain = reference.mean_loss(source, examples) - reference.mean_loss(exported(folder), examples)
    assert found["pairs"].details["reward_chosen"] == pytest.approx(
        0.1 * gain.item() * found["pairs"].tokens, rel=1e-3
    )


def test_no_merged_layer_stays_in_memory(job):
    assert job[2] and not any(job[2])
