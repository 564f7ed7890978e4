"""Families through all three stages on 2 ranks, beside `from_pretrained` and the merged export."""

import traceback
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from loftshard.data.settings import DataSettings
from loftshard.data.tokenize.cache import tokenize
from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from loftshard.format.matrix import view_lora
from loftshard.format.reader import ModelFolder
from loftshard.model.moe import QuantizedExperts
from tests.support import reference, runs
from tests.support.models import load_stock
from tests.support.ranks import run_ranks
from tests.support.shards import make_shards

# Each gives ZeRO-3 something new to gather. tests/model and tests/export have the others, in one process.
NAMES = [
    "llama",  # tied embeddings
    "opt",  # projections outside the layers
    "falcon",  # its own linear layer
    "bloom",  # a norm on the embeddings, and no packing
    "openai-gpt",  # transposed matrices, and learned positions
    "qwen2_moe",  # a shared expert
    "deepseek_v3",  # dense and MoE layers in one model
    "gpt_oss",  # transposed experts with biases, and attention sinks
    "qwen3_5",  # a tower, and gated delta layers
    "falcon_h1",  # Mamba-2 beside attention
    "lfm2",  # short convolutions
    "gemma4",  # a wrapper that embeds the tokens itself
]
RESUMED = ["qwen3_5", "falcon_h1"]
PAIRS = 6
IDS = torch.randint(3, 260, (1, 20), generator=torch.Generator().manual_seed(0))


def logits_of(trainer):
    """The stock forward, under ZeRO-3. Hooks gather the parameters, whichever module is called."""
    with trainer.optimizer.engine_for(0).evaluating():
        return trainer.partitions.model.causal_lm(input_ids=IDS, use_cache=False).logits


def one_step(world, folder, data):
    """All the examples in one step. Notes which experts a label's gradient can reach."""
    trainer = runs.trainer(
        world,
        shards=folder / "shards",
        data=data,
        out=folder / "run",
        steps=1,
        batch_size=PAIRS,
        recompute="1",
    )
    before = logits_of(trainer)
    reached = {}
    for path, module in trainer.partitions.model.causal_lm.named_modules():
        if isinstance(module.forward, QuantizedExperts):
            module.register_forward_hook(noting_experts(reached.setdefault(path, set())), with_kwargs=True)
    trainer.train()
    world.sum(0)
    found = {"before": before, "after": logits_of(trainer), "reached": reached}
    trainer.close()
    return found | {
        "packing": trainer.info.packing,
        "loss": runs.read_metrics(folder / "run")[0]["loss"],
    }


def noting_experts(reached):
    def hook(_, args, kwargs, output):
        chosen = [*args, *kwargs.values()][1]
        if output.requires_grad:
            output.register_hook(lambda gradient: reached.update(chosen[gradient.any(1)].flatten().tolist()))

    return hook


def every_family(world, root, data):
    found = {}
    for folder in sorted(root.glob("*/*")):
        try:
            found[folder] = one_step(world, folder, data)
        except Exception:  # on both ranks alike, so one family's fault does not hide the others' results
            found[folder] = traceback.format_exc()
    for folder in (root / family / "4" for family in RESUMED):
        values = {"shards": folder / "shards", "data": data, "steps": 2, "batch_size": 2}
        runs.train(world, out=folder / "straight", **values)
        runs.train(world, out=folder / "resumed", stop_after=1, **values)
        runs.train(world, out=folder / "resumed", resume=True, **values)
    return found


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    data = runs.write_pairs(root / "pairs.jsonl", PAIRS)
    for family in NAMES:
        for bits in (16, 4):
            make_shards(root / family / str(bits), family, 2, bits=bits, iters=1)
    ranks = run_ranks(2, every_family, root, data)

    def result(family, bits):
        folder = root / family / str(bits)
        for found in ranks:
            assert isinstance(found[folder], dict), found[folder]
        tokens = tokenize(data, folder / "shards", DataSettings(seq_len=64))
        first, second = (found[folder] for found in ranks)
        reached = {path: experts | second["reached"][path] for path, experts in first["reached"].items()}
        examples = [reference.labelled(tokens, index) for index in range(PAIRS)]
        return SimpleNamespace(**first | {"reached": reached}, folder=folder, examples=examples)

    return result


def load(folder):
    model = load_stock(folder, dtype=torch.float32, attn_implementation="eager")
    return model.requires_grad_(False)


def merged(run, name, /, **details):
    return load(
        export(
            ExportSettings(
                run.folder / "shards", out=run.folder / name, base="quantized", dtype="float32", **details
            )
        )
    )


def assert_same(model, logits, run=None):
    torch.testing.assert_close(logits, model(input_ids=IDS).logits, atol=2e-5, rtol=1e-4)
    if run:
        assert run.loss == pytest.approx(reference.mean_loss(model, run.examples).item(), rel=2e-6)


@pytest.mark.parametrize("family", NAMES)
def test_at_16_bits_logits_and_loss_equal_from_pretrained(trained, family):
    run = trained(family, 16)
    assert_same(load(run.folder / "source"), run.before, run)
    if family != "falcon":  # which depends on the version of transformers
        assert run.packing == (family not in ("bloom", "openai-gpt"))


@pytest.mark.parametrize("family", NAMES)
def test_at_4_bits_logits_and_loss_equal_the_merged_export(trained, family):
    run = trained(family, 4)
    assert_same(merged(run, "before"), run.before, run)
    assert_same(merged(run, "after", run=run.folder / "run"), run.after)
    assert (run.after - run.before).abs().max() > 1e-2


@pytest.mark.parametrize("family", NAMES)
def test_one_step_moves_every_adapter_that_received_tokens(trained, family):
    run = trained(family, 4)
    shards, adapter = (
        ModelFolder(run.folder / "shards"),
        load_file(run.folder / "run" / "adapter.safetensors"),
    )
    for layer in shards.manifest.layers:
        change = adapter[layer.lora_name] - shards.read(layer.lora_name)
        for matrix in layer.matrices:
            assert (matrix.bits, matrix.lora_rank) == (4, min(4, matrix.rows))
            expected = run.reached[matrix.name.rpartition(".")[0]] if matrix.experts else {0}
            for factor in view_lora(change, matrix):
                moved = factor.reshape(matrix.experts or 1, -1).any(1).nonzero().flatten().tolist()
                assert moved and set(moved) == expected, matrix.name


@pytest.mark.parametrize("family", RESUMED)
def test_a_resumed_run_ends_as_one_that_never_stopped(trained, family):
    folder = trained(family, 4).folder
    straight, resumed = (load_file(folder / name / "adapter.safetensors") for name in ("straight", "resumed"))
    torch.testing.assert_close(resumed, straight, atol=0, rtol=0)
