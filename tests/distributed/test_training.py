"""ZeRO-3 against plain PyTorch with stock PEFT: every variant on 2 ranks, and the plain one on 1 and 3 too."""

import functools
import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef

from loftshard.format.layout import rank_file_name
from loftshard.format.matrix import view_lora
from loftshard.format.reader import ModelFolder
from tests.support import reference, runs
from tests.support.ranks import run_ranks
from tests.support.runs import column
from tests.support.shards import make_shards, reshard

STEPS = 4
CLIP = 0.5  # below the gradients' norm, so that clipping takes part
VARIANTS = {
    "plain": {},
    "recomputed": {"recompute": "all", "micro_batch_size": 2},
    "long context": {"recompute": "3", "tiling": "on", "offload_activations": "2"},
    "bf16": {"compute": "bf16", "recompute": "1"},
    "unpacked": {"packing": False, "micro_batch_size": 3},
    "embeddings": {"train_embeddings": True},
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    shards = make_shards(folder, model_details={"num_hidden_layers": 4})
    shutil.rmtree(folder / "source")
    shutil.rmtree(folder / "loftq")
    return shards, runs.write_pairs(folder / "pairs.jsonl")


def run_variants(world, folder, data):
    shards = folder / f"only-{world.process_rank}"
    common = {"shards": shards, "data": data, "steps": STEPS, "max_grad_norm": CLIP}
    variants = VARIANTS if world.world_size == 2 else {"plain": {}}
    with patch("loftshard.model.causal_lm.TILE_TOKENS", 40):
        found = {name: runs.train(world, out=folder / name, **common, **v) for name, v in variants.items()}
    runs.train(world, out=folder / "still", **{**common, "steps": 1}, compute="bf16", lr=0.0)
    if world.world_size == 2:
        found["sharing"] = as_if_sharing_a_gpu(world, out=folder / "sharing", train_embeddings=True, **common)
    found["evaluation"] = runs.evaluate(world, shards=shards, data=data, run=folder / "plain")
    for recompute in ("none", "all") if world.world_size == 2 else ("none",):
        found[f"watched {recompute}"] = watch_memory(
            world, out=folder / "unused", recompute=recompute, **common
        )
    found["freed inputs"] = watch_inputs(world, **common, **VARIANTS["long context"])
    return found


def as_if_sharing_a_gpu(world, **settings):
    """Reduce-scatter is wrong there, so no gradient may reach it, not even one larger than the bucket asked for."""
    config = settings["shards"] / "small-bucket.json"
    config.write_text('{"zero_optimization": {"reduce_bucket_size": 100, "reduce_scatter": true}}')
    with (
        patch.object(type(world), "shares_accelerator", True),
        patch("deepspeed.runtime.zero.stage3.reduce_scatter_coalesced", side_effect=AssertionError),
    ):
        return runs.train(world, deepspeed_config=config, **settings)


def watch_inputs(world, **settings):
    """Whether each layer's input has been freed when the head runs."""
    trainer, inputs, freed = runs.trainer(world, **settings), [], []
    for layer in trainer.model.layers:
        layer.module.register_forward_pre_hook(
            lambda _, args: inputs.append(StorageWeakRef(args[0].untyped_storage()))
        )
    trainer.model.causal_lm.lm_head.register_forward_hook(
        lambda *_: freed.append([each.expired() for each in inputs[-4:]])
    )
    trainer.step()
    trainer.close()
    return freed


def watch_memory(world, **settings):
    """The layers that are whole when the head runs, the buffers that they use, and whether the frozen bytes last."""
    trainer = runs.trainer(world, **settings)
    partitions = trainer.partitions
    trainer.optimizer.engine_for(0)  # so that its hooks run before ours
    layers, buffers, alive = [layer.module for layer in partitions.model.layers], set(), []

    def remember(module, _):
        buffers.update(StorageWeakRef(p.untyped_storage()) for p in (module.packed, module.lora))

    def count(*_):
        alive.append([i for i, layer in enumerate(layers) if layer.packed.numel() or layer.lora.numel()])

    for layer in layers:
        layer.register_forward_pre_hook(remember)
    partitions.model.causal_lm.lm_head.register_forward_hook(count)
    for _ in range(2):
        trainer.step()
    frozen = {
        name: torch.equal(partitions.value(name).to(stored.dtype).view(torch.int16), stored.view(torch.int16))
        for name, stored in load_file(partitions.folder.rank_file(world.process_rank).path).items()
        if not name.endswith(".lora")
    }
    trainer.close()
    return {"alive": alive, "buffers": [each.expired() for each in buffers], "frozen": frozen}


def train_on(job, world_size):
    """Each rank trains from a folder that holds no other rank's file, with the source deleted."""
    folder = job[0].with_name(f"ranks-{world_size}")
    folder.mkdir()
    shards = reshard(job[0], world_size, folder / "shards")
    for process_rank in range(world_size):
        own = shutil.copytree(
            shards, folder / f"only-{process_rank}", ignore=shutil.ignore_patterns("rank-*")
        )
        shutil.copy(shards / rank_file_name(process_rank, world_size), own)
    return folder, run_ranks(world_size, run_variants, folder, job[1])


@pytest.fixture(scope="module")
def trained_on(job):
    return functools.cache(functools.partial(train_on, job))


@pytest.fixture(params=[1, 2, 3])
def ranks(request, trained_on):
    return trained_on(request.param)


def plain_run(job, metrics, packing=True, embeddings=False):
    return train_plainly(job, tuple(column(metrics, "lr")), packing, embeddings)


@functools.cache
def train_plainly(job, rates, packing, embeddings):
    model = reference.peft_model(job[0])
    model.get_input_embeddings().requires_grad_(embeddings)
    steps = reference.examples_by_step(*job, STEPS, packing=packing)
    return model, *reference.train_plainly(model, steps, rates, max_grad_norm=CLIP)


@pytest.mark.parametrize(
    ("world_size", "variant"), [(1, "plain"), *((2, name) for name in (*VARIANTS, "sharing")), (3, "plain")]
)
def test_losses_and_gradient_norms_match_plain_pytorch(job, trained_on, world_size, variant):
    metrics = trained_on(world_size)[1][0][variant]
    _, losses, norms = plain_run(job, metrics, variant != "unpacked", variant in ("embeddings", "sharing"))
    assert column(metrics, "step") == list(range(1, STEPS + 1))
    assert max(norms) > CLIP
    loss_tolerance, norm_tolerance = (2e-3, 3e-2) if variant == "bf16" else (1e-5, 1e-4)
    assert column(metrics, "loss") == pytest.approx(losses, rel=loss_tolerance)
    assert column(metrics, "grad_norm") == pytest.approx(norms, rel=norm_tolerance)


def test_the_adapter_and_its_evaluation_match_plain_pytorch(job, ranks):
    folder, results = ranks
    model, _, _ = plain_run(job, results[0]["plain"])
    adapter = load_file(folder / "plain" / "adapter.safetensors")
    for layer in ModelFolder(job[0]).manifest.layers:
        for matrix in layer.matrices:
            module = model.get_submodule(matrix.label)
            a, b = view_lora(adapter[layer.lora_name], matrix)
            torch.testing.assert_close(a, module.lora_A.default.weight, atol=1e-4, rtol=0)
            torch.testing.assert_close(b, module.lora_B.default.weight, atol=1e-4, rtol=0)
    (examples,) = reference.examples_by_step(*job, 1, batch_size=1000)
    evaluation = results[0]["evaluation"]
    assert evaluation.tokens == sum((labels[1:] != -100).sum() for _, labels in examples)
    assert evaluation.loss == pytest.approx(reference.mean_loss(model, examples).item(), rel=1e-5)


def test_masters_start_from_the_stored_float32_and_not_from_bf16(job, ranks):
    adapter = load_file(ranks[0] / "still" / "adapter.safetensors")
    assert torch.equal(adapter["model.layers.0.lora"], ModelFolder(job[0]).read("model.layers.0.lora"))


@pytest.mark.parametrize(("world_size", "recompute"), [(2, "none"), (2, "all"), (3, "none")])
def test_layers_pass_through_two_buffers_that_end_with_the_engine(trained_on, world_size, recompute):
    for result in trained_on(world_size)[1]:
        assert {tuple(layers) for layers in result[f"watched {recompute}"]["alive"]} == {(3,)}
        assert result[f"watched {recompute}"]["buffers"] == [True] * 4  # two each for `packed` and `lora`


def test_nothing_keeps_an_offloaded_input_on_the_device(ranks):
    for result in ranks[1]:
        assert result["freed inputs"] and all(
            freed[:3] == [True, True, False] for freed in result["freed inputs"]
        )


def test_training_leaves_the_frozen_bytes_alone(ranks):
    for result in ranks[1]:
        frozen = result["watched none"]["frozen"]
        assert "model.layers.0.packed" in frozen
        assert all(frozen.values())
