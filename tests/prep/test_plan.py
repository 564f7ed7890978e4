"""`prep plan`, against files that `prep` wrote and the peaks that the benchmarks recorded on a GPU."""

import json
from functools import cache
from pathlib import Path

import pytest
from click.testing import CliRunner

from benchmarks.step.cases import Contender
from prep.cli import main
from tests.support.random_shards import SHAPES
from tests.support.shards import make_shards

RESULTS = Path(__file__).parents[2] / "benchmarks" / "results"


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


@pytest.mark.parametrize("shape", ["gemma3-4b", "gemma4-12b", "phi4-14b", "gpt-oss-20b"])
def test_other_families_fit_one_large_gpu(tmp_path, shape):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape]))
    assert plan(tmp_path, "--gpu-memory", "80GiB", "--json")["fewest_gpus"] == 1


def test_a_row_of_preference_pairs_costs_what_two_sequences_do(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["llama-8b"]))
    common = tmp_path, "--seq-len", 8192, "--json"
    pairs = plan(*common, "--objective", "dpo", "--batch-size", 4)
    assert pairs == plan(*common, "--batch-size", 8, "--micro-batch-size", 2) != plan(*common)


def test_long_sequences_are_tiled_and_offloaded_as_far_as_the_ram_allows(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["llama-8b"]))

    def way(length, gpu, *more):
        flags = "--seq-len", length, "--batch-size", 1, "--gpu-memory", gpu, *more
        return plan(tmp_path, *flags, "--json")["training"][0]

    assert [way(4096, 24)[key] for key in ("tiled", "offloaded_layers")] == [False, 0]
    assert [way(32768, 24)[key] for key in ("tiled", "offloaded_layers")] == [True, 0]
    for length, gpu, ram in ((131072, 24, 64), (500000, 72, 128)):
        found = way(length, gpu, "--ram", ram)
        assert found["fits"] and found["tiled"] and found["gpu_bytes"] < gpu * 2**30
        assert found["offloaded_layers"] * length * 4096 * 2 < found["ram_bytes_per_rank"] < ram * 2**30
        assert not way(length, gpu, "--ram", ram // 4)["fits"]
    assert "tiled, offloading" in plan(tmp_path, "--seq-len", 131072)
    assert "--ram must be a size" in plan(tmp_path, "--ram", "plenty")


def recorded_runs():
    """The config, flags for `prep plan`, the way to train, what was recomputed, the measured peak in bytes, and
    whether the GEMMs ran in 8 bits."""
    for path in sorted(RESULTS.glob("step*.json")):
        for row in json.loads(path.read_text()).get("steps", ()):
            if row["stack"] != "ours" or "planned_bytes" not in row:
                continue
            options, (size, recompute, *_) = row["options"], row["case"].split(", ")
            rows, length = size.split("x")
            flags = (
                "--bits",
                options.get("bits", 4),
                "--rank",
                row["lora_rank"],
                "--batch-size",
                rows,
                "--seq-len",
                length,
            )
            config = json.dumps(Contender(row["shape"], "ours", (), options).config)
            recomputed = "all" if recompute.endswith("all") else None if row["recomputed_layers"] else "none"
            if recomputed:
                yield (
                    config,
                    flags,
                    "--offload" if options.get("offload") else "",
                    recomputed,
                    row["peak_memory_bytes"],
                    "compute" in options,
                )
    peak = json.loads((RESULTS / "badam-h100.json").read_text())["ours"]["peak_gib"] * 2**30
    flags = ("--bits", 16, "--rank", 0, "--batch-size", 1, "--seq-len", 512)
    yield json.dumps(SHAPES["llama-8b"]), flags, "--optimizer badam", "none", peak, False


def test_predictions_are_as_close_to_measured_runs_as_the_docs_say(tmp_path):
    @cache
    def ways(config, flags):
        (tmp_path / "config.json").write_text(config)
        return {way["flags"]: way for way in plan(tmp_path, *flags, "--json")["training"]}

    families = set()
    for config, flags, way, recomputed, measured, eight_bit in recorded_runs():
        families.add(family := json.loads(config)["model_type"])
        ratio = ways(config, flags)[way][f"gpu_bytes_{recomputed}_recomputed"] / measured
        case = family, flags, way, recomputed, ratio
        if (
            eight_bit
        ):  # `prep plan` has no --compute, and its figure for bf16 is a little more than these need.
            assert 1 <= ratio <= 1.045, case
        else:
            assert abs(ratio - 1) <= (0.035 if family == "llama" else 0.15), case
    assert families >= {"llama", "gpt_oss", "qwen3_moe", "qwen3_5_text"}
