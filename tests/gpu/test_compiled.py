"""Compiled stock code against stock transformers in float64. In the interpreter, Inductor is left out."""

import pytest
import torch

pytest.importorskip("triton")

from loftshard.format.reader import ModelFolder
from loftshard.model.build import assemble_whole
from loftshard.model.compiled import program
from loftshard.model.compute import ModelOptions
from loftshard.model.fused.stock import StockPart
from tests.support.gradients import examples, loss_and_gradient, stock
from tests.support.matrices import error
from tests.support.shards import make_shards

# At these widths q, k and v join, and so do gate and up.
JOINED = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "head_dim": 64}
# In bf16 a near tie may go the other way, so on a GPU every expert is chosen.
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4 if torch.cuda.is_available() else 2}
MODELS = {
    "cohere": (JOINED | {"use_qk_norm": False}, "2 compiled"),  # LayerNorm, and parts side by side
    "qwen3_5_text": ({"layer_types": ["linear_attention"] * 2}, "2 fused around compiled linear_attn"),
    "granitemoeshared": (EXPERTS | {"num_hidden_layers": 1, "shared_intermediate_size": 48}, "1 compiled"),
}


@pytest.fixture
def eager_calls(monkeypatch):
    calls, call = [], StockPart.__call__
    monkeypatch.setattr(
        StockPart, "__call__", lambda *args, **details: calls.append(1) or call(*args, **details)
    )
    return calls


@pytest.mark.usefixtures("quick_gemms")
@pytest.mark.parametrize("family", MODELS)
def test_one_compilation_serves_every_layer_and_size(
    tmp_path, monkeypatch, device, dtype, eager_calls, family
):
    (details, path), compiled, compile_graph = MODELS[family], [], program._compile
    monkeypatch.setattr(program, "_compile", lambda *args: compiled.append(1) or compile_graph(*args))
    monkeypatch.setattr("loftshard.model.compiled.choose._programs", {})
    folder = ModelFolder(make_shards(tmp_path, family, model_details=details, iters=1))
    trained = frozenset(layer.lora_name for layer in folder.manifest.layers)
    model, plain = (
        assemble_whole(folder, ModelOptions(device, dtype, trained, fuse=fuse), folder.read)
        for fuse in (True, False)
    )
    assert f"Layers: {path}." in model.paths.text()

    def check(rows, recomputed):
        expected_loss, expected = stock(folder, rows, dtype)
        loss, gradient = loss_and_gradient(model, rows, recomputed)
        assert error(loss.cpu(), expected_loss) < (1e-6 if dtype is torch.float32 else 3e-3)
        # In bf16, it is no further from the truth than the stock layer.
        allowed = (
            1e-5 if dtype is torch.float32 else 2 * error(loss_and_gradient(plain, rows)[1].cpu(), expected)
        )
        assert error(gradient.cpu(), expected) < allowed

    batches = [[[3, 2], [4]], [[3]]] if device.type == "cpu" else [[[30, 21], [47]], [[300, 41]], [[130]] * 3]
    for recomputed, rows in enumerate(map(examples, batches)):
        check(rows, recomputed)
    assert len(compiled) == 2 and not eager_calls  # forward and backward

    if family == "cohere":  # A call that the program does not serve runs the same code as it is.
        monkeypatch.setattr(model.layers[0].fused._recipe.whole.compiled.program, "serves", lambda *_: False)
        check(rows, 1)
        assert eager_calls
