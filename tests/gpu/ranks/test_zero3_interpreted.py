"""The kernels and the fused layers under real ZeRO-3 on two CPU ranks, where each layer is gathered and freed."""

import os
import warnings
from contextlib import ExitStack
from unittest.mock import patch

import pytest

from tests.support import reference, rewards, runs
from tests.support.interpreter import mend_interpreter
from tests.support.ranks import run_ranks
from tests.support.runs import column
from tests.support.shards import make_shards

pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="on a GPU, test_zero3_on_gpu.py does this"
)

JOINED = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "head_dim": 64}
SHARED_KEYS = {
    "head_dim": 16,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 260,
    "num_kv_shared_layers": 1,
    "layer_types": ["full_attention"] * 2,
}
MODELS = {
    "dense": {"model_details": JOINED},
    "gemma": {"family": "gemma4_text", "model_details": SHARED_KEYS},
    "latent": {"family": "deepseek_v3"},
    "unknown": {"family": "cohere"},
    "full": {"model_details": JOINED, "bits": 16, "rank": 0, "alpha": None},
    "experts": {"family": "gpt_oss"},
    "hybrid": {"family": "qwen3_5_text"},
    "full hybrid": {"family": "qwen3_5_text", "bits": 16, "rank": 0, "alpha": None},
}
SETTINGS = {"steps": 2, "batch_size": 2, "seq_len": 16}
BADAM = {"optimizer": "badam", "switch_every": 1, "block_order": "ascending"}
GRPO = {"objective": "grpo", "reward": rewards.named("token_sum"), "generations": 2, "max_new_tokens": 3}
# The model, the settings, and whether the fused layer serves them.
VARIANTS = {
    "LoRA folded in": ("dense", {"recompute": "1"}, True),
    "badam": ("dense", BADAM, True),
    "one rank's kernel fails its check": ("dense", {}, True),
    "shared keys": ("gemma", {"recompute": "1"}, True),
    "latent attention and a shared expert": ("latent", {"recompute": "1"}, True),
    "a compiled layer": ("unknown", {"recompute": "1"}, True),
    "full weights": ("full", BADAM, False),
    "experts": ("experts", {"recompute": "1"}, True),
    "the gated delta rule": ("hybrid", {"recompute": "1"}, True),
    "the same in a stock layer": ("full hybrid", BADAM, False),
    "the fast decoder's samples": ("unknown", GRPO | {"temperature": 0.8}, True),
}


def train_variants(world, folder, data, kernels):
    from loftshard.kernels.linear import projection, triton_path
    from loftshard.model.fused.layer import FusedLayer
    from loftshard.model.proof import gemms, layers, verdicts
    from train import probes

    if kernels:
        mend_interpreter()
        # The probe is a third of the interpreter's time. A leak would show as a loss unlike the PyTorch path's.
        probes.probe_isolation = lambda *_: None
    else:
        del os.environ["TRITON_INTERPRET"]
    found, crossover = {}, triton_path.CROSSOVER_TOKENS
    for name, (model, more, _) in VARIANTS.items():
        # The interpreter's time goes by the token, so folding starts early rather than on a long sequence.
        triton_path.CROSSOVER_TOKENS = 0 if name == "LoRA folded in" else crossover
        projection._shared_projection.cache_clear()
        paths = {"shards": folder / model / "shards", "data": data, "out": folder / f"{name}, {kernels}"}
        stock = FusedLayer.backward
        with ExitStack() as stack:
            fused = stack.enter_context(
                patch.object(FusedLayer, "backward", autospec=True, side_effect=stock)
            )
            if model != "dense" or "check" in name:  # The dense GEMMs take most of the interpreter's time.
                stack.enter_context(patch.object(projection, "triton_reads", lambda *_: False))
            if "check" in name and kernels:
                failure = "it is made up" if world.process_rank else None
                stack.enter_context(patch.object(verdicts, "proves_on", lambda _: True))
                stack.enter_context(
                    patch.object(layers, "_compare", lambda layer, *_, f=failure: layer.fused and f)
                )
                stack.enter_context(patch.object(gemms, "triton_reads", lambda *_: False))
                stack.enter_context(patch.dict(os.environ, LOFTSHARD_CACHE=str(folder / f"cache {failure}")))
                stack.enter_context(warnings.catch_warnings(action="ignore"))
            found[name] = runs.train(world, **paths, **{**SETTINGS, **more}), fused.called
    return found


def test_every_variant_follows_the_pytorch_path_and_stock_peft(device, tmp_path):
    for name, details in MODELS.items():
        make_shards(tmp_path / name, world_size=2, **details)
    data = runs.write_pairs(tmp_path / "pairs.jsonl", count=60)
    (ours, other), (plain, _) = (
        run_ranks(2, train_variants, tmp_path, data, kernels) for kernels in (True, False)
    )
    assert not other["one rank's kernel fails its check"][1]
    for name, (*_, fuses) in VARIANTS.items():
        assert (ours[name][1], plain[name][1]) == (fuses, False), name
        for key in ("loss", "grad_norm"):
            # GRPO's loss is 0 where a group's completions are equally long.
            expected = pytest.approx(column(plain[name][0], key), rel=1e-4, abs=1e-6)
            assert column(ours[name][0], key) == expected, name

    shards, metrics = tmp_path / "dense" / "shards", ours["LoRA folded in"][0]
    steps = reference.examples_by_step(shards, data, **SETTINGS)
    losses, norms = reference.train_plainly(reference.peft_model(shards), steps, column(metrics, "lr"))
    assert column(metrics, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(metrics, "grad_norm") == pytest.approx(norms, rel=1e-4)
