"""Each kind of fused layer trains as its stock layer does, packed, under ZeRO-3 on two ranks that share the GPU."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest

from tests.support import runs
from tests.support.ranks import run_ranks
from tests.support.runs import column
from tests.support.shards import make_shards

JOINED = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "head_dim": 64}
FAMILIES = {
    "gemma3_text": {},
    "gemma4_text": {
        "global_head_dim": 64,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 260,
        "num_kv_shared_layers": 1,
        "layer_types": ["full_attention"] * 2,
    },
    "cohere": {},  # It is compiled.
    "phi3": {},
    "qwen3_5_text": {"layer_types": ["full_attention"] * 2},
    "olmo2": {},
}
SETTINGS = {"steps": 3, "batch_size": 4, "seq_len": 256, "keep_gathered": "none"}


def train_each(world, folder):
    from loftshard.model.fused import select
    from loftshard.model.fused.layer import FusedLayer

    found = {}
    for family in FAMILIES:
        # With --recompute 1, one layer is recomputed and the other is not.
        for fused in (True, False):
            paths = {"shards": folder / family / "shards", "out": folder / f"{family}, {fused}"}
            with (
                nullcontext() if fused else patch.object(select, "why_not_triton", return_value="a test"),
                patch.object(FusedLayer, "backward", autospec=True, side_effect=FusedLayer.backward) as spy,
            ):
                metrics = runs.train(world, data=folder / "pairs.jsonl", recompute="1", **paths, **SETTINGS)
            assert spy.called == fused, family
            found[family, fused] = metrics
    return found


def test_fused_layers_follow_stock_ones(tmp_path):
    for family, details in FAMILIES.items():
        make_shards(tmp_path / family, family, 2, JOINED | details, iters=1)
    runs.write_pairs(tmp_path / "pairs.jsonl", count=200)
    found = run_ranks(2, train_each, tmp_path, on_gpu=True)[0]
    for family in FAMILIES:
        for key, tolerance in (("loss", 3e-3), ("grad_norm", 0.03)):
            fused, stock = (column(found[family, each], key) for each in (True, False))
            assert fused == pytest.approx(stock, rel=tolerance), (family, key)
