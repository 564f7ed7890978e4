"""The bytes that the ranks really gather in a step, counted at the collective."""

from unittest.mock import patch

import pytest

from loftshard.format.reader import ModelFolder
from tests.support import runs
from tests.support.ranks import run_ranks
from tests.support.shards import make_shards

MICRO_BATCHES = 2
VARIANTS = {
    "kept": {},
    "recomputed": {"recompute": "all"},
    "trained head": {"train_head": True},
    "one gathered": {"keep_gathered": "1"},
    "all gathered": {"keep_gathered": "auto", "recompute": "all"},
}


def count_gathers(world, shards, data):
    import deepspeed.comm

    stock, found = deepspeed.comm.allgather_fn, {}
    for name, more in VARIANTS.items():
        settings = {"steps": 9, "batch_size": 2 * MICRO_BATCHES, "seq_len": 16, "compute": "bf16", **more}
        trainer = runs.trainer(world, shards=shards, data=data, out=shards.parent / "run", **settings)
        first = trainer.step()  # which gives ZeRO-3 its trace
        with patch("deepspeed.comm.allgather_fn", wraps=stock) as gather:
            second = trainer.step()
        moved = sum(call.args[0].nbytes for call in gather.call_args_list)
        assert second.gathered_bytes == moved
        results = [(step.loss, step.grad_norm) for step in (first, second, trainer.step(), trainer.step())]
        found[name] = moved, trainer.info.gathered_bytes_per_step, results
        trainer.close()
    return found


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traffic")
    # As in real models, the head is larger than a layer, and so than what ZeRO-3 fetches ahead.
    details = {"num_hidden_layers": 3, "tie_word_embeddings": False, "vocab_size": 2000}
    shards = make_shards(folder, world_size=2, model_details=details)
    found = run_ranks(2, count_gathers, shards, runs.write_pairs(folder / "pairs.jsonl", count=60))
    assert found[0] == found[1]
    return ModelFolder(shards).manifest, found[0]


@pytest.mark.parametrize(("variant", "tables"), [("kept", 2), ("recomputed", 2), ("trained head", 3)])
def test_a_step_gathers_what_it_reports_and_a_frozen_head_only_once(traffic, variant, tables):
    manifest, found = traffic
    moved, reported, _ = found[variant]
    table = 2 * manifest.parameter_by_name["lm_head.weight"].elements
    assert moved == reported + MICRO_BATCHES * tables * table


def test_layers_that_stay_gathered_do_not_travel_and_change_nothing(traffic):
    manifest, found = traffic
    plain, one, every = (found[name] for name in ("kept", "one gathered", "all gathered"))
    saved = MICRO_BATCHES * 2 * manifest.layers[0].packed_bytes
    assert plain[1] - one[1] == saved and plain[0] - one[0] >= saved
    # Only the adapters are left. ZeRO-3 may hold some of those from forward to backward.
    adapters = MICRO_BATCHES * 2 * sum(layer.lora_elements for layer in manifest.layers)
    assert adapters <= every[0] <= every[1] == 2 * adapters
    assert one[2] == plain[2] and every[2] == found["recomputed"][2]
