"""The grouped kernels against float64, with uneven experts, an idle one, and sizes off every tile."""

import pytest
import torch

pytest.importorskip("triton")

from loftshard.data.batch import collate
from loftshard.format.matrix import view_lora
from loftshard.format.reader import ModelFolder
from loftshard.kernels.moe.autograd import expert_linear, gemms_for
from loftshard.kernels.moe.routing import Routing
from loftshard.kernels.moe.triton_path import LOWBIT_TILES, GroupedGemms
from loftshard.model.build import assemble_whole
from loftshard.model.compute import ModelOptions
from loftshard.model.fused.layer import FusedLayer
from tests.support.experts import EXPERTS, choices, compare
from tests.support.matrices import draw, error, stored
from tests.support.shards import make_shards

# One count for each tile config of the low-bit kernel, and one at which the stack is dequantized first.
TOKENS = [1, *(most * EXPERTS // 2 + 3 for most, *_ in LOWBIT_TILES)]


def check(matrix, tokens, rounding, **details):
    assert isinstance(gemms_for(matrix.spec, matrix.lora.device, matrix.lora.dtype), GroupedGemms)
    errors = compare(matrix, tokens, **details)
    # The weights or x Aᵀ are rounded, and then the result.
    assert all(value < 2.5 * rounding for value in errors.values()), (tokens, errors)


@pytest.mark.parametrize(
    ("rows", "columns", "bits", "lora_rank", "scale_format"),
    [
        (256, 192, 4, 16, "int8"),
        (150, 83, 4, 4, "float32"),
        (144, 80, 3, 72, "int8"),
        (80, 144, 2, 0, "int8"),
        (48, 80, 8, 1, "int8"),
        (150, 83, 16, 8, "int8"),
    ],
)
def test_every_kernel_matches_float64(device, dtype, rounding, rows, columns, bits, lora_rank, scale_format):
    matrix = stored(rows, columns, bits, lora_rank, device, dtype, experts=EXPERTS, scale_format=scale_format)
    for tokens in TOKENS:
        check(matrix, tokens, rounding)


def test_gemms_with_a_factor_alone_match_float64(device, dtype, rounding):
    """LoRA dropout makes these."""
    matrix = stored(256, 192, 4, 16, device, dtype, experts=EXPERTS)
    for factor in view_lora(matrix.lora, matrix.spec):
        check(matrix, 70, rounding, weight=factor)


def test_fully_trained_weights_match_float64(device, dtype, rounding):
    matrix = stored(150, 144, 16, 0, device, dtype, experts=EXPERTS)
    check(matrix, 70, rounding, weight=matrix.base(dtype))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_fused_layer_around_experts_matches_the_stock_layer(tmp_path, monkeypatch, device, dtype, family):
    experts = 4 if dtype is torch.float32 else 2  # Of two, both are chosen, whatever bf16's rounding does.
    details = {"num_hidden_layers": 1, "num_experts": experts, "head_dim": 32}
    if family == "gpt_oss":  # sinks in a window, biases, and a clamped gate
        details = {"num_hidden_layers": 1, "num_local_experts": experts, "head_dim": 64, "sliding_window": 2}
    folder = ModelFolder(make_shards(tmp_path, family, model_details=details))
    lengths = [[300, 41], [341]] if device.type == "cuda" else [[3, 2], [4]]
    ids = torch.randint(4, 260, (400,), generator=torch.Generator().manual_seed(0)).numpy()
    batch = collate([[(ids[-n:], ids[-n:] > 0) for n in row] for row in lengths])
    calls, backward = [], FusedLayer.backward
    monkeypatch.setattr(FusedLayer, "backward", lambda *args: calls.append(1) or backward(*args))

    def run(device, dtype, fuse, recomputed=0):
        trained = frozenset([folder.manifest.layers[0].lora_name])
        model = assemble_whole(folder, ModelOptions(device, dtype, trained, fuse=fuse), folder.read)
        model.recompute_first(recomputed)
        assert not fuse or model.paths.layers[0].name == "fused"
        loss = -model(batch).sum()
        return loss.cpu(), torch.autograd.grad(loss, model.layers[0].module.lora)[0].cpu()

    expected = run(torch.device("cpu"), torch.float32, fuse=False)
    for recomputed in (0, 1):
        errors = list(map(error, run(device, dtype, True, recomputed), expected))
        assert errors[0] < (1e-6 if dtype is torch.float32 else 2e-3)
        assert errors[1] < (1e-5 if dtype is torch.float32 else 0.03)
    assert len(calls) == 2


def test_the_host_never_waits_for_the_gpu_and_results_repeat():
    matrix = stored(256, 192, 4, 16, "cuda", torch.bfloat16, experts=EXPERTS)
    chosen, lora = choices(300, "cuda"), matrix.lora.requires_grad_()
    x = draw(300, 192, device="cuda", dtype=torch.bfloat16).requires_grad_()

    def run():
        routing = Routing(chosen, EXPERTS)
        y = expert_linear(
            routing.spread(x), routing, matrix.packed, matrix.spec, *view_lora(lora, matrix.spec)
        )
        y = routing.collect(y)
        return y, *torch.autograd.grad(y, (x, lora), y)

    first = run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))
