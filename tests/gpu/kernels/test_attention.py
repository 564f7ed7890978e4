"""The attention kernels against float64, on packed examples whose ends fall inside the tiles."""

import pytest
import torch

pytest.importorskip("triton")

from loftshard.kernels.attention import triton_path
from loftshard.kernels.attention.autograd import attention
from loftshard.model.attention import attend, attend_with_backward
from tests.support.attention import compare, segments_of
from tests.support.matrices import error


def tolerance(dtype):
    """Softmax weights and score gradients are rounded to bf16, and then the results."""
    return 0.01 if dtype is torch.bfloat16 else 1e-5


@pytest.mark.parametrize(
    ("width", "value_width", "window", "softcap", "sinks", "tiles"),
    [
        (64, 64, 37, 2.0, False, "HOPPER_TILES"),
        (24, 40, None, None, True, "SMALL_TILES"),
        (128, 128, None, 2.0, True, "HOPPER_TILES"),
        (192, 128, 1, None, True, "SMALL_TILES"),
        (256, 256, 70, 2.0, False, "HOPPER_TILES"),
        (512, 512, None, None, False, "HOPPER_TILES"),
        (512, 512, 9, None, False, "SMALL_TILES"),
    ],
)
def test_the_triton_kernels_match_float64(
    monkeypatch, device, dtype, width, value_width, window, softcap, sinks, tiles
):
    if tiles == "SMALL_TILES" or device.type == "cpu":
        monkeypatch.setattr(triton_path, "tile_configs", lambda _: getattr(triton_path, tiles))
    triton_path._compiled.cache_clear()
    on_gpu = device.type == "cuda"
    segments = segments_of((300, 1, 77, 515, 3) if on_gpu else (30, 1, 43), window, device)
    kernel = triton_path.TritonAttention(*segments.reach, width**-0.5, softcap)
    shapes = (
        [(4, width), (2, width), (2, value_width)] if on_gpu else [(2, width), (1, width), (1, value_width)]
    )
    errors = compare(lambda *inputs: attention(kernel, *inputs), shapes, segments, softcap, sinks, dtype)
    triton_path._compiled.cache_clear()
    assert all(value < tolerance(dtype) for value in errors), errors


@pytest.mark.parametrize(
    ("width", "lengths", "window", "softcap", "sinks"),
    [
        (64, (1024, 1024), None, None, True),  # cuDNN, on Hopper
        (128, (1024, 1024), None, None, False),
        (64, (700, 324, 1, 1023), 128, None, True),
        (256, (1024, 1024), None, None, False),
        (96, (700, 324, 1, 1023), 128, None, True),  # PyTorch's FlashAttention
        (256, (1024, 1024), 300, None, False),
        (256, (700, 324, 1024), 300, 2.0, False),
        (512, (700, 324, 1024), None, None, False),
    ],
)
@pytest.mark.usefixtures("cudnn_for_small_passes")
def test_both_layers_get_the_same_exact_attention(width, lengths, window, softcap, sinks):
    segments, shapes, scale = (
        segments_of(lengths, window, "cuda"),
        [(4, width), (2, width), (2, width)],
        width**-0.5,
    )

    def stock(query, key, value, sinks):
        by_row = (part.unflatten(0, (2, -1)).transpose(1, 2) for part in (query, key, value))
        return attend(*by_row, segments, scale, softcap, sinks).flatten(0, 1)

    errors = compare(stock, shapes, segments, softcap, sinks, torch.bfloat16)
    assert all(value < tolerance(torch.bfloat16) for value in errors), errors

    # The fused layer passes slices of one GEMM's output.
    joined = torch.randn(2048, 8 * width, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    sinks, sizes = torch.randn(4, device="cuda") if sinks else None, [4 * width, 2 * width, 2 * width]
    expected = stock(*(part.unflatten(1, (-1, width)) for part in joined.split(sizes, 1)), sinks).flatten(1)
    heads = [part.unflatten(1, (-1, width)) for part in joined.detach().split(sizes, 1)]
    output, gradients = attend_with_backward(heads, 2, segments, scale, softcap, sinks)
    assert error(output, expected) < 2**-9
    assert error(torch.cat(gradients(output), 1), *torch.autograd.grad(expected, joined, output)) < 2**-8


def test_float32_on_a_gpu_holds_no_whole_score_matrix():
    length = 8192
    query, key = (torch.randn(1, heads, length, 32, device="cuda", requires_grad=True) for heads in (4, 2))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attend(query, key, key, segments_of((length,), None, "cuda"), 0.2).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 4 * length**2 * 4 / 2
