"""DPO on the fused path: its first loss, and its gradients against stock PEFT in float32."""

import math

import pytest
import torch

from loftshard.data.batch import filler
from loftshard.data.settings import DataSettings, RecordKind
from loftshard.data.tokenize.cache import tokenize
from loftshard.format.matrix import view_lora
from loftshard.format.reader import ModelFolder
from loftshard.model.build import assemble_whole
from loftshard.model.compute import ModelOptions
from loftshard.objectives.dpo import DPO
from tests.support import reference, trl_reference
from tests.support.shards import make_shards
from train.data.sampler import Sampler

JOINED = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 64}
BETA = 0.1


def test_the_first_loss_is_ln_2_and_the_gradients_are_stock_pefts(tmp_path):
    device, dtype, count, seq_len = torch.device("cuda", 0), torch.bfloat16, 60, 512
    shards = make_shards(tmp_path, model_details=JOINED)
    folder = ModelFolder(shards)
    source = trl_reference.write_preferences(tmp_path / "pairs.jsonl", count)
    data = tokenize(source, shards, DataSettings(kind=RecordKind.PAIRS, seq_len=seq_len))
    sizes = {"seq_len": seq_len, "batch_size": count, "micro_batch_size": count}
    (batch,) = (
        Sampler(data, packing=True, seed=0, process_rank=0, world_size=1, **sizes).step(0).micro_batches
    )

    # With a margin of 0, the loss has the slope -1/2.
    stock = reference.peft_model(shards)
    for index in range(count):
        for sign, sequence in zip((1, -1), data.sequences(index), strict=True):
            ids, supervised = map(torch.from_numpy, sequence)
            loss = reference.mean_loss(stock, [(ids, torch.where(supervised, ids, -100))]) * supervised.sum()
            (sign * BETA / 2 * loss).backward()

    trained = frozenset(layer.lora_name for layer in folder.manifest.layers)
    has_fp8 = torch.cuda.get_device_capability() >= (8, 9)
    for kind, recomputed in [(None, 0), (None, 1), ("int8", 1), ("fp8", 1)][: 4 if has_fp8 else 3]:
        model = assemble_whole(
            folder, ModelOptions(device, dtype, trained, eight_bit=kind), folder.read
        ).train()
        assert {path.name for path in model.paths.layers} == {"fused"}
        model.recompute_first(recomputed)
        objective = DPO(BETA)
        with torch.no_grad():
            scores = objective.scores(model(batch), batch).cpu().numpy()
        logprobs = model(batch)
        torch.cuda.set_sync_debug_mode("error")
        try:
            metrics = objective.terms(logprobs, batch, scores)
            loss = metrics["loss"]
            (d_logprobs,) = torch.autograd.grad(loss, logprobs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        logprobs.backward(d_logprobs)
        assert loss.item() / count == pytest.approx(math.log(2), abs=1e-5), (kind, recomputed)
        assert metrics["reward_margin"].item() / count == pytest.approx(0, abs=1e-5)

        found, expected = [], []
        for layer in folder.manifest.layers:
            gradient = model.causal_lm.get_parameter(layer.lora_name).grad.float().cpu()
            for matrix in layer.matrices:
                module = stock.get_submodule(matrix.label)
                found += view_lora(gradient, matrix)
                expected += [module.lora_A.default.weight.grad, module.lora_B.default.weight.grad]
        found, expected = (torch.cat([each.flatten() for each in part]) for part in (found, expected))
        error = float((found - expected).norm() / expected.norm())
        assert error < {None: 0.04, "int8": 0.08, "fp8": 0.2}[kind], (kind, recomputed, error)

    idle = filler()  # A rank with no pair left still runs the objective, forward and backward.
    nothing = torch.zeros(0, device=device, requires_grad=True)
    terms = objective.terms(nothing, idle, scores[:0])
    terms["loss"].backward()
    assert terms["loss"].item() == terms["reward_accuracy"].item() == 0
