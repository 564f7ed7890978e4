"""Tiling and activation offloading around stock layers. tests/gpu/test_long_context.py has the fused layer."""

import pytest
import torch

from tests.support.long_context import PeakMemory, gradients, rows_of
from tests.support.matrices import error

BATCH = rows_of([[13, 6], [17]])


# A window; experts that return their router's scores, and sinks; a recurrence; parts side by side; eager attention.
@pytest.mark.parametrize("family", ["mistral", "gpt_oss", "qwen3_5_text", "gpt_neox", "bloom"])
def test_gradients_equal_the_ordinary_paths(whole, monkeypatch, family):
    monkeypatch.setattr("loftshard.model.activations.offload.PINNED_CHUNK_BYTES", 1024)
    model, _ = whole(family, bits=4)
    final_norm = [module for module in model.modules() if "Norm" in type(module).__name__][-1]
    final_norm.weight.requires_grad_()
    expected = gradients(model, BATCH)
    for savings in ((0, 7, 0), (2, 7, 2), (2, None, 1)):
        errors = list(map(error, gradients(model, BATCH, *savings), expected))
        assert max(errors) < 1e-5, savings
        assert bool(model.layers[0].offload and model.layers[0].offload.free_chunks) == bool(savings[2])


def test_backward_finds_each_tiles_dropout_masks_again(whole):
    """The gradient predicts a small step's change of the loss, under the masks that forward drew."""
    model, _ = whole("llama", bits=4, options={"lora_dropout": 0.5})
    loras = [layer.module.lora for layer in model.layers]

    def move(direction):
        for lora, piece in zip(loras, direction.chunk(2), strict=True):
            lora.data += piece

    move(0.1 * torch.randn(2 * len(loras[0]), generator=torch.Generator().manual_seed(1)))
    gradient = gradients(model, BATCH, 2, 7, 2)[1]
    step, losses = 2e-3 * gradient / gradient.norm(), []
    for direction in (step, -2 * step):
        move(direction)
        losses.append(gradients(model, BATCH, 2, 7, 2)[0].double().sum())
    assert float(losses[0] - losses[1]) == pytest.approx(2 * float(step @ gradient), rel=5e-3)


def test_memory_stops_growing_with_depth_and_with_the_mlp_and_no_mask_is_built(whole, monkeypatch):
    monkeypatch.setattr("loftshard.kernels.attention.blockwise.BLOCK", 128)
    layers, tokens, width = 4, 2048, 80
    model, _ = whole("mistral", bits=4, num_hidden_layers=layers, intermediate_size=512)
    batch, one_input = rows_of([[tokens]]), tokens * width * 4

    def peak(*savings):
        with PeakMemory() as memory:
            gradients(model, batch, layers, *savings)
        return memory.peak / one_input

    whole_mlp, tiled, offloaded = peak(None, 0), peak(512, 0), peak(512, layers)
    assert tiled < whole_mlp - 2 * 512 / width
    assert offloaded < tiled - (layers - 2.5)  # Two inputs are at hand at a time.
    assert offloaded * one_input < 4 * tokens**2  # less than one mask in float32
