"""Hybrid layers with their kernels, packed and in bf16, against the same model in float32 on the CPU."""

from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from loftshard.data.batch import collate
from loftshard.format.reader import ModelFolder
from loftshard.hf.layer.mixers import find_mixers, route_kernels
from loftshard.model.attention import Segments, segmented
from loftshard.model.build import assemble_whole
from loftshard.model.compute import ModelOptions
from loftshard.model.mixers import segment_mixers
from tests.support.matrices import draw, error
from tests.support.models import HYBRIDS, VOCAB_SIZE, tiny_model
from tests.support.shards import make_shards

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 64}
SIZES = {
    "qwen3_5": {**WIDE, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "falcon_h1": {**WIDE, "mamba_d_ssm": 256, "mamba_d_state": 64},
    "lfm2": WIDE,
}
_DELTA = HYBRIDS["qwen3_5_text"] | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
MIXERS = {
    "qwen3_5_text": _DELTA,
    "olmo_hybrid": _DELTA,  # Its beta reaches 2.
    "lfm2": HYBRIDS["lfm2"],
    "kimi_linear": {
        **WIDE,
        "num_hidden_layers": 1,
        "layer_types": ["linear_attention"],
        "mlp_layer_types": ["dense"],
        "linear_num_heads": 4,
    },
}
# Across and within the scans' chunks, and one shorter than the convolution.
EXAMPLES = torch.randint(3, VOCAB_SIZE - 1, (384,), generator=torch.Generator().manual_seed(0)).split(
    [150, 2, 40, 70, 122]
)


def batch_of(examples):
    return batch_of_rows([examples[:3], examples[3:]])


def batch_of_rows(rows):
    return collate([[(ids.numpy(), ids.numpy() > 0) for ids in row] for row in rows])


def loss_and_gradients(model, batch=None):
    batch = batch or batch_of(EXAMPLES)
    loss = -model(batch).sum() / len(batch.targets)
    return loss.item(), torch.autograd.grad(loss, [layer.module.lora for layer in model.layers])


def need_fla(monkeypatch):
    monkeypatch.setenv("FLA_CACHE_RESULTS", "0")  # or later runs would take the untuned choice for the best
    pytest.importorskip("fla")
    from triton.runtime.autotuner import Autotuner

    # fla would otherwise compile every tile of every kernel, which takes minutes.
    prune = Autotuner.prune_configs
    monkeypatch.setattr(Autotuner, "prune_configs", lambda self, kwargs: prune(self, kwargs)[:1])


@pytest.mark.parametrize("family", MIXERS)
def test_a_mixer_and_all_its_gradients_are_the_stock_ones(device, dtype, monkeypatch, family):
    if family == "kimi_linear":
        if device.type != "cuda":
            pytest.skip("fla needs a GPU")
        need_fla(monkeypatch)
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family, **MIXERS[family], vocab_size=8, pad_token_id=0, initializer_range=0.1
    )
    stock = find_mixers(AutoModelForCausalLM.from_config(config).to(dtype).float())[0]
    ours, lengths = deepcopy(stock).to(device, dtype), [70, 2, 18, 90]
    route_kernels(stock)
    path = segment_mixers(ours, ModelOptions(device, dtype))
    assert path.name == ("fla" if family == "kimi_linear" else "Triton")

    x, dy = (draw(2, 90, config.hidden_size, dtype=dtype, seed=seed) for seed in (0, 1))
    with segmented(Segments.of(torch.tensor([0, *lengths]).cumsum(0).int(), device)):
        y = ours(leaf := x.to(device).requires_grad_())
    found = y, *torch.autograd.grad(y, [leaf, *ours.parameters()], dy.to(device))
    leaf = x.detach().float().requires_grad_()
    y = torch.cat([stock(each) for each in leaf.flatten(0, 1)[None].split(lengths, 1)], 1).view(x.shape)
    expected = y, *torch.autograd.grad(y, [leaf, *stock.parameters()], dy.float())
    for name, mine, right in zip(("y", "x", *dict(stock.named_parameters())), found, expected, strict=True):
        assert error(mine.cpu(), right) < (0.05 if dtype is torch.bfloat16 else 1e-3), name


def test_keys_too_wide_for_the_kernel_are_named_as_the_reason(device, dtype):
    model = tiny_model("qwen3_5_text", linear_key_head_dim=256)
    path = segment_mixers(model, ModelOptions(device, dtype))
    assert (path.name, path.reason) == ("PyTorch", "its keys are wider than 128")


@pytest.mark.parametrize("family", SIZES)
def test_packed_examples_stay_apart_and_train_as_on_the_cpu(tmp_path, monkeypatch, family):
    from triton import knobs

    if family == "falcon_h1":
        need_fla(monkeypatch)
    folder = ModelFolder(make_shards(tmp_path, family, model_details=SIZES[family], iters=1))
    trained = frozenset(layer.lora_name for layer in folder.manifest.layers)
    on_cpu, on_gpu = (
        assemble_whole(folder, ModelOptions(torch.device(device), dtype, trained), folder.read)
        for device, dtype in (("cpu", torch.float32), ("cuda:0", torch.bfloat16))
    )
    assert on_gpu.leak is None
    expected_loss, expected = loss_and_gradients(on_cpu)
    for recomputed in (0, 2):
        on_gpu.recompute_first(recomputed)
        loss, gradients = loss_and_gradients(on_gpu)
        assert loss == pytest.approx(expected_loss, rel=2e-3)
        assert max(error(found.cpu(), right) for found, right in zip(gradients, expected, strict=True)) < 0.05

    # Other shapes, with one example in each row, need no other kernel.
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **job: compiled.append(job["fn"].module))
    for rows in ([EXAMPLES[:1]], [EXAMPLES[3:4]] * 3, [[EXAMPLES[2][:29]]]):
        found, expected = (loss_and_gradients(model, batch_of_rows(rows)) for model in (on_gpu, on_cpu))
        assert found[0] == pytest.approx(expected[0], rel=2e-3)
        assert max(error(ours.cpu(), right) for ours, right in zip(found[1], expected[1], strict=True)) < 0.05
    assert not [module for module in compiled if module.startswith(("fla.", "loftshard.kernels.mixers"))]

    with torch.no_grad():
        states = [
            on_gpu(batch_of([first, *EXAMPLES[1:]]), states_only=True)
            for first in (EXAMPLES[0], EXAMPLES[0].flip(0))
        ]
    own = len(EXAMPLES[0]) - 1
    assert torch.equal(states[0][own:], states[1][own:])
    assert not torch.equal(states[0][:own], states[1][:own])
