"""Exports of what the trainer itself saved, against the trainer's own loss."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from loftshard.data.settings import DataSettings
from loftshard.data.tokenize.cache import tokenize
from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from tests.support import runs
from tests.support.ranks import run_ranks
from tests.support.reference import labelled, mean_loss
from tests.support.shards import make_shards


def train_and_evaluate(world, shards, data, run, settings):
    metrics = runs.train(world, shards=shards, data=data, out=run, steps=4, **settings)
    return metrics[0]["loss"], runs.evaluate(world, shards=shards, data=data, run=run).loss


@pytest.mark.parametrize(
    ("prepared", "settings", "formats"),
    [
        ({}, {"train_embeddings": True}, ["merged", "peft", "bnb"]),
        ({"bits": 16, "rank": 0}, {"optimizer": "badam", "switch_every": 2}, ["merged"]),
    ],
    ids=["adapters", "full weights"],
)
def test_an_export_has_the_trainers_loss(prepared, settings, formats, tmp_path):
    from peft import AutoPeftModelForCausalLM  # here, because each rank imports this module

    shards = make_shards(tmp_path, "llama", 2, {"hidden_size": 64, "intermediate_size": 128}, **prepared)
    data, run = runs.write_pairs(tmp_path / "data.jsonl", count=10), tmp_path / "run"
    before, after = run_ranks(2, train_and_evaluate, shards, data, run, settings)[0]
    assert before - after > 0.3
    tokenized = tokenize(data, shards, DataSettings(seq_len=64))
    examples = [labelled(tokenized, index) for index in range(10)]
    for format in formats:
        out = export(
            ExportSettings(shards, run, format, tmp_path / format, base="quantized", dtype="float32")
        )
        loader = AutoModelForCausalLM if format == "merged" else AutoPeftModelForCausalLM
        with torch.no_grad():
            loss = float(mean_loss(loader.from_pretrained(out, device_map="cpu"), examples))
        assert loss == pytest.approx(after, abs=0.01)  # the trainer computes in bf16
        assert "| steps | `4` |" in (out / "README.md").read_text()
