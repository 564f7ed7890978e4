"""Teach an instruction-tuned model an answer format with GRPO, through the real commands.

    python -m benchmarks.quality.answer_format --out answer-format.json

The prompts are sums, and ask for a last line of `Answer: NUMBER`. The reward is 1 for a finished completion that ends
so, and 0 for any other. The result is the share of held-out completions that do, by step. The sums do not overlap.
"""

import argparse
import json
import random
import re
import shutil
from pathlib import Path
from typing import Any

from benchmarks.environment import environment
from benchmarks.quality.real_model import command
from loftshard.run.logs import EVAL_NAME, METRICS_NAME, read_log

_PROMPT = "What is {} + {}? End your reply with a line of the form `Answer: NUMBER`."
_LAST_LINE = re.compile(r"^Answer: -?\d+\.?\s*\Z", re.MULTILINE)


def has_format(completions: list[str], cut_short: list[bool], **_: Any) -> list[float]:
    return [
        float(bool(_LAST_LINE.search(text)) and not cut)
        for text, cut in zip(completions, cut_short, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prep-flags", default="--bits 4 --rank 16")
    parser.add_argument("--train-flags", default="--steps 120 --lr 1e-4 --max-new-tokens 48 --eval-every 30")
    parser.add_argument("--held-out", type=int, default=64, help="prompts")
    parser.add_argument(
        "--work", type=Path, default=Path("out/answer-format"), help="keeps the shards and the run"
    )
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    shards, run = given.work / "shards", given.work / "run"
    command("prep", f"run default --world-size 1 {given.prep_flags}", "--model", given.model, "--out", shards)
    sums = [divmod(each, 100) for each in random.Random(0).sample(range(100 * 100), given.held_out + 2048)]
    files = {"--eval-data": sums[: given.held_out], "--data": sums[given.held_out :]}
    data: list[object] = []
    for flag, terms in files.items():
        data += [flag, path := given.work / f"{flag[2:]}.jsonl"]
        path.write_text("".join(json.dumps({"prompt": _PROMPT.format(*each)}) + "\n" for each in terms))
    shutil.rmtree(run, ignore_errors=True)
    paths = ("--shards", shards, "--out", run, "--reward", f"{__file__}:has_format")
    command("train", f"--objective grpo {given.train_flags}", *paths, *data)
    result = {
        "setting": f"{given.model}, {given.prep_flags}, {given.train_flags}",
        "held_out": {step: row["reward"] for step, row in read_log(run / EVAL_NAME).items()},
        "largest_logprob_gap": max(row["logprob_gap"] for row in read_log(run / METRICS_NAME).values()),
    }
    print(json.dumps(result))
    given.out.write_text(json.dumps(result | environment(), indent=1) + "\n")


if __name__ == "__main__":
    main()
