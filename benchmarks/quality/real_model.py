"""Fine-tune a real model in bf16, FP8, INT8 and with BAdam on full weights, and print the held-out losses.

    python -m benchmarks.quality.real_model --data train.jsonl --eval-data test.jsonl --out real_model.json

It needs a GPU. Nothing is timed, so the runs share the GPU. `held_out` is each run's own curve, on the start of
the file. `whole_file` scores each finished run as its export computes, and an 8-bit run in 8 bits as well.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.environment import environment

FLAGS = "--steps 120 --batch-size 4 --seq-len 1024 --eval-every 30 --eval-sequences 24 --save-every 0"
PREPARATIONS = {"4-bit": "--bits 4 --rank 64", "16-bit": "--bits 16 --rank 0"}
RUNS = {
    **{
        f"{compute}, seed {seed}": ("4-bit", f"--lr 3e-4 --compute {compute} --seed {seed}")
        for seed in range(3)
        for compute in ("bf16", "fp8", "int8")
    },
    **{
        f"{compute}, at a high rate": ("4-bit", f"--lr 2e-3 --compute {compute}")
        for compute in ("bf16", "fp8", "int8")
    },
    "BAdam on full weights": ("16-bit", "--lr 2e-4 --optimizer badam --switch-every 20 --layers-per-block 5"),
}


def command(package: str, flags: str, *arguments: object) -> str:
    words = [sys.executable, "-m", package, *flags.split(), *map(str, arguments)]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", required=True)
    parser.add_argument("--eval-data", required=True)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(RUNS)) as pool:
        work = Path(folder)
        for name, flags in PREPARATIONS.items():
            command(
                "prep", f"run default --world-size 1 {flags}", "--model", options.model, "--out", work / name
            )

        def held_out_losses(name: str) -> dict[int, float]:
            shards, flags = RUNS[name]
            data = ("--data", options.data, "--eval-data", options.eval_data)
            command("train", f"{FLAGS} {flags}", "--shards", work / shards, *data, "--out", work / name)
            rows = map(json.loads, (work / name / "eval.jsonl").read_text().splitlines())
            return {row["step"]: round(row["loss"], 4) for row in rows}

        def final_losses(name: str) -> dict[str, float]:
            run = ("--shards", work / RUNS[name][0], "--run", work / name, "--data", options.eval_data)
            computes = ["bf16", *(kind for kind in ("fp8", "int8") if name.startswith(kind))]
            scores = {c: json.loads(command("train", f"eval --json --compute {c}", *run)) for c in computes}
            return {f"in {compute}": round(score["loss"], 4) for compute, score in scores.items()}

        results: dict[str, Any] = {"environment": environment(), "held_out": {}, "whole_file": {}}
        runs = {
            name: pool.submit(lambda run: (held_out_losses(run), final_losses(run)), name) for name in RUNS
        }
        for name, losses in runs.items():
            if failure := losses.exception():
                results.setdefault("failed", {})[name] = str(failure)
            else:
                results["held_out"][name], results["whole_file"][name] = losses.result()
            options.out.write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps(results, indent=1))
    if "failed" in results:
        raise SystemExit(f"Some runs failed. {options.out} has their errors.")


if __name__ == "__main__":
    main()
