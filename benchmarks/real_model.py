"""Fine-tune a real model in several ways at once, and print each one's training and held-out losses.

    python -m benchmarks.real_model --data train.jsonl --eval-data test.jsonl --out real_model.json

It needs a GPU. The `short` runs share their shards and data order, so their losses should follow one another.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from benchmarks.step_cases import environment

SHORT = "--steps 20 --batch-size 2 --seq-len 512 --lr 3e-4 --eval-every 10 --eval-sequences 8"
LONG = "--steps 120 --batch-size 4 --seq-len 1024 --eval-every 30 --eval-sequences 24 --save-every 0"
# name -> shards, flags, whether on the CPU
RUNS = {
    "short, 2 CPU ranks, fp32": ("4-bit-2", SHORT, True),
    "short, 1 GPU rank, bf16": ("4-bit-1", SHORT, False),
    "short, 2 ranks sharing the GPU, bf16": ("4-bit-2", SHORT, False),
    "short, 1 GPU rank, offloaded": ("4-bit-1", f"{SHORT} --offload --recompute all", False),
    "long, bf16": ("4-bit-1", f"{LONG} --lr 3e-4", False),
    "long, fp8": ("4-bit-1", f"{LONG} --lr 3e-4 --compute fp8", False),
    "long, BAdam on full weights": (
        "16-bit-1",
        f"{LONG} --lr 2e-4 --optimizer badam --switch-every 20 --layers-per-block 5",
        False,
    ),
}


def command(package: str, *arguments: object, on_cpu: bool = False) -> None:
    variables = {**os.environ, "OMP_NUM_THREADS": "4" if on_cpu else "1"}
    if on_cpu:
        variables |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    done = subprocess.run(
        [sys.executable, "-m", package, *map(str, arguments)], env=variables, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])


def prepare(model: str, work: Path, bits: int) -> None:
    flags = ["--rank", 0] if bits == 16 else []
    command("prep", "loftq", "--model", model, "--bits", bits, *flags, "--out", work / f"{bits}-bit")
    for world_size in (1, 2):
        shards = work / f"{bits}-bit-{world_size}"
        command("prep", "pack", "--from", work / f"{bits}-bit", "--world-size", world_size, "--out", shards)


def losses(path: Path) -> dict[int, float]:
    return {row["step"]: round(row["loss"], 4) for row in map(json.loads, path.read_text().splitlines())}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", required=True)
    parser.add_argument("--eval-data", required=True)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(len(RUNS) + 2) as pool:
        work = Path(name)
        prepared = {bits: pool.submit(prepare, options.model, work, bits) for bits in (4, 16)}

        def train(index: int, shards: str, flags: str, on_cpu: bool) -> dict:
            prepared[int(shards.partition("-")[0])].result()
            run, data = work / f"run-{index}", ["--data", options.data, "--eval-data", options.eval_data]
            command("train", "--shards", work / shards, *data, *flags.split(), "--out", run, on_cpu=on_cpu)
            return {
                "flags": flags,
                "training": losses(run / "metrics.jsonl"),
                "held_out": losses(run / "eval.jsonl"),
            }

        jobs = {pool.submit(train, index, *run): title for index, (title, run) in enumerate(RUNS.items())}
        results: dict = {"environment": environment(), "runs": {}}
        for job in as_completed(jobs):
            failure = job.exception()
            results["runs"][jobs[job]] = {"error": str(failure)} if failure else job.result()
            print(jobs[job], json.dumps(results["runs"][jobs[job]]), flush=True)
            options.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
