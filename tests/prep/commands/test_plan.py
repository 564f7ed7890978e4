"""`prep plan`. Its predictions are held to measured GPU runs in benchmarks/plan.py."""

import json

import pytest
from click.testing import CliRunner

from prep.cli import main
from tests.support.shards import make_shards

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def plan(model, *flags):
    result = CliRunner().invoke(
        main, ["plan", "--model", str(model), *map(str, flags)], catch_exceptions=False
    )
    return json.loads(result.stdout) if "--json" in flags else result.output


def test_the_predicted_disk_is_what_pack_writes(tmp_path):
    shards = make_shards(tmp_path, "mixtral", bits=3)
    predicted = plan(tmp_path / "source", "--bits", 3, "--rank", 4, "--json")["disk_bytes"]
    assert predicted["shards"] == pytest.approx(next(shards.glob("rank-*")).stat().st_size, rel=0.01)
    assert predicted["source"] == pytest.approx(
        (tmp_path / "source" / "model.safetensors").stat().st_size, rel=0.02
    )


def test_a_config_is_enough_to_say_what_fits(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    one = plan(tmp_path, "--gpus", 1, "--gpu-memory", "24GiB", "--json")
    assert one["parameters"] == 70_553_706_496
    assert not one["training"][0]["fits"]
    for gpus, fits in ((one["fewest_gpus"], True), (one["fewest_gpus"] - 1, False)):
        assert plan(tmp_path, "--gpus", gpus, "--json")["training"][0]["fits"] is fits
    assert "does not fit" in plan(tmp_path, "--gpu-memory", "4 GB")
    assert "such as 24GiB" in plan(tmp_path, "--gpu-memory", "lots")
