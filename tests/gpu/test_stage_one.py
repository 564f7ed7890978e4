import json

import pytest
import torch

from loftshard.format.codebook import searched_codebook
from loftshard.quantize.solver.gptq import gptq_block_torch, triton_failure
from loftshard.quantize.solver.rtn import lookup_table
from tests.support.models import save_tiny_model
from tests.support.stage_one import divergence, folder_bytes, prepare, write_text_data


@pytest.mark.parametrize("bits", [2, 4])
def test_the_kernel_rounds_as_pytorch_does(device, bits):
    from loftshard.quantize.solver.gptq_triton import gptq_block_triton

    torch.manual_seed(0)
    inputs = torch.randn(2, 200, 64)
    upper = torch.linalg.cholesky(inputs.mT @ inputs).mT.to(device)
    target, scales = torch.randn(2, 64, 37).to(device), (torch.rand(2, 2, 37) + 2).to(device)
    scales[:, 1] *= -1
    target[:, :, 5], scales[:, :, 5] = 0, 0
    table = lookup_table(searched_codebook(bits), device)
    ours, losses = gptq_block_triton(target, upper, scales, table)
    expected, expected_losses = gptq_block_torch(target, upper, scales, table)
    assert ours.isfinite().all()
    # A value on a boundary may go either way, and that changes the rest of its row.
    same = (ours == expected).all(1)
    assert same.float().mean() > 0.95
    torch.testing.assert_close(losses[same], expected_losses[same], rtol=1e-3, atol=1e-6)


def test_the_kernel_is_used_on_a_gpu():
    assert triton_failure(torch.device("cuda", 0)) is None


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_calibration_on_a_gpu_beats_plain_loftq_and_repeats_exactly(tmp_path, family):
    source, data = save_tiny_model(tmp_path / "source", family), write_text_data(tmp_path)
    plain = divergence(source, prepare(source, tmp_path / "plain", calibration="none"))
    for calibration in ("synthetic", data):
        first, second = (prepare(source, tmp_path / name, calibration=calibration) for name in "ab")
        assert folder_bytes(first) == folder_bytes(second)
        assert divergence(source, first) < 0.5 * plain


def test_an_average_of_bits_is_spread_on_a_gpu(tmp_path):
    out = prepare(save_tiny_model(tmp_path / "source", "mixtral"), tmp_path / "out", bits=2.5)
    assert 2.4 < json.loads((out / "report.json").read_text())["bits_per_weight"]["codes"] <= 2.5
