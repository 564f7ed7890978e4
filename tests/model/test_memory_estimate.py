"""The memory estimate against what each path keeps for backward, so that keeping more fails a test.

No kernel runs: only the allocations matter, and those are the ones that a GPU would see.
"""

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

pytest.importorskip("triton")

from loftshard.data.batch import collate
from loftshard.format.reader import ModelFolder
from loftshard.kernels import dispatch, launch
from loftshard.model import attention
from loftshard.model.build import assemble_whole
from loftshard.model.compute import ComputePath, ModelOptions
from loftshard.model.memory_estimate import ModelShape, Workload, footprint
from tests.support.random_shards import SHAPES, write_random_shards

ROWS, LENGTH = 2, 64
# Each real shape, eight times narrower.
NARROW = {"vocab_size": 260, "num_hidden_layers": 2}
MODELS = {
    "llama-8b": {
        "hidden_size": 512,
        "intermediate_size": 1792,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
    },
    "olmo2-7b": {
        "hidden_size": 512,
        "intermediate_size": 1376,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
    },
    "glm4.7-flash": {
        "hidden_size": 256,
        "intermediate_size": 1280,
        "moe_intermediate_size": 192,
        "n_routed_experts": 8,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "q_lora_rank": 96,
        "kv_lora_rank": 64,
    },
    "gemma4-e4b": {
        "hidden_size": 320,
        "intermediate_size": 1280,
        "head_dim": 32,
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 260,
        "num_kv_shared_layers": 1,
        "layer_types": ["full_attention"] * 2,
    },
    "command-r7b": {
        "hidden_size": 512,
        "intermediate_size": 1792,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
    },
}


def kept_bytes(model, length):
    batch = collate(ROWS * [[(np.arange(length) % 200 + 5, np.arange(length) == length - 1)]])
    model(batch, states_only=True)  # Fill the caches first.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        output = model(batch, states_only=True)
    assert output.requires_grad
    return sum(event.self_cpu_memory_usage for event in recording.events())  # allocations less frees


def estimated(model, folder, work):
    return footprint(ModelShape.stored_in(folder.manifest, model.causal_lm), work, 0).activations


@pytest.fixture
def no_launches(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(launch, "interpreting", lambda: True)
    monkeypatch.setattr(launch.Launch, "__call__", lambda *_: None)
    monkeypatch.setattr(attention, "_path_of", lambda *_: ComputePath("Triton"))
    dispatch.forget_choices()
    yield
    monkeypatch.undo()
    dispatch.forget_choices()


@pytest.mark.parametrize("name", MODELS)
def test_the_estimate_is_within_a_few_percent(tmp_path, no_launches, name):
    folder = ModelFolder(
        write_random_shards(tmp_path / "shards", SHAPES[name] | NARROW | MODELS[name], lora_rank=8)
    )
    trained = frozenset(layer.lora_name for layer in folder.manifest.layers)
    model = assemble_whole(folder, ModelOptions(torch.device("cpu"), torch.bfloat16, trained), folder.read)
    work = Workload(1, ROWS * LENGTH, 0, 0, fuses=model.fuses, compiles=model.paths.compiles)
    most = 1.2 if model.paths.layers[0].name == "compiled" else 1.1
    assert 0.95 < estimated(model, folder, work) / kept_bytes(model, LENGTH) < most


# MPT's attention is eager, and at this length its scores are most of what it keeps.
@pytest.mark.parametrize(("family", "length", "scores"), [("llama", 64, 0), ("mpt", 512, 4 * 512)])
def test_the_estimate_errs_high_for_stock_code(whole, family, length, scores):
    """Too low, and `--recompute auto` runs out of memory."""
    model, folder = whole(family, bits=4, dtype=torch.bfloat16)
    work = Workload(1, ROWS * length, 0, 0, fuses=model.fuses, scores=scores)
    assert 1 <= estimated(model, folder, work) / kept_bytes(model, length) < 1.5
