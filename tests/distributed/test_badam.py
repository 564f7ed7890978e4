"""BAdam on 1 and 2 ranks, on LoRA and on full weights, against a plain PyTorch BAdam."""

import gc
import time

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from loftshard.format.matrix import view_matrix
from loftshard.format.reader import ModelFolder
from tests.support import reference, runs
from tests.support.ranks import run_ranks
from tests.support.runs import column
from tests.support.shards import make_shards, reshard

STEPS, K = 9, 2
BADAM = {"optimizer": "badam", "switch_every": K, "steps": STEPS, "schedule": "constant", "batch_size": 3}
LORA = {**BADAM, "block_order": "descending"}
FULL = {
    **BADAM,
    "block_order": "ascending",
    "layers_per_block": 2,
    "train_embeddings": True,
    "train_head": True,
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("badam")
    details = {
        "family": "qwen2",
        "model_details": {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3},
    }
    for name, settings in (("lora", {}), ("full", {"bits": 16, "rank": 0, "alpha": None})):
        reshard(make_shards(folder / name, **details, **settings), 2, folder / f"{name}-2")
        (folder / name / "shards").rename(folder / f"{name}-1")
    return folder, runs.write_pairs(folder / "pairs.jsonl")


def train_all(world, folder, data):
    found = {}
    for name, settings in (("lora", LORA), ("full", FULL)):
        common = {"shards": folder / f"{name}-{world.world_size}", "data": data, **settings}
        out = folder / f"{name}-run-{world.world_size}"
        found[name] = runs.train(world, out=out, **common)
        found[f"{name} evaluation"] = runs.evaluate(world, shards=common["shards"], data=data, run=out)
        found[f"{name} watched"] = watch(world, out=folder / "unused", **{**common, "compute": "bf16"})
        # Step 3 is in the middle of the second block. Two ranks stop there, and one rank finishes.
        stopped = folder / f"{name}-stopped"
        stop_after = 3 if world.world_size == 2 else None
        found[f"{name} resumed"] = runs.train(world, stop_after, out=stopped, resume=True, **common)
    return found


def watch(world, **settings):
    """For each step: what changed, what has optimizer state, where backward went, and the memory in tensors."""
    trainer = runs.trainer(world, **{**settings, "lr": 5e-2, "schedule": "constant"})
    optimizer, rows, reached = trainer.optimizer, [], set()
    partitions = optimizer.partitions
    for index, layer in enumerate(partitions.model.layers):
        layer.module.register_forward_hook(
            lambda _, __, out, i=index: reached.add(i) if out.requires_grad else None
        )
    for index in range(2 * K * len(optimizer.plan.blocks) + 1):
        engine = optimizer.engine_for(index)
        before = {name: p.ds_tensor.clone() for name, p in partitions.parameters.items()}
        reached.clear()
        trainer.step()
        masters = {name: partitions.value(name).clone() for name in engine.names}
        state = engine.deepspeed.optimizer.optimizer.state
        row = {
            "block": set(engine.names),
            "moments": sum(entry["exp_avg"].numel() for entry in state.values()),
            "expected moments": sum(master.numel() for master in masters.values()),
            "backward": set(reached),
        }
        del engine, state
        optimizer.engine_for(index + 1)
        after = {name: p.ds_tensor for name, p in partitions.parameters.items()}
        row["changed"] = {
            n for n in before if not torch.equal(before[n].view(torch.int16), after[n].view(torch.int16))
        }
        row["landed"] = all(torch.equal(after[name], master.bfloat16()) for name, master in masters.items())
        del before, masters
        rows.append({**row, "bytes": tensor_bytes()})
    optimizer.close()
    return rows


def tensor_bytes():
    # gloo's thread lets go of a collective's tensor after the caller has gone on, and needs the GIL to do so.
    torch.distributed.barrier()
    time.sleep(0.02)
    gc.collect()
    tensors = (thing for thing in gc.get_objects() if type(thing) in (torch.Tensor, torch.nn.Parameter))
    tensors = filter(
        torch.is_floating_point, tensors
    )  # The next step's tokens are held too, and their number varies.
    return sum({(storage := t.untyped_storage()).data_ptr(): storage.nbytes() for t in tensors}.values())


@pytest.fixture(scope="module")
def results(job):
    return {world_size: run_ranks(world_size, train_all, *job)[0] for world_size in (2, 1)}


@pytest.fixture(scope="module")
def plain(job):
    folder, data = job
    steps = reference.examples_by_step(folder / "lora-1", data, STEPS, batch_size=3)
    lora = reference.peft_model(folder / "lora-1")
    lora_blocks = [
        [p for n, p in layer.named_parameters() if "lora_" in n] for layer in lora.model.layers[::-1]
    ]
    full = AutoModelForCausalLM.from_pretrained(folder / "full" / "source", dtype=torch.float32)
    body = full.model
    groups = [[body.embed_tokens], body.layers[:2], body.layers[2:], [body.norm, full.lm_head]]
    full_blocks = [[p for module in group for p in module.parameters()] for group in groups]
    return {
        name: (
            model,
            *reference.train_plainly(model, steps, [3e-3] * STEPS, lambda v, b=blocks: b[v % len(b)], K),
        )
        for name, model, blocks in (("lora", lora, lora_blocks), ("full", full, full_blocks))
    }


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("name", ["lora", "full"])
class TestAcrossSwitches:
    def test_losses_match_plain_pytorch(self, results, plain, name, world_size):
        assert column(results[world_size][name], "loss") == pytest.approx(plain[name][1], rel=2e-5)
        assert column(results[world_size][name], "grad_norm") == pytest.approx(plain[name][2], rel=1e-3)

    def test_only_the_active_block_changes_and_its_last_update_lands(self, results, name, world_size):
        rows = results[world_size][f"{name} watched"]
        assert len({frozenset(row["block"]) for row in rows}) >= 3
        for row in rows:
            assert row["changed"] == row["block"]
            assert row["landed"]

    def test_only_the_active_block_has_optimizer_state(self, results, name, world_size):
        for row in results[world_size][f"{name} watched"]:
            assert row["moments"] == row["expected moments"]

    def test_backward_stops_at_the_active_block(self, results, name, world_size):
        for row in results[world_size][f"{name} watched"]:
            layers = [int(n.split(".")[2]) for n in row["block"] if ".layers." in n]
            lowest = min(layers, default=0 if "model.embed_tokens.weight" in row["block"] else 3)
            assert row["backward"] == set(range(lowest, 3))

    def test_memory_is_the_same_a_whole_cycle_later(self, results, name, world_size):
        rows = results[world_size][f"{name} watched"]
        cycle = len(rows) // 2
        assert rows[2 * cycle]["bytes"] <= rows[cycle]["bytes"]


@pytest.mark.parametrize("name", ["lora", "full"])
def test_resuming_in_mid_block_at_another_world_size(results, name):
    assert len(results[2][f"{name} resumed"]) == 3
    assert column(results[1][f"{name} resumed"], "loss") == pytest.approx(
        column(results[1][name], "loss"), rel=2e-5
    )


def test_full_weights_are_saved_evaluated_and_exported(job, results, plain, tmp_path):
    folder, data = job
    run, shards = folder / "full-run-2", folder / "full-2"
    adapter = load_file(run / "adapter.safetensors")
    for layer in ModelFolder(shards).manifest.layers:
        for matrix in layer.matrices:
            saved = view_matrix(adapter[layer.packed_name], matrix).codes.view(torch.bfloat16).float()
            torch.testing.assert_close(
                saved, plain["full"][0].get_parameter(matrix.name), atol=5e-4, rtol=2**-8
            )
    merged = export(
        ExportSettings(shards=shards, run=run, base="quantized", out=tmp_path / "merged", dtype="float32")
    )
    (examples,) = reference.examples_by_step(shards, data, 1, batch_size=1000)
    loss = reference.mean_loss(AutoModelForCausalLM.from_pretrained(merged), examples).item()
    assert results[2]["full evaluation"].loss == pytest.approx(loss, rel=1e-5)
