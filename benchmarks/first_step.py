"""Seconds from starting `train` until it has read the data, loaded its shard and ended its first step,
on random shards that are in the page cache.

    python -m benchmarks.first_step --shape llama-70b --out first-step.json

The first run compiles the Triton kernels into an empty cache, and the second finds them there. Each line that
`train` prints is shown with its time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.environment import environment
from benchmarks.random_data import write_data
from tests.support.random_shards import SHAPES, write_random_shards

# What `train` prints on reaching each.
MILESTONES = {"data_read": "Data:", "loaded": " per epoch)", "first_step": "Training: 1/"}


def launch_seconds(work: Path, name: str, length: int) -> dict[str, float]:
    command = [sys.executable, "-m", "train", "--shards", work / "shards", "--data", work / "data.jsonl"]
    command += ["--seq-len", str(length), "--batch-size", "2", "--steps", "1000", "--out", work / name]
    caches = {"TRITON_CACHE_DIR": str(work / "triton"), "LOFTSHARD_CACHE": str(work / "cache")}
    reached, began = {}, time.monotonic()
    with subprocess.Popen(command, env=os.environ | caches, stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr or ():
                seconds = time.monotonic() - began
                print(f"{seconds:6.1f} s  {line.rstrip()}", flush=True)
                reached |= {key: round(seconds, 1) for key, text in MILESTONES.items() if text in line}
                if "first_step" in reached:
                    return reached
        finally:
            process.kill()
            process.communicate()  # until its rank has ended too, and let go of the GPU
    raise SystemExit("`train` ended before its first step.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="llama-70b")
    parser.add_argument("--length", type=int, default=2048, help="tokens in each of a step's two sequences")
    parser.add_argument("--work", type=Path, help="where the shards go; default: the temporary folder")
    parser.add_argument("--once", action="store_true", help="leave out the second run")
    parser.add_argument("--out", type=Path, help="a JSON file for the result")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.work) as name:
        work = Path(name)
        began = time.monotonic()
        write_random_shards(work / "shards", SHAPES[options.shape])
        print(f"Wrote the shards in {time.monotonic() - began:.0f} s.", flush=True)
        write_data(work / "data.jsonl", options.length)
        runs = ("cold", "warm")[: 1 if options.once else 2]
        seconds = [{"caches": run, **launch_seconds(work, run, options.length)} for run in runs]
    place = str(options.work or "the temporary folder")
    result = {
        "environment": environment(),
        "shape": options.shape,
        "shards_in": place,
        "launch_seconds": seconds,
    }
    print(json.dumps(result))
    if options.out:
        options.out.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
