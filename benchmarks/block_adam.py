"""BAdam on full weights at 1×512 tokens: ours on one rank and on two that share the GPU, and the `badam` package.

    python -m benchmarks.block_adam --out badam.json

A random model of Llama-3-8B's shape. Both sides visit the same middle layers, so that their backward
passes are equally deep, and keep every activation. A switch's cost is what the steps just after it take
beyond the usual step; its share is that cost over K steps, at the default K.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch

from benchmarks.environment import environment
from benchmarks.random_data import write_data
from loftshard.base.distributed import LAUNCH_FOLDER_VARIABLE, World, world_from_environment
from tests.support.random_shards import SHAPES, write_random_shards
from train.settings import OptimizerSettings

LENGTH, STEPS_PER_BLOCK, VISITS = 512, 8, 4
CONTENDERS = {"ours": 1, "badam package": 1, "ours, two ranks on the card": 2}


def ours(shape: dict[str, Any], work: Path) -> dict[str, Any]:
    from train.memory.room import peak_memory_bytes
    from train.resolve import resolve_training
    from train.trainer import Trainer
    from train.zero.init import join_world

    world = join_world(world_from_environment() or World())
    alone, layers = world.world_size == 1, shape["num_hidden_layers"]
    # Two ranks gather through the host, which is slow, so they show only their peak, across one switch.
    steps_per_block = STEPS_PER_BLOCK if alone else 2
    shards = work / f"shards-{world.world_size}"
    data = write_data(work / f"data-{world.world_size}-{world.process_rank}.jsonl", LENGTH)
    values = {
        "shards": shards,
        "data": data,
        "seq_len": LENGTH,
        "batch_size": world.world_size,
        "steps": 1000,
        "lr": 1e-5,
        "optimizer": "badam",
        "switch_every": steps_per_block,
        "block_order": "ascending",
        "recompute": "none",
        "packing": False,
        "schedule": "constant",
        "warmup_steps": 0,
    }
    job = resolve_training(values)
    trainer = Trainer(job, world, *job.tokenize())
    wait_for_turn(work)

    def step(index: int) -> None:
        trainer.global_step = index
        loss = trainer.step().loss
        if not alone:
            peak_gib = peak_memory_bytes(world) / 2**30
            print(
                f"rank {world.process_rank}, step {index + 1}: loss {loss:.4f}, peak {peak_gib:.2f} GiB",
                flush=True,
            )

    first = first_block(layers) * steps_per_block
    seconds = [timed(step, first + index) for index in range(steps_per_block * VISITS)] if alone else []
    # The peak is highest for the first layer, whose backward is the deepest.
    deepest = [timed(step, index) for index in range(steps_per_block)]
    if not alone:
        for index in range(steps_per_block):
            step(steps_per_block + index)
    peak = {
        "peak_gib": round(peak_memory_bytes(world) / 2**30, 2),
        "first_layer_step_ms": round(1000 * min(deepest), 1),
    }
    return {**summarize(seconds), **peak} if alone else peak


def package(shape: dict[str, Any], work: Path) -> dict[str, Any]:
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.integrations import HfDeepSpeedConfig

    from train.zero.init import import_deepspeed, join_world

    world, deepspeed = join_world(World()), import_deepspeed()
    with world.device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=torch.bfloat16)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": shape["hidden_size"] ** 2},
    }
    announced = HfDeepSpeedConfig(config)  # how the package learns that ZeRO-3 is on
    from badam import BlockOptimizer  # which it must know by the time it is imported

    adam = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0.0, fused=True)
    optimizer = BlockOptimizer(
        adam,
        list(model.named_parameters()),
        switch_block_every=STEPS_PER_BLOCK,
        switch_mode="ascending",
        start_block=first_block(shape["num_hidden_layers"]),
        verbose=0,
    )
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=announced.config)[0]
    optimizer.ds_optimizer = engine.optimizer
    ids = torch.randint(shape["vocab_size"], (1, LENGTH), device=world.device)
    wait_for_turn(work)

    def step(_: int) -> None:
        loss = engine(input_ids=ids, labels=ids, use_cache=False).loss
        engine.backward(loss)
        engine.step()
        loss.item()

    seconds = [timed(step, index) for index in range(STEPS_PER_BLOCK * VISITS)]
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
    return {**summarize(seconds), "peak_gib_in_middle_layers": round(peak / 2**30, 2)}


def first_block(layers: int) -> int:
    return max(layers // 2 - VISITS // 2, 0)


def timed(step: Any, index: int) -> float:
    began = time.perf_counter()
    step(index)
    return time.perf_counter() - began


def summarize(seconds: list[float]) -> dict[str, Any]:
    """The first visit warms up. Each later one holds exactly one switch."""
    visits = [
        seconds[start : start + STEPS_PER_BLOCK]
        for start in range(STEPS_PER_BLOCK, len(seconds), STEPS_PER_BLOCK)
    ]
    step = mean(median(visit) for visit in visits)
    switch = mean(sum(visit) - STEPS_PER_BLOCK * median(visit) for visit in visits)
    block = OptimizerSettings.switch_every * step + switch
    return {
        "step_ms": round(1000 * step, 1),
        "switch_ms": round(1000 * switch, 1),
        "switch_share": round(switch / block, 4),
        "tokens_per_second": round(LENGTH * OptimizerSettings.switch_every / block),
        "all_ms": [round(1000 * value) for value in seconds],
    }


def wait_for_turn(work: Path) -> None:
    """Contenders load at the same time, and are timed one at a time."""
    torch.cuda.empty_cache()
    (work / f"ready-{os.getpid()}").touch()
    sys.stdin.readline()


def start(name: str, work: Path, process_rank: int) -> subprocess.Popen[str]:
    size, meeting = CONTENDERS[name], work / f"meeting-{CONTENDERS[name]}"
    meeting.mkdir(exist_ok=True)
    place = {
        "RANK": process_rank,
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        LAUNCH_FOLDER_VARIABLE: meeting,
    }
    # gloo stages each gather in a new host buffer. These make glibc reuse one, where it would map it afresh.
    place |= {"MALLOC_ARENA_MAX": 1, "MALLOC_MMAP_MAX_": 0, "MALLOC_TRIM_THRESHOLD_": 2**34}
    variables = {**os.environ, **({key: str(value) for key, value in place.items()} if size > 1 else {})}
    command = [
        sys.executable,
        "-m",
        "benchmarks.block_adam",
        *sys.argv[1:],
        "--contender",
        name,
        "--work",
        str(work),
    ]
    return subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, text=True)


def compare(names: list[str], shape: dict[str, Any], work: Path, out: Path) -> None:
    groups: dict[str, list[subprocess.Popen[str]]] = {}
    results: dict[str, Any] = {"environment": environment()}
    try:
        for name in sorted(names, key=lambda name: name.startswith("ours")):
            if name.startswith("ours"):
                write_random_shards(work / f"shards-{CONTENDERS[name]}", shape, 16, 0, CONTENDERS[name])
            groups[name] = [start(name, work, process_rank) for process_rank in range(CONTENDERS[name])]
        for group in groups.values():
            while all(p.poll() is None for p in group) and not all(
                (work / f"ready-{p.pid}").exists() for p in group
            ):
                time.sleep(0.1)
        for name in names:
            for process in groups[name]:
                assert process.stdin
                process.stdin.close()
            failed = any(process.wait() for process in groups[name])
            results[name] = "failed" if failed else json.loads((work / f"{name}.json").read_text())
            print(name, json.dumps(results[name]), flush=True)
            out.write_text(json.dumps(results, indent=1) + "\n")
    finally:
        for process in (process for group in groups.values() for process in group):
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument("--only", choices=CONTENDERS, action="append")
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    shape = SHAPES[options.shape]
    if options.contender:
        result = (package if options.contender == "badam package" else ours)(shape, options.work)
        if os.environ.get("RANK", "0") == "0":
            (options.work / f"{options.contender}.json").write_text(json.dumps(result))
    else:
        with tempfile.TemporaryDirectory() as work:
            compare(options.only or list(CONTENDERS), shape, Path(work), options.out)


if __name__ == "__main__":
    main()
