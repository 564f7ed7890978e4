"""`prep plan`, against files that `prep` wrote and the peaks that the benchmarks recorded on a GPU."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from prep.cli import main
from tests.support.random_shards import SHAPES
from tests.support.shards import make_shards

RESULTS = Path(__file__).parents[3] / "benchmarks" / "results"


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
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["llama-70b"]))
    one = plan(tmp_path, "--gpus", 1, "--gpu-memory", "24GiB", "--json")
    assert one["parameters"] == 70_553_706_496
    assert not one["training"][0]["fits"]
    for gpus, fits in ((one["fewest_gpus"], True), (one["fewest_gpus"] - 1, False)):
        assert plan(tmp_path, "--gpus", gpus, "--json")["training"][0]["fits"] is fits
    (tmp_path / "config.json").write_text(json.dumps({**SHAPES["llama-70b"], "num_hidden_layers": 2}))
    assert "does not fit" in plan(tmp_path, "--gpu-memory", "4 GB")
    assert "such as 24GiB" in plan(tmp_path, "--gpu-memory", "lots")
    assert "such as 24GiB" in plan(tmp_path, "--gpu-memory", "9" * 400)
    assert "--rank is out of range" in plan(tmp_path, "--rank", "9" * 400)


def recorded_runs():
    """Flags for `prep plan`, the way to train, what was recomputed, and the measured peak in bytes."""
    stacks = {
        "ours": (4, ""),
        "ours, offload": (4, "--offload"),
        "ours, 2 bits": (2, ""),
        "ours, 3 bits": (3, ""),
    }
    for row in json.loads((RESULTS / "step-h100.json").read_text())["steps"]:
        if row["stack"] in stacks:
            (bits, way), (size, recompute, *_) = stacks[row["stack"]], row["case"].split(", ")
            rows, length = size.split("x")
            flags = ("--bits", bits, "--batch-size", rows, "--seq-len", length)
            yield flags, way, recompute.split()[1], row["peak_memory_bytes"]
    peak = json.loads((RESULTS / "badam-h100.json").read_text())["ours"]["peak_gib"] * 2**30
    yield ("--bits", 16, "--rank", 0, "--batch-size", 1, "--seq-len", 512), "--optimizer badam", "none", peak


@pytest.mark.parametrize(("flags", "way", "recomputed", "measured"), list(recorded_runs()))
def test_predictions_are_as_close_to_measured_runs_as_the_docs_say(
    tmp_path, flags, way, recomputed, measured
):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["llama-8b"]))
    (predicted,) = (entry for entry in plan(tmp_path, *flags, "--json")["training"] if entry["flags"] == way)
    assert -1 <= round(100 * (predicted[f"gpu_bytes_{recomputed}_recomputed"] / measured - 1)) <= 3
