"""Tiling and activation offloading in the fused layer, against the same layer without them."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from loftshard.data.batch import collate
from loftshard.format.reader import ModelFolder
from loftshard.model.build import assemble_whole
from loftshard.model.compute import ModelOptions
from loftshard.model.memory_estimate import TILE_TOKENS
from tests.support.long_context import gradients, rows_of
from tests.support.matrices import draw, error
from tests.support.random_shards import SHAPES, write_random_shards

SMALL = SHAPES["tiny"] | {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHARED = {**EXPERTS, "shared_expert_intermediate_size": 64}
MODELS = {
    "llama with dropout": ({}, 0.3),
    "gemma3, with norms after its parts": ({"model_type": "gemma3_text", "sliding_window": 100}, 0),
    "qwen3_moe": ({"model_type": "qwen3_moe", **EXPERTS}, 0),
    "qwen2_moe, around a stock part": ({"model_type": "qwen2_moe", **SHARED}, 0),
}


def build(folder, shape, device, dtype, **options):
    folder = ModelFolder(write_random_shards(folder / "shards", shape, lora_rank=8))
    trained = frozenset(layer.lora_name for layer in folder.manifest.layers)
    model = assemble_whole(folder, ModelOptions(device, dtype, trained, **options), folder.read)
    assert all(path.name.startswith("fused") for path in model.paths.layers), model.paths.text()
    return model


@pytest.mark.parametrize("name", MODELS)
def test_gradients_equal_the_ordinary_paths(tmp_path, device, dtype, name):
    (changes, dropout), on_gpu = MODELS[name], device.type == "cuda"
    if not on_gpu and name not in list(MODELS)[::2]:
        pytest.skip("the interpreter is slow")
    layers = 3 if on_gpu else 1
    model = build(
        tmp_path, SMALL | changes | {"num_hidden_layers": layers}, device, dtype, lora_dropout=dropout
    )
    for layer in model.layers:  # Dropout acts only on what has left the init.
        layer.module.lora.data += 0.05 * draw(len(layer.module.lora), device=device, dtype=dtype)
    batches, tile = ([[[1024]], [[300, 41, 170], [511]]], 384) if on_gpu else ([[[2, 2]]], 2)
    for batch in map(rows_of, batches):
        expected = gradients(model, batch)
        for savings in [(layers, tile, layers), (0, tile, 0)][: 1 + on_gpu]:
            errors = list(map(error, gradients(model, batch, *savings), expected))
            assert errors[0] < (2e-3 if on_gpu else 1e-6) and errors[1] < (0.02 if on_gpu else 1e-5), errors


def test_offloading_is_ordered_whichever_stream_is_slow(tmp_path):
    model = build(tmp_path, SMALL | {"num_hidden_layers": 4}, torch.device("cuda", 0), torch.bfloat16)
    batches = [rows_of([[n, 2000 - n]]) for n in (300, 900)]
    expected = [gradients(model, batch, 4)[1] for batch in batches]
    model.recompute_first(4, offloaded=4)
    offload, trained = model.layers[0].offload, [layer.module.lora for layer in model.layers]
    catch_up = offload.catch_up
    for slow in (offload._stream, torch.cuda.current_stream()):

        def after_a_pause(slow=slow):
            with torch.cuda.stream(slow):
                torch.cuda._sleep(3 * 10**7)
            catch_up()

        offload.catch_up = after_a_pause
        found = [torch.cat(torch.autograd.grad(model(batch).sum(), trained)) for batch in batches]
        assert max(map(error, found, expected)) < 2e-3
    assert len(offload.free_chunks) == 4  # Every pass reused them.


def test_offsets_past_two_to_the_31st(tmp_path):
    """q, k and v together, and gate and up together, each have 6,144 columns: 2.2 billion elements."""
    if torch.cuda.mem_get_info()[0] < 28 * 2**30:
        pytest.skip("needs 28 GiB")
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 3072,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    shape = SMALL | sizes | {"head_dim": 128, "num_hidden_layers": 1}
    model = build(tmp_path, shape, torch.device("cuda", 0), torch.bfloat16)
    example, copies = (np.random.default_rng(0).integers(4, 260, 1000), np.ones(1000, dtype=bool)), 360
    logprobs, gradient = gradients(model, collate([[example]]))
    for savings in ((0, None, 0), (1, TILE_TOKENS, 1)):
        found = gradients(model, collate([[example] * copies]), *savings)
        errors = error(found[0][-len(logprobs) :], logprobs), error(found[1] / copies, gradient)
        assert errors[0] < 2e-3 and errors[1] < 0.02, (savings, errors)
    torch.cuda.empty_cache()


def test_a_long_example_of_any_length_attends_alike_by_every_kernel(tmp_path):
    """On Hopper, one example alone goes to cuDNN, and the same one before another to Triton."""
    model = build(tmp_path, SMALL | {"head_dim": 128}, torch.device("cuda", 0), torch.bfloat16)
    ids = np.random.default_rng(0).integers(4, 260, 2**16 + 37)
    example, unlabelled = (ids, np.ones(len(ids), dtype=bool)), (ids[:5], np.zeros(5, dtype=bool))
    expected = gradients(model, collate([[example, unlabelled]]))
    for savings in ((0, None, 0), (2, TILE_TOKENS, 2)):
        errors = list(map(error, gradients(model, collate([[example]]), *savings), expected))
        assert errors[0] < 2e-3 and errors[1] < 0.02, (savings, errors)
