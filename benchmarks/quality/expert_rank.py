"""Fine-tune a pretrained MoE on GSM8K at several values of --expert-rank, beside 16-bit LoRA, and score the exports.

    python -m benchmarks.quality.expert_rank --gsm8k data/gsm8k --out expert-rank.json

Every case goes through `prep`, `train` and `train export`, with the same batches and otherwise their defaults. The
loss is of the held-out answers' tokens: in `train`, on the weights that it trains, and in transformers, on the export.

It is meant for a GPU, which the cases share. --out is written as each stage ends, so a failure loses only its own.
"""

import argparse
import json
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.environment import DEVICE, environment
from benchmarks.quality.real_model import command
from benchmarks.quality.task import DTYPE, answer_loss, held_out_examples
from loftshard.base.atomic import atomic_file
from loftshard.format.reader import ModelFolder
from loftshard.run.logs import EVAL_NAME, METRICS_NAME, read_log

# What `--recompute auto` found free on a shared GPU would be gone a moment later. Trees have more kernels to compile.
_TRAIN_FLAGS = "--steps 100 --batch-size 8 --micro-batch-size 8 --recompute all --no-share-prefixes"

Row = dict[str, Any]


@dataclass(frozen=True)
class Case:
    options: argparse.Namespace
    folder: Path
    bits: int
    expert_rank: int

    def prepare(self) -> Row:
        options, shards = self.options, self.folder / "shards"
        flags = f"--world-size 1 --bits {self.bits} --rank {options.rank} --expert-rank {self.expert_rank}"
        paths = ("--model", options.model, "--calibration", options.gsm8k / "train.jsonl", "--out", shards)
        command("prep", f"run default {flags} {options.prep_flags}", *paths)
        shutil.rmtree(shards / "loftq")
        return {"trained_values": sum(layer.lora_elements for layer in ModelFolder(shards).manifest.layers)}

    def train(self) -> Row:
        options, run = self.options, self.folder / "run"
        data = ("--data", options.gsm8k / "train.jsonl", "--eval-data", self._held_out)
        paths = ("--shards", self.folder / "shards", "--out", run)
        command("train", f"--world-size 1 --eval-every 0 --save-every 0 {options.train_flags}", *data, *paths)
        first, *_, last = read_log(run / EVAL_NAME).values()
        peak = max(row["peak_memory_bytes"] for row in read_log(run / METRICS_NAME).values())
        return {"loss_before": first["loss"], "loss_after": last["loss"], "peak_memory_bytes": peak}

    def export(self) -> Row:
        from transformers import AutoModelForCausalLM

        merged = self.folder / "merged"
        command("train", "export", "--run", self.folder / "run", "--out", merged)
        model = AutoModelForCausalLM.from_pretrained(merged, dtype=DTYPE).to(DEVICE)
        with torch.no_grad():
            return {"loss_of_export": answer_loss(model, held_out_examples(self._held_out, merged))}

    @property
    def _held_out(self) -> Path:
        return self.folder.with_name("held-out.jsonl")


STAGES = (Case.prepare, Case.train, Case.export)


def measure(cases: list[Case], save: Callable[[list[Row]], None]) -> list[Row]:
    """Each case starts its next stage as soon as one ends."""
    rows: list[Row] = [{"bits": case.bits, "expert_rank": case.expert_rank} for case in cases]
    os.environ.setdefault("OMP_NUM_THREADS", str(max(min(os.cpu_count() or 1, 16) // len(cases), 1)))
    began = time.monotonic()
    with ProcessPoolExecutor(len(cases), get_context("spawn")) as pool:
        running: dict[Future[Row], tuple[int, int]] = {
            pool.submit(STAGES[0], case): (index, 0) for index, case in enumerate(cases)
        }
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                index, stage = running.pop(future)
                failure = future.exception()
                rows[index] |= {"failure": repr(failure)} if failure else future.result()
                print(
                    f"{time.monotonic() - began:.0f} s, {STAGES[stage].__name__}: {rows[index]}", flush=True
                )
                save(rows)
                if not failure and STAGES[stage + 1 :]:
                    running[pool.submit(STAGES[stage + 1], cases[index])] = index, stage + 1
    return rows


def print_table(rows: list[Row]) -> None:
    print("| Bits | Experts' rank | Trained values | Loss before | After | Of the export | Peak memory |")
    print("|---" * 7 + "|")
    for row in rows:
        if "failure" not in row:
            losses = " | ".join(f"{row[f'loss_{key}']:.4f}" for key in ("before", "after", "of_export"))
            sizes = f"{row['bits']} | {row['expert_rank']} | {row['trained_values'] / 1e6:.0f}M"
            print(f"| {sizes} | {losses} | {row['peak_memory_bytes'] / 2**30:.1f} GiB |")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    add("--gsm8k", type=Path, required=True, help="a folder with train.jsonl and test.jsonl")
    add("--rank", type=int, default=64, help="of the other matrices")
    add("--expert-ranks", type=int, nargs="*", default=[4, 16, 64], help="at 4 bits")
    add("--in-16-bits", type=int, nargs="*", default=[16, 64], help="the experts' ranks in 16-bit LoRA")
    add("--prep-flags", default="")
    add("--train-flags", default=_TRAIN_FLAGS)
    add("--problems", type=int, default=512, help="of the test set, from its start")
    add("--out", type=Path, required=True)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    widths = [(4, rank) for rank in options.expert_ranks] + [(16, rank) for rank in options.in_16_bits]
    setting = f"{options.model}, rank {options.rank}, {options.train_flags}, {options.problems} problems"
    header = environment() | {"setting": f"{setting} {options.prep_flags}".strip()}

    def save(rows: list[Row]) -> None:
        with atomic_file(options.out) as temporary:
            temporary.write_text(json.dumps(header | {"cases": rows}, indent=1) + "\n")

    options.out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as work:
        problems = (options.gsm8k / "test.jsonl").read_bytes().splitlines(keepends=True)
        Path(work, "held-out.jsonl").write_bytes(b"".join(problems[: options.problems]))
        rows = measure([Case(options, Path(work, f"{b}-{r}"), b, r) for b, r in widths], save)
    print(header["setting"])
    print_table(rows)
    if any("failure" in row for row in rows):
        raise SystemExit(f"Some cases failed. Their errors are above, and {options.out} has the others.")


if __name__ == "__main__":
    main()
