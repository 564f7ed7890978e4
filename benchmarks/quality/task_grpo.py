"""GSM8K after SFT, and then after GRPO on the same problems with `--reward exact`, through the real commands.

    python -m benchmarks.quality.task_grpo --gsm8k data/gsm8k --out task-grpo.json

The shards and the SFT are those of `benchmarks.quality.task` at 4 bits. Each stage's last step is scored on the test
set by `train eval --generate`: greedily, on the quantized weights. The test set chooses nothing.

It is meant for a GPU. A later call with the same --out and --work goes on where this one was stopped.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

from benchmarks.environment import environment
from benchmarks.quality.real_model import command
from benchmarks.quality.task import SFT_FLAGS, prepare
from loftshard.base.documents import read_json, write_json
from loftshard.run.logs import METRICS_NAME, read_log

_WINDOW = 20  # steps, over which the training reward is averaged


def score(options: argparse.Namespace, run: Path) -> dict[str, Any]:
    problems = (options.gsm8k / "test.jsonl").read_text().splitlines(keepends=True)[: options.problems]
    (data := run.with_name("test.jsonl")).write_text("".join(problems))
    flags = f"eval --objective sft --generate --json --max-new-tokens {options.max_new_tokens}"
    found = json.loads(command("train", flags, "--run", run, "--data", data))
    answers = map(json.loads, Path(found["answers"]).read_text().splitlines())
    right = "".join(str(int(each["match"])) for each in answers)  # for paired comparisons
    return {name: found[name] for name in ("loss", "exact_match", "cut_short")} | {"right": right}


def course(run: Path) -> dict[str, Any]:
    """Of the samples that GRPO trained on."""
    steps = list(read_log(run / METRICS_NAME).values())
    windows = (steps[start : start + _WINDOW] for start in range(0, len(steps), _WINDOW))
    seconds = (row["completions"] * row["completion_length"] / row["tokens_per_second"] for row in steps)
    return {
        "rewards": {rows[-1]["step"]: round(fmean(row["reward"] for row in rows), 4) for rows in windows},
        "equal_groups": round(fmean(row["equal_groups"] for row in steps), 3),
        "largest_logprob_gap": max(row["logprob_gap"] for row in steps),
        "step_seconds": round(median(seconds), 2),
        "sampling_seconds": round(median(row["sampling_seconds"] for row in steps), 2),
    }


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B")
    add("--gsm8k", type=Path, required=True, help="a folder with train.jsonl and test.jsonl")
    add("--rank", type=int, default=16)
    add("--sft-flags", default=f"{SFT_FLAGS} --lr 3e-4")
    add("--grpo-flags", default="--steps 120 --lr 3e-5 --save-every 20")
    add("--problems", type=int, default=1319, help="of the test set, from its start")
    add("--max-new-tokens", type=int, default=320)
    add("--work", type=Path, default=Path("out/task"), help="keeps the shards and the runs")
    add("--out", type=Path, required=True)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    setting = {name: value for name, value in vars(options).items() if not isinstance(value, Path)}
    result = read_json(options.out) if options.out.exists() else {"setting": setting, **environment()}
    if result["setting"] != setting:
        sys.exit(f"{options.out} holds results for {result['setting']}. Choose another --out.")
    shards = prepare(options, "4-bit")
    sft, grpo = (shards.with_name(f"{options.out.stem}-{stage}") for stage in ("sft", "grpo"))
    for run in () if options.out.exists() else (sft, grpo):
        shutil.rmtree(run, ignore_errors=True)
    write_json(options.out, result)
    sampling = f"--objective grpo --reward exact --max-new-tokens {options.max_new_tokens}"
    stages = {
        "sft": (sft, options.sft_flags, ()),
        "grpo": (grpo, f"{sampling} {options.grpo_flags}", ("--init-from", sft)),
    }
    for stage, (run, flags, start) in stages.items():
        if stage not in result:
            paths = ("--shards", shards, "--data", options.gsm8k / "train.jsonl", "--out", run, *start)
            command("train", f"{flags} --resume", *paths)
            result[stage] = (course(run) if start else {}) | score(options, run)
            write_json(options.out, result)
    pairs = zip(result["sft"]["right"], result["grpo"]["right"], strict=True)
    gains = [int(after) - int(before) for before, after in pairs]
    print(
        f"Exact match is {result['sft']['exact_match']:.1%} after SFT, and {result['grpo']['exact_match']:.1%} after "
        f"GRPO: {fmean(gains):+.1%} ± {stdev(gains) / len(gains) ** 0.5:.1%} (one standard error)."
    )


if __name__ == "__main__":
    main()
