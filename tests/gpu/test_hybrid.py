"""Hybrid layers with fla's kernels, packed and in bf16, against the same model in float32 on the CPU."""

import pytest
import torch

from prep.format.reader import ModelFolder
from tests.support.matrices import error
from tests.support.models import VOCAB_SIZE
from tests.support.shards import make_shards
from train.data.batch import collate
from train.model.build import assemble_whole
from train.model.options import ModelOptions

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 64}
SIZES = {
    "qwen3_5": {**WIDE, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "falcon_h1": {**WIDE, "mamba_d_ssm": 256, "mamba_d_state": 64},
    "lfm2": WIDE,
}
# Across and within fla's chunks of 64, and one shorter than the convolution.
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


@pytest.mark.parametrize("family", SIZES)
def test_packed_examples_stay_apart_and_train_as_on_the_cpu(tmp_path, monkeypatch, family):
    monkeypatch.setenv("FLA_CACHE_RESULTS", "0")  # or later runs would take the untuned choice for the best
    pytest.importorskip("fla")
    from triton import knobs
    from triton.runtime.autotuner import Autotuner

    # fla would otherwise compile every tile of every kernel, which takes minutes.
    prune = Autotuner.prune_configs
    monkeypatch.setattr(Autotuner, "prune_configs", lambda self, kwargs: prune(self, kwargs)[:1])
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

    # Other shapes, with one example in each row, need no other kernel of fla's.
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **job: compiled.append(job["fn"].module))
    for rows in ([EXAMPLES[:1]], [EXAMPLES[3:4]] * 3, [[EXAMPLES[2][:29]]]):
        found, expected = (loss_and_gradients(model, batch_of_rows(rows)) for model in (on_gpu, on_cpu))
        assert found[0] == pytest.approx(expected[0], rel=2e-3)
        assert max(error(ours.cpu(), right) for ours, right in zip(found[1], expected[1], strict=True)) < 0.05
    assert not [module for module in compiled if module.startswith("fla.")]

    with torch.no_grad():
        states = [
            on_gpu(batch_of([first, *EXAMPLES[1:]]), states_only=True)
            for first in (EXAMPLES[0], EXAMPLES[0].flip(0))
        ]
    own = len(EXAMPLES[0]) - 1
    assert torch.equal(states[0][own:], states[1][own:])
    assert not torch.equal(states[0][:own], states[1][:own])
