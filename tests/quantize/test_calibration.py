"""What calibration sees, against hooks on the whole model in stock transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from loftshard.base.distributed import World
from loftshard.hf.hub import locate
from loftshard.hf.source import SourceModel
from loftshard.quantize.calibration.activations import Calibration
from loftshard.quantize.calibration.layerwise import CalibrationBatch
from loftshard.quantize.calibration.statistics import SharedInput
from loftshard.quantize.layers import QuantizeJob
from loftshard.quantize.plan import plan_layers
from loftshard.quantize.settings import LoftqSettings
from loftshard.quantize.solver.matrix import chunks_of
from tests.support.models import FAMILIES, VOCAB_SIZE, save_tiny_model

CPU = torch.device("cpu")
IDS = torch.randint(4, VOCAB_SIZE, (2, 24), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def opened(folder, family):
    source = SourceModel(locate(str(save_tiny_model(folder, family))))
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return QuantizeJob(source, LoftqSettings(rank=4), World(), None), stock


def measured_hessians(job, error_propagation):
    """Each matrix's XᵀX, with the damping taken off, and the groups in which they came."""
    calibration, hessians, groups = Calibration(job.open_model(IDS), IDS, error_propagation), {}, []
    for index, layer in enumerate(plan_layers(job.source.structure, job.settings)):
        originals = job.read_layer(index)
        full = calibration.model.placed(originals)
        for specs, statistics in calibration.observe(index, layer, originals, full, full):
            groups.append([spec.label.rpartition(".")[2] for spec in specs])
            for spec in specs:
                hessian = statistics.problem(spec, *chunks_of(spec)).hessian
                hessians[spec.name] = (hessian.matrix - hessian.damping.diag_embed()) * hessian.divisor[
                    :, None, None
                ]
    return hessians, groups


def assert_near(ours, expected):
    assert (ours - expected).norm() <= 1e-4 * expected.norm() + 1e-3


@pytest.mark.parametrize("family", [*FAMILIES, "bloom"])
def test_one_layer_at_a_time_gives_the_models_logits(tmp_path, family):
    job, stock = opened(tmp_path, family)
    model, batch = job.open_model(IDS), CalibrationBatch(IDS)
    for index in range(2):
        batch.output = model.run(index, model.placed(job.read_layer(index)), model.call(index, batch))
    assert_near(model.head()(batch), stock(IDS).logits)


@pytest.mark.parametrize("error_propagation", [False, True])
def test_each_matrix_gets_the_hessian_of_its_own_inputs(tmp_path, error_propagation):
    job, stock = opened(tmp_path, "llama")
    hessians, groups = measured_hessians(job, error_propagation)
    assert groups == 2 * [["q_proj", "k_proj", "v_proj"], ["o_proj"], ["gate_proj", "up_proj"], ["down_proj"]]
    seen = {}
    for name in hessians:
        module = stock.get_submodule(name.removesuffix(".weight"))
        module.register_forward_pre_hook(
            lambda _, args, name=name: seen.update({name: args[0].flatten(0, 1)})
        )
    stock(IDS)
    for name, measured in hessians.items():
        assert_near(measured[0], seen[name].T @ seen[name])


def test_each_expert_gets_the_hessian_of_the_tokens_routed_to_it(tmp_path):
    job, stock = opened(tmp_path, "mixtral")
    hessians, _ = measured_hessians(job, error_propagation=False)
    name, seen = "model.layers.1.mlp.experts", []
    experts = stock.get_submodule(name)
    experts.register_forward_pre_hook(lambda _, args: seen.extend(args))
    stock(IDS)
    hidden, routes, shares = seen
    for expert in range(12):
        share = (shares * (routes == expert)).sum(-1, keepdim=True)
        gate, up = (hidden @ experts.gate_up_proj[expert].T).chunk(2, dim=-1)
        for matrix, inputs in (("gate_up_proj", hidden), ("down_proj", torch.nn.functional.silu(gate) * up)):
            assert_near(hessians[f"{name}.{matrix}"][expert], (inputs * share).T @ (inputs * share))


def test_the_corrected_target_undoes_half_of_a_linear_distortion(tmp_path):
    job, _ = opened(tmp_path, "llama")
    spec = plan_layers(job.source.structure, job.settings)[0].matrices[0]
    torch.manual_seed(0)
    full = torch.randn(4000, 80)
    distorted = full @ (torch.eye(80) + 0.01 * torch.randn(80, 80))
    statistics = SharedInput([spec], job.read_layer(0), CPU)
    statistics.add([distorted], [full])
    problem = statistics.problem(spec, range(1))
    before, after = (
        (full @ problem.weight[0].T - distorted @ w[0].T).norm() for w in (problem.weight, problem.target)
    )
    assert 0.5 < after / before < 0.57  # a little over a half, for the damping
