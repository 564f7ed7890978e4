"""The fused layer against stock transformers in float64, with Q + sBA as its weights."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.func import functional_call
from transformers import AutoConfig, AutoModelForCausalLM

pytest.importorskip("triton")

from prep.format.matrix import dequantize, view_lora, view_matrix
from prep.format.reader import ModelFolder
from prep.settings import Rule
from tests.support.matrices import error
from tests.support.shards import make_shards
from train.data.batch import collate
from train.kernels.linear import triton_path
from train.kernels.linear.projection import Projection
from train.model.build import assemble_whole
from train.model.fused import layer as fused_layer
from train.model.options import ModelOptions

ONE_LAYER = {"num_hidden_layers": 1}
# At these widths q, k and v join, and so do gate and up.
JOINED = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "head_dim": 64, **ONE_LAYER}
# SwiGLU's backward makes LoRA gradients where its width fills the GPU, and the interpreter's GPU is small.
WIDE = {**JOINED, "intermediate_size": 256 if os.environ.get("TRITON_INTERPRET") == "1" else 8192}
MIXED = (Rule("*k_proj", bits=8), Rule("*up_proj", bits=16), Rule("*o_proj", lora_rank=0))
MODELS = {
    "llama": ("llama", {"model_details": JOINED}),
    "wide llama": ("llama", {"model_details": {**WIDE, "mlp_bias": True}}),
    "mistral with a window": ("mistral", {"model_details": ONE_LAYER, "bits": 3}),
    "qwen2 with biases": ("qwen2", {"model_details": JOINED, "bits": 2}),
    "qwen3 with head norms": ("qwen3", {"model_details": ONE_LAYER}),
    "mixed bits": (
        "llama",
        {"model_details": {**JOINED, "mlp_bias": True, "attention_bias": True}, "rules": MIXED},
    ),
}


def examples(lengths):
    random = np.random.default_rng(0)
    return [[(random.integers(4, 260, n), random.random(n) < 0.7) for n in row] for row in lengths]


def ours(folder, rows, device, dtype, recomputed=0, **options):
    trained = [layer.lora_name for layer in folder.manifest.layers]
    model = assemble_whole(folder, ModelOptions(device, dtype, frozenset(trained), **options), folder.read)
    model.train().recompute_first(recomputed)
    loss = -model(collate(rows)).sum()
    return loss, torch.cat(
        torch.autograd.grad(loss, [model.causal_lm.get_parameter(name) for name in trained])
    )


def stock(folder, rows, dtype):
    config = AutoConfig.from_pretrained(folder.path)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float64, attn_implementation="eager").eval()
    weights = {spec.name: folder.read(spec.name).double() for spec in folder.manifest.ordinary_parameters}
    leaves = [
        folder.read(layer.lora_name).to(dtype).double().requires_grad_() for layer in folder.manifest.layers
    ]
    for layer, lora in zip(folder.manifest.layers, leaves, strict=True):
        for spec in layer.matrices:
            a, b = view_lora(lora, spec)
            base = dequantize(view_matrix(folder.read(layer.packed_name), spec), spec, torch.float64)
            weights[spec.name] = base + spec.lora_scale * b @ a
    loss = 0
    for ids, supervised in (map(torch.from_numpy, example) for row in rows for example in row):
        logits = functional_call(model, weights, ids[None]).logits[0, :-1]
        loss += torch.nn.functional.cross_entropy(
            logits[supervised[1:]], ids[1:][supervised[1:]], reduction="sum"
        )
    return loss, torch.cat(torch.autograd.grad(loss, leaves))


@pytest.fixture
def backward_calls(monkeypatch):
    """One entry for each backward pass of a fused layer."""
    calls, backward = [], fused_layer.FusedLayer.backward
    monkeypatch.setattr(fused_layer.FusedLayer, "backward", lambda *args: calls.append(1) or backward(*args))
    return calls


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients_match_stock_transformers(tmp_path, device, dtype, backward_calls, name):
    family, settings = MODELS[name]
    folder = ModelFolder(make_shards(tmp_path, family, **settings))
    batches = [[[10, 2], [11]]] if family == "mistral" or device.type == "cuda" else [[[3, 2], [4]]]
    if device.type == "cuda":  # past the crossover: whole rows for cuDNN, then packed and padded ones
        batches += [[[1024]] * 2, [[300, 41, 170], [511]]]
    for rows in map(examples, batches):
        expected_loss, expected = stock(folder, rows, dtype)
        loss, gradient = ours(folder, rows, device, dtype)
        assert backward_calls, "the stock layer ran instead"
        if dtype is torch.float32:
            assert error(loss, expected_loss) < 1e-6 and error(gradient, expected) < 1e-5
        else:  # No further from the truth than the stock layer, whose other operators are the stock ones.
            general = ours(folder, rows, device, dtype, fuse=False)[1]
            assert error(loss.cpu(), expected_loss) < 2e-3
            assert error(gradient.cpu(), expected) < min(1.2 * error(general.cpu(), expected), 0.03)
        if device.type == "cuda" or name in ("llama", "wide llama"):
            again, recomputed = ours(folder, rows, device, dtype, recomputed=2)
            # Attention's backward adds in no fixed order on a GPU.
            assert again == loss and error(recomputed, gradient) < (2e-3 if device.type == "cuda" else 1e-9)
        backward_calls.clear()


@pytest.mark.parametrize("wider_outputs", [False, True], ids=["o and down", "qkv and gate_up"])
def test_some_matrices_fold_lora_in_and_backward_can_be_repeated(
    tmp_path, monkeypatch, device, dtype, wider_outputs
):
    """In a large model, each matrix starts to fold at its own token count."""
    monkeypatch.setattr(triton_path, "CROSSOVER_TOKENS", 0)
    monkeypatch.setattr(
        Projection, "_folds", lambda self, _: (self.spec.rows > self.spec.columns) == wider_outputs
    )
    folder, rows = ModelFolder(make_shards(tmp_path, model_details=WIDE)), examples([[9, 5]])
    (name,) = (layer.lora_name for layer in folder.manifest.layers)
    model = assemble_whole(folder, ModelOptions(device, dtype, frozenset([name])), folder.read).train()
    loss, expected = -model(collate(rows)).sum(), stock(folder, rows, dtype)[1]
    for _ in ("from the kept activations", "from recomputed ones"):
        (gradient,) = torch.autograd.grad(loss, model.causal_lm.get_parameter(name), retain_graph=True)
        assert error(gradient.cpu(), expected) < (1e-5 if dtype is torch.float32 else 0.03)


def test_full_weights_held_in_float32_are_not_read_as_bf16(tmp_path, device):
    folder = ModelFolder(make_shards(tmp_path, model_details=JOINED, bits=16, rank=0, alpha=None))
    trained = frozenset(layer.packed_name for layer in folder.manifest.layers)
    options, batch = ModelOptions(device, torch.float32, trained), collate(examples([[5]]))
    with torch.no_grad():
        found, expected = (
            assemble_whole(folder, replace(options, fuse=fuse), folder.read)(batch) for fuse in (True, False)
        )
    assert error(found, expected) < 1e-6


@pytest.mark.parametrize("details", [JOINED, WIDE], ids=["narrow", "wide"])
def test_fp8_stays_near_stock_transformers(tmp_path, details):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    folder = ModelFolder(make_shards(tmp_path, "llama", model_details=details))
    rows, device = examples([[700]]), torch.device("cuda", 0)
    expected_loss, expected = stock(folder, rows, torch.bfloat16)
    plain = ours(folder, rows, device, torch.bfloat16)[1]
    for fuse in (True, False):
        loss, gradient = ours(folder, rows, device, torch.bfloat16, fp8=True, fuse=fuse)
        assert error(loss.cpu(), expected_loss) < 5e-3
        assert 2 * error(plain.cpu(), expected) < error(gradient.cpu(), expected) < 0.15


@pytest.mark.parametrize("fuse", [True, False])
def test_fp8_can_be_set_aside(tmp_path, fuse):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    folder, batch = ModelFolder(make_shards(tmp_path, model_details=JOINED)), collate(examples([[700]]))
    options = ModelOptions(torch.device("cuda", 0), torch.bfloat16, fuse=fuse)
    plain, model = (assemble_whole(folder, replace(options, fp8=fp8), folder.read) for fp8 in (False, True))
    with torch.no_grad():
        rounded = model(batch)
        with model.without_fp8():
            assert torch.equal(model(batch), plain(batch)) and not torch.equal(plain(batch), rounded)
        assert torch.equal(model(batch), rounded)
