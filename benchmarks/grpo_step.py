"""Seconds in a GRPO step of 8 prompts x 8 completions x 512 tokens, beside TRL with bitsandbytes.

    python -m benchmarks.grpo_step loftshard --out grpo.jsonl
    python -m benchmarks.grpo_step trl --out grpo.jsonl --trl-options '{"cache_implementation": "static"}'

Both have random 4-bit weights of a real shape, LoRA of rank 64 on every linear layer, and prompts of 128 tokens. Such
a model all but never stops, and the reward is arbitrary, so that every completion is trained on. The first step
compiles, and is not counted. Try TRL's settings with --trl-options, and compare with its fastest.
"""

import argparse
import json
import os
import random
import string
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch

from benchmarks.environment import DEVICE, environment
from tests.support.random_shards import SHAPES, DrawnShard

_LORA_RANK = 64
_ON_GPU = DEVICE.type == "cuda"


def arbitrary(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]


def _rows(given: argparse.Namespace) -> list[dict[str, str]]:
    """The tokenizer has a token for each byte."""
    letters, count = random.Random(0), given.prompts * (given.steps + 1)
    return [
        {"prompt": "".join(letters.choices(string.ascii_letters, k=given.prompt_tokens))}
        for _ in range(count)
    ]


def _now() -> float:
    if _ON_GPU:
        torch.cuda.synchronize()
    return perf_counter()


def _ours(given: argparse.Namespace, folder: Path) -> Iterator[tuple[float, dict[str, float]]]:
    """The time at which each step ended, and what it logged."""
    from loftshard.base.distributed import World
    from train.resolve import resolve_training
    from train.trainer import Trainer
    from train.zero.init import join_world

    world, data = join_world(World()), folder / "prompts.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in _rows(given)))
    shard = DrawnShard(folder / "shards", SHAPES[given.shape], 4, _LORA_RANK, world.device)
    values = {"shards": shard.path, "data": str(data), "objective": "grpo", "reward": f"{__file__}:arbitrary"}
    sizes = {
        "batch_size": given.prompts,
        "generations": given.generations,
        "max_new_tokens": given.new_tokens,
    }
    job = replace(resolve_training(values | sizes), folder=shard)
    trainer = Trainer(job, world, job.tokenize()[0], loader=shard)  # type: ignore[arg-type]
    for _ in range(given.steps + 1):
        details = trainer.step().details
        yield (
            _now(),
            {name: details[name] for name in ("completion_length", "sampling_seconds", "logprob_gap")},
        )


def _trl(given: argparse.Namespace, folder: Path) -> Iterator[tuple[float, dict[str, float]]]:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from benchmarks.step.peers import RandomCheckpoint
    from tests.support.trl_reference import NO_TELEMETRY, with_plain_head

    os.environ.update(NO_TELEMETRY)
    checkpoint, ends = RandomCheckpoint(folder / "model", SHAPES[given.shape]), []
    sys.modules["transformers.modeling_utils"].safe_open = lambda *_, **__: checkpoint  # type: ignore[attr-defined]
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    model = AutoModelForCausalLM.from_pretrained(
        folder / "model", quantization_config=nf4, dtype=torch.bfloat16, device_map={"": DEVICE.type}
    )

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(_now())

    # It generates a whole step's completions at once, and trains on a group at a time.
    options = {
        "num_generations": given.generations,
        "per_device_train_batch_size": given.generations,
        "gradient_accumulation_steps": given.prompts,
        "max_completion_length": given.new_tokens,
        "max_steps": given.steps + 1,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": not _ON_GPU,
    }
    with nullcontext() if _ON_GPU else with_plain_head():
        trainer = GRPOTrainer(
            model,
            reward_funcs=arbitrary,
            args=GRPOConfig(str(folder / "run"), **options | given.trl_options),
            train_dataset=Dataset.from_list(_rows(given)),
            processing_class=AutoTokenizer.from_pretrained(folder / "model"),
            peft_config=LoraConfig(r=_LORA_RANK, lora_alpha=_LORA_RANK, target_modules="all-linear"),
            callbacks=[Clock()],
        )
        trainer.train()
    for end, row in zip(ends, trainer.state.log_history, strict=False):
        yield end, {"completion_length": row["completions/mean_length"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    stacks = {"loftshard": _ours, "trl": _trl}
    parser.add_argument("stack", choices=stacks)
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    for name, default in (("prompts", 8), ("generations", 8), ("prompt-tokens", 128), ("new-tokens", 512)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--steps", type=int, default=2, help="that are timed")
    parser.add_argument("--trl-options", type=json.loads, default={}, help="of GRPOConfig, as JSON")
    parser.add_argument("--out", type=Path, help="A file to append the result to.")
    given = parser.parse_args()
    with TemporaryDirectory() as folder:
        ends, logged = zip(*stacks[given.stack](given, Path(folder)), strict=True)
    result = {name: value for name, value in vars(given).items() if name != "out"} | logged[-1]
    result["step_seconds"] = round(median(later - earlier for earlier, later in pairwise(ends)), 3)
    result["peak_gib"] = round(torch.cuda.max_memory_allocated() / 2**30, 1) if _ON_GPU else None
    print(json.dumps(result))
    if given.out:
        with given.out.open("a") as file:
            print(json.dumps(result | environment()), file=file)


if __name__ == "__main__":
    main()
