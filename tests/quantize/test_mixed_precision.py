import pytest
import torch
from transformers import AutoModelForCausalLM

from loftshard.base.distributed import World
from loftshard.format.codebook import searched_codebook
from loftshard.format.layout import MatrixSpec
from loftshard.hf.hub import locate
from loftshard.hf.source import SourceModel
from loftshard.quantize.layers import QuantizeJob, quantize_layers
from loftshard.quantize.mixed_precision import allocate_bits, measure_sensitivities
from loftshard.quantize.plan import plan_layers
from loftshard.quantize.resume import ResumeState
from loftshard.quantize.settings import LoftqSettings
from loftshard.quantize.solver.matrix import effective_weight
from tests.support.models import VOCAB_SIZE, save_tiny_model

CPU = torch.device("cpu")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_matrixs_sensitivity_is_the_kl_that_its_error_causes(tmp_path, family):
    source = SourceModel(locate(str(save_tiny_model(tmp_path / "source", family))))
    job, trial = (
        QuantizeJob(source, LoftqSettings(rank=4, calibration="none"), World(), None),
        ResumeState(tmp_path),
    )
    layers = plan_layers(source.structure, job.settings)
    quantize_layers(job, layers, trial, "Trial")
    ids = torch.randint(4, VOCAB_SIZE, (16, 32), generator=torch.Generator().manual_seed(0))
    sensitivities = measure_sensitivities(job, layers, trial, ids)

    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "source", dtype=torch.float32).requires_grad_(
        False
    )
    full = stock(ids).logits.log_softmax(-1)
    for index, layer in enumerate(layers):
        for spec, matrix in zip(layer.matrices, trial.load(index, layer), strict=True):
            weights = {spec.name: effective_weight(matrix, spec, CPU, torch.float32)}
            other = torch.func.functional_call(stock, weights, ids).logits.log_softmax(-1)
            # The estimate sums one noisy term for each row, and here a matrix has as few as 40.
            assert 0.5 < sensitivities[spec] / (full.exp() * (full - other)).sum(-1).mean() < 2, spec.name


def sensitivities_of(*entries):
    return {
        MatrixSpec(str(number), rows, 64, 3, searched_codebook(3), 0, 1.0): kl
        for number, (rows, kl) in enumerate(entries)
    }


def test_bits_go_where_they_save_most_for_each_weight():
    assert allocate_bits(sensitivities_of((10, 1.0), (10, 30.0), (10, 5.0)), 3.0) == {"0": 2, "1": 4, "2": 3}
    assert allocate_bits(sensitivities_of((10, 1.0), (10, 1.1), (20, 1.5)), 2.5) == {"0": 3, "1": 3, "2": 2}


@pytest.mark.parametrize("average", [2.1, 2.5, 3.25, 5, 7.5])
def test_the_average_is_approached_and_never_exceeded(average):
    torch.manual_seed(0)
    sensitivities = sensitivities_of(
        *zip(torch.randint(8, 64, (200,)).tolist(), torch.randn(200).exp().tolist(), strict=True)
    )
    widths = allocate_bits(sensitivities, average)
    mean = sum(widths[spec.name] * spec.rows for spec in sensitivities) / sum(
        spec.rows for spec in sensitivities
    )
    assert average - 0.02 < mean <= average
    assert set(widths.values()) <= {2, 3, 4, 8}
