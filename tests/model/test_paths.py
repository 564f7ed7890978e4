"""A built model says which path each part takes, and why if it is the slow one."""

import json

import pytest
import torch
from transformers import AutoConfig

from loftshard.format.reader import ModelFolder
from loftshard.model.build import assemble
from loftshard.model.compute import ModelOptions, SlowPathWarning
from loftshard.model.fused import select
from loftshard.model.fused.probe import layer as layer_probe
from tests.support.random_shards import SHAPES, write_random_shards

SMALL = SHAPES["tiny"] | {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}


def built(tmp_path, family, changes=None, **options):
    config = SMALL | {"model_type": family, **(changes or {})}
    folder = ModelFolder(write_random_shards(tmp_path / "shards", config, lora_rank=4))
    return assemble(folder, ModelOptions(torch.device("cpu"), torch.bfloat16, compile=False, **options))


@pytest.fixture
def with_triton(monkeypatch):
    """No kernel is launched before the first call, so the choice can be seen without a GPU."""
    pytest.importorskip("triton")
    monkeypatch.setattr(select, "why_not_triton", lambda _: None)


def test_on_a_cpu_the_reason_is_the_missing_gpu(tmp_path):
    assert built(tmp_path, "llama").paths.text() == (
        "Layers: 2 stock (no GPU). GEMMs: PyTorch (no GPU). Attention: PyTorch SDPA (no GPU). Head: chunked."
    )


@pytest.mark.parametrize(
    ("family", "changes", "options", "expected"),
    [
        ("llama", {}, {}, "Layers: 2 fused."),
        ("llama", {}, {"lora_dropout": 0.1}, "Layers: 2 fused."),
        (
            "llama",
            {},
            {"trained": frozenset(["model.layers.1.packed"])},
            "1 fused, 1 stock (its full weights",
        ),
        ("llama", {"hidden_act": "relu"}, {}, "2 fused around mlp (its gate is neither SiLU nor GELU"),
        ("gemma2", {}, {}, "Attention: PyTorch in blocks (no GPU)"),
        ("llama", {"attention_chunk_size": 4}, {}, "Attention: transformers' sdpa (the model's attention"),
    ],
)
def test_the_line_names_the_cause(tmp_path, with_triton, family, changes, options, expected):
    assert expected in built(tmp_path, family, changes, **options).paths.text()


def test_a_layer_that_differs_is_stored_by_its_index(tmp_path, with_triton):
    stored = built(tmp_path, "llama", trained=frozenset(["model.layers.1.packed"])).paths.as_json()
    fused, stock = stored["layers"]
    assert fused == {"name": "fused", "reason": None, "indices": [0]}
    assert stock["indices"] == [1] and "full weights" in stock["reason"]
    assert json.loads(json.dumps(stored)) == stored


def test_an_exception_in_a_familys_code_becomes_the_reason(tmp_path, with_triton, monkeypatch):
    monkeypatch.setattr(layer_probe, "probe_mlp", lambda *_: AutoConfig.for_model("unheard of"))
    assert "fused around mlp (probing it raised ValueError" in built(tmp_path, "llama").paths.text()


def test_a_fault_of_our_own_is_also_a_warning_which_fails_any_test(tmp_path, with_triton, monkeypatch):
    monkeypatch.setattr(layer_probe, "probe_norm", lambda *_: 1 / 0)
    with pytest.raises(SlowPathWarning, match="ZeroDivisionError"):
        built(tmp_path / "strict", "llama")
    with pytest.warns(SlowPathWarning):
        text = built(tmp_path, "llama").paths.text()
    assert "2 stock (probing it raised ZeroDivisionError: division by zero)" in text
