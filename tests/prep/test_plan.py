"""`prep plan`, against files that `prep` wrote and the peaks that the benchmarks recorded on a GPU."""

import json
from functools import cache
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoConfig, AutoModelForCausalLM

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
    shards = make_shards(tmp_path, "mixtral", bits=3, expert_rank=2)
    predicted = plan(tmp_path / "source", "--bits", 3, "--rank", 4, "--expert-rank", 2, "--json")[
        "disk_bytes"
    ]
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


@pytest.mark.parametrize("shape", ["gemma3-4b", "phi4-14b", "gpt-oss-20b"])
def test_the_plan_counts_transformers_parameters_and_fits_just_where_it_says(tmp_path, shape):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape]))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    flags = tmp_path, "--seq-len", 512, "--batch-size", 1, "--json"
    found = plan(*flags, "--gpu-memory", "80GiB")
    assert found["parameters"] == model.num_parameters()
    # 90% of a GPU, less 1 GiB, is usable.
    enough = (found["training"][0]["gpu_bytes_none_recomputed"] / 2**30 + 1) / 0.9
    for size, recomputes in ((enough + 0.01, False), (enough - 0.01, True)):
        way = plan(*flags, "--gpu-memory", f"{size:.3f}GiB")["training"][0]
        assert (way["recomputed_layers"] != 0) == recomputes


def test_a_row_of_preference_pairs_costs_what_two_sequences_do(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["llama-8b"]))
    common = tmp_path, "--seq-len", 8192, "--json"
    pairs = plan(*common, "--objective", "dpo", "--batch-size", 4)
    assert pairs == plan(*common, "--batch-size", 8, "--micro-batch-size", 2) != plan(*common)


def test_under_grpo_it_says_whether_a_gpu_samples_with_the_whole_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["llama-70b"]))  # about 40 GiB, packed
    for memory, words in (("80GiB", "decodes on its own"), ("40GiB", "gathered for each token")):
        assert words in plan(tmp_path, "--objective", "grpo", "--gpus", 8, "--gpu-memory", memory)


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


def test_a_slow_links_pass_is_the_widest_that_fits(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["llama-70b"] | {"num_hidden_layers": 16}))
    flags = tmp_path, "--gpus", 8, "--seq-len", 2048, "--batch-size", 128, "--gpu-memory", 13, "--ram", 4
    wider = plan(*flags, "--json")["widest_pass"]
    given = [plan(*flags, "--micro-batch-size", rows, "--json") for rows in (8, 16)]
    assert wider == given[0]["training"][0] | {"micro_batch_size": 8} and not given[0]["widest_pass"]
    assert not given[1]["training"][0]["fits"]
    # One GPU has no link, but for that to its host.
    assert "slow link" not in plan(tmp_path, "--gpu-memory", 80)
    assert "`train --offload` may widen a pass to 8 sequences" in plan(tmp_path, "--gpu-memory", 15)


def test_predictions_are_within_a_tenth_of_each_simulated_rank(tmp_path):
    cards = {
        gib: json.loads((RESULTS / f"ranks-{card}.json").read_text())
        for card, gib in (("h100", 79), ("h200", 140))
    }
    rows = [(gib, row) for gib, results in cards.items() for row in results["steps"] if "ranks" in row]
    assert len(rows) >= 6
    for gib, row in rows:
        (tmp_path / "config.json").write_text(json.dumps(SHAPES[row["shape"]]))
        count, length = map(int, row["case"].partition(",")[0].split("x"))
        flags = ("--gpus", row["ranks"], "--batch-size", count * row["ranks"], "--seq-len", length)
        flags += ("--rank", row["lora_rank"])
        more = ("--micro-batch-size", -(-count // row["passes"]), "--expert-rank", row["expert_rank"])
        memory = ("--gpu-memory", row["options"].get("gpu_gib", gib) - 1)
        way = plan(tmp_path, *flags, *more, *memory, "--json")["training"][0]
        planned = way["gpu_bytes" if row["case"].endswith("auto") else "gpu_bytes_all_recomputed"]
        assert planned == pytest.approx(row["peak_memory_bytes"], rel=0.1)


def recorded_runs(name, with_dropout=True):
    """Each measured step: its shape, the flags for `prep plan`, the way to train, what was recomputed, and its peak."""
    for row in json.loads((RESULTS / name).read_text())["steps"]:
        size, recompute, *_ = row["case"].split(", ")
        if "lora_dropout" in row.get("options", {}) and not with_dropout:
            continue
        if row["stack"] == "ours" and (recompute.endswith("all") or not row["recomputed_layers"]):
            (rows, length), rank, options = size.split("x"), row["lora_rank"], row.get("options", {})
            flags = f"--bits {options.get('bits', 4)} --rank {rank} --batch-size {rows} --seq-len {length}"
            flags += f" --expert-rank {row.get('expert_rank', rank)}"
            way, recomputed = (
                "--offload" if options.get("offload") else "",
                "all" if row["recomputed_layers"] else "none",
            )
            yield row["shape"], flags, way, recomputed, row["peak_memory_bytes"]


def test_predictions_are_as_close_to_measured_runs_as_the_docs_say(tmp_path):
    """This guards the formula. tests/model/test_memory_estimate.py holds it to what the layers keep today."""

    @cache
    def ways(shape, flags):
        (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape]))
        return {way["flags"]: way for way in plan(tmp_path, *flags.split(), "--json")["training"]}

    def ratio(shape, flags, way, recomputed, measured):
        return ways(shape, flags)[way][f"gpu_bytes_{recomputed}_recomputed"] / measured

    peak = json.loads((RESULTS / "badam-h100.json").read_text())["ours"]["peak_gib"] * 2**30
    badam = "llama-8b", "--bits 16 --rank 0 --batch-size 1 --seq-len 512", "--optimizer badam", "none", peak
    families = set()
    for run in (*recorded_runs("peaks-dequantized-h100.json"), badam):
        families.add(family := SHAPES[run[0]]["model_type"])
        # An estimate that is too low ends in a run that does not fit.
        assert 0.98 <= ratio(*run) <= (1.11 if family.startswith("qwen3_5") else 1.045), run
    assert families >= {"llama", "gpt_oss", "qwen3_moe", "qwen3_5_text"}
    # The plan does not know the kind of GPU, so it leaves room for matrices that Hopper never dequantizes.
    # It has no option for dropout, which needs a little more.
    for name in ("step-h100.json", "step-h200.json"):
        for run in recorded_runs(name, with_dropout=False):
            assert 1 <= ratio(*run) <= 1.15, run
