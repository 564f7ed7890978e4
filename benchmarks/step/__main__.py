"""Time a training step of ours beside Unsloth and PEFT + bitsandbytes, on random models of real shapes.

    python -m benchmarks.step --out step.json gemma3-4b gemma3-4b,unsloth llama-8b,1x512:none,lora_dropout=0.05

A contender is a shape of tests/support/random_shards.py, followed by any of these, with commas between:

    a stack     ours (the default), unsloth, peft, peft-zero3, peft-zero3-default
    cases       ROWSxLENGTH:RECOMPUTE[:examplesLENGTH][:dpo][:profile]; by default 2x2048:all,2x2048:none:profile
    options     a setting of `train` (compute=fp8, offload=true), bits=3, lora_rank=16, expert_rank=16, timed_steps=8,
                warm_up_steps=3, gpu_gib=24, config.num_hidden_layers=4, or an environment variable in capitals

Several GPUs: ranks=8,link=330 times rank 0 of eight, over a simulated link of that many GB/s (see many_ranks.py).
ROWS and the speeds are each rank's, and micro_batch_size=null lets `train` choose. ranks=1 is the baseline, on weights
that are drawn alike. Under `torchrun --nproc-per-node 8 -m benchmarks.step`, the same contenders run on real GPUs.

Shared prefixes: prefixes=agent+dpo+chat+nothing times those kinds of data with sharing and without (see prefixes.py).
For a peer, prompt=3000 leaves so many tokens of each row unlabelled.

It needs one 80 GB GPU and, for the peers, `pip install unsloth bitsandbytes liger-kernel`. Weights are drawn on the
GPU. Each contender has a process of its own. They compile side by side, on a few layers each, and then take turns.
During a turn the others are suspended, except that the peers go on compiling while ours is timed.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, chdir
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.environment import environment
from benchmarks.step.cases import STACKS, Contender
from benchmarks.step.turns import SPAWN, Worker, take_turns
from loftshard.base.distributed import World, world_from_environment


def _line(contender: Contender, row: dict[str, Any]) -> str:
    label = " ".join([contender.shape, contender.stack, *(f"{k}={v}" for k, v in contender.options.items())])
    if "failure" in row:
        return f"{label} failed: {row['failure'][-600:]}"
    if "tokens_per_second" not in row:
        return f"{label} | {row['case']}: {row.get('launches')} launches, {row.get('busy_ms')}"
    planned = f" (planned {row['planned_bytes'] / 2**30:.1f})" if row.get("planned_bytes") else ""
    speed = "{tokens_per_second:,} tokens/s ({slowest:,} to {fastest:,})".format(**row)
    return f"{label} | {row['case']}: {speed}, {row['peak_memory_bytes'] / 2**30:.1f} GiB{planned}"


def run(contenders: Sequence[Contender], options: argparse.Namespace, work: Path, stack: ExitStack) -> None:
    os.environ["LOFTSHARD_CACHE"] = str(work / "tokens")
    os.environ["OMP_NUM_THREADS"] = "1"  # Many contenders' threads would spin for each other, for minutes.
    log = options.out.with_suffix(".log")
    workers = [Worker(contender, work, log, stack) for contender in contenders]
    with ProcessPoolExecutor(1, SPAWN) as pool:  # so that this process holds no memory on the GPU
        report: dict[str, Any] = {**pool.submit(environment).result(), "steps": []}
    rows: dict[tuple[Worker, str | None], dict[str, Any]] = {}
    crowded_out: list[Contender] = []
    began = time.monotonic()

    def record(worker: Worker, row: dict[str, Any]) -> None:
        contender = worker.contender
        print(f"{time.monotonic() - began:4.0f} s  {_line(contender, row)}", flush=True)
        left = tuple(case for case in contender.cases if (worker, case.name) not in rows)
        if "out of memory" in row.get("failure", "") and left and worker in workers and workers[1:]:
            crowded_out.append(replace(contender, cases=left))
            return
        who = {"shape": contender.shape, "stack": STACKS[contender.stack], "options": contender.options}
        rows.setdefault((worker, row.get("case")), who).update(row, ready_seconds=worker.ready_after)
        options.out.write_text(json.dumps(report | {"steps": list(rows.values())}, indent=1) + "\n")

    take_turns(list(workers), options, record)
    for contender in crowded_out:
        take_turns([Worker(contender, work, log, stack)], options, record)
    if any("failure" in row for row in rows.values()):
        raise SystemExit(f"Some contenders failed. {options.out} has their errors.")


def run_as_rank(contenders: Sequence[Contender], out: Path, work: Path, world: World) -> None:
    """Under torchrun, one contender after the other. Those for a single rank are left out."""
    from benchmarks.step.ours import measure
    from train.zero.init import join_world, leave_world

    os.environ["LOFTSHARD_CACHE"] = str(work / "tokens")
    world, rows = join_world(world), dict[tuple[int, str], dict[str, Any]]()

    def record(index: int, row: dict[str, Any]) -> None:
        contender = contenders[index]
        who = {"shape": contender.shape, "stack": contender.stack, "options": contender.options}
        rows.setdefault((index, row["case"]), who).update(row)
        if world.is_main:
            print(_line(contender, row), flush=True)
            out.write_text(json.dumps(environment() | {"steps": list(rows.values())}, indent=1) + "\n")

    for index, contender in enumerate(contenders):
        if contender.stack == "ours" and contender.options.get("ranks") != 1:
            referee: Any = SimpleNamespace(wait_for_turn=world.barrier, report=partial(record, index))
            with chdir(tempfile.mkdtemp(dir=work)):
                measure(contender, referee, world)
    leave_world(world)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("contenders", nargs="+")
    parser.add_argument(
        "--out", type=Path, default=Path("step.json"), help="the stacks' output goes beside it"
    )
    parser.add_argument("--alone", action="store_true", help="suspend the peers too while ours is timed")
    parser.add_argument("--patience", type=float, default=600, help="seconds of silence that count as a hang")
    options = parser.parse_args()
    try:
        contenders = [Contender.parse(text) for text in options.contenders]
    except ValueError as error:
        parser.error(str(error))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the workers are ended
    with tempfile.TemporaryDirectory(prefix="loftshard-step-") as work, ExitStack() as stack:
        if (world := world_from_environment()) and world.world_size > 1:
            run_as_rank(contenders, options.out.resolve(), Path(work), world)
        else:
            run(contenders, options, Path(work), stack)


if __name__ == "__main__":
    main()
