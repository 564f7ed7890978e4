"""Time a training step of ours beside Unsloth and PEFT + bitsandbytes, on a random model of Llama-3-8B's shape.

    python -m benchmarks.step --out step.json

It needs one 80 GB GPU, 35 GB of disk, and `pip install unsloth bitsandbytes liger-kernel`. Each stack runs
in a process of its own. They load side by side, and are then timed one at a time while the others wait.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.step_cases import Case, Contender, environment

ALL, NONE = Case(2, 2048, "all"), Case(2, 2048, "none")
SHORT = (Case(1, 512, "all"), Case(1, 512, "none"))
PROFILED, PACKED = replace(NONE, profile=True), replace(NONE, example_length=400)
# The members of a wave are on the GPU together. Unsloth compiles for a long time in each of its two
# modes, so each has a process.
WAVES = (
    (
        Contender("ours", "ours", (ALL, *SHORT, PACKED, PROFILED)),
        Contender("ours, fp8", "ours", (ALL, PROFILED), compute="fp8"),
        Contender("Unsloth", "unsloth", (NONE, SHORT[1])),
        Contender("Unsloth", "unsloth", (ALL, SHORT[0])),
        Contender("ours, offload", "ours", (ALL, Case(1, 2048, "all")), steps=3, offload=True),
    ),
    (
        Contender("ours, 2 bits", "ours", (ALL, NONE), steps=4, bits=2),
        Contender("ours, 3 bits", "ours", (ALL, NONE), steps=4, bits=3),
        Contender("PEFT + bitsandbytes + ZeRO-3, tuned", "peft-zero3", (ALL,), steps=3),
        Contender("PEFT + bitsandbytes + ZeRO-3, as usual", "peft-zero3-default", (ALL,), steps=3),
        Contender("PEFT + bitsandbytes", "peft", (ALL, NONE), steps=4),
    ),
)
_SPAWN = multiprocessing.get_context("spawn")


class Worker:
    """A contender in its own process, which does nothing between `go` and the next `go`."""

    def __init__(self, contender: Contender, work: Path, stack: ExitStack) -> None:
        self.contender, self.failure = contender, ""
        self._pipe, theirs = _SPAWN.Pipe()
        self.process = _SPAWN.Process(target=_work, args=(contender, work, theirs), daemon=True)
        self.process.start()
        theirs.close()
        stack.callback(self.end)

    def go(self) -> None:
        if not self.failure:
            self._pipe.send(None)

    def wait(self) -> dict[str, Any] | None:
        try:
            message = self.failure or self._pipe.recv()
        except EOFError:
            message = "The process died."
        if isinstance(message, str):
            self.failure = message
            return None
        return message

    def end(self) -> None:
        self.process.kill()
        self.process.join()


def _work(contender: Contender, work: Path, pipe: Connection) -> None:
    os.chdir(tempfile.mkdtemp(dir=work))  # for the runs and caches that a stack leaves behind
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="4")
    os.dup2(2, 1)
    try:
        if contender.stack == "ours":
            from benchmarks.step_ours import measure
        else:
            from benchmarks.peers import measure
        for message in measure(contender, work):
            pipe.send(message)
            pipe.recv()
    except Exception:
        pipe.send(traceback.format_exc())


def _write_model(contender: Contender, work: Path, shape_name: str, changes: dict[str, Any]) -> None:
    from benchmarks.peers import LORA_RANK, write_checkpoint
    from tests.support.random_shards import SHAPES, write_random_shards

    folder, shape = contender.model_folder(work), SHAPES[shape_name] | changes
    if contender.stack == "ours":
        write_random_shards(folder, shape, contender.bits, LORA_RANK)
    else:
        write_checkpoint(folder, shape)


def time_wave(workers: Sequence[Worker]) -> Iterator[dict[str, Any]]:
    for worker in workers:
        worker.go()
    for worker in workers:
        worker.wait()
    for worker in workers:
        for _ in worker.contender.cases:
            worker.go()
            if result := worker.wait():
                yield {"stack": worker.contender.name, **result}
        worker.end()
        if worker.failure:
            yield {"stack": worker.contender.name, "failure": worker.failure}


def time_launch(work: Path, name: str) -> dict[str, float]:
    """Seconds from typing `train` until it has read the data, loaded its shard, and ended its first step."""
    run, marks = (
        work / f"launch-{name}",
        {"Data:": "data_read", " per epoch)": "loaded", "Training: 1/": "first_step"},
    )
    flags = ["--shards", work / "shards-4", "--data", work / "launch.jsonl", "--out", run, "--steps", 100]
    command = [sys.executable, "-m", "train", *map(str, flags), "--seq-len", "2048", "--batch-size", "2"]
    times, said, began = {}, [], time.perf_counter()
    kernels = {"TRITON_CACHE_DIR": str(work / "triton")}  # empty at the first launch
    with subprocess.Popen(command, env=os.environ | kernels, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            said.append(line)
            times |= {
                mark: round(time.perf_counter() - began, 1) for text, mark in marks.items() if text in line
            }
            if "first_step" in times:
                process.kill()  # Its rank ends with it.
                return times
    raise RuntimeError(f"`train` ended before its first step:\n{''.join(said)}")


def _write_launch_data(work: Path) -> None:
    from benchmarks.step_ours import write_data

    write_data(work / "launch.jsonl", 2048)


def run(options: argparse.Namespace, work: Path, stack: ExitStack) -> None:
    os.environ["LOFTSHARD_CACHE"] = str(work / "tokens")
    waves = [[c for c in wave if not options.only or c.name in options.only] for wave in WAVES]
    models = {contender.model_folder(work): contender for wave in waves for contender in wave}
    workers = [[Worker(contender, work, stack) for contender in wave] for wave in waves]
    with ProcessPoolExecutor(len(models) + 2, _SPAWN) as pool:
        jobs = [pool.submit(_write_model, c, work, options.shape, options.config) for c in models.values()]
        jobs.append(pool.submit(_write_launch_data, work))
        report = {**pool.submit(environment).result(), "shape": options.shape, "changes": options.config}
        for job in jobs:
            job.result()
    for worker in (worker for wave in workers for worker in wave):
        worker.wait()

    def record(section: str, row: dict[str, Any]) -> None:
        report.setdefault(section, []).append(row)
        options.out.write_text(json.dumps(report, indent=1) + "\n")
        print({key: value for key, value in row.items() if not isinstance(value, dict)}, flush=True)

    if not options.no_launch and (work / "shards-4").exists():
        for caches in ("cold", "warm"):
            record("launch_seconds", {"caches": caches, **time_launch(work, caches)})
    for wave in workers:
        for row in time_wave(wave):
            record("steps", row)
    if any("failure" in row for row in report["steps"]):
        raise SystemExit(f"Some stacks failed. {options.out} has their errors.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("step.json"))
    parser.add_argument("--only", action="append", choices=sorted({c.name for wave in WAVES for c in wave}))
    parser.add_argument("--no-launch", action="store_true", help="do not time the launch of `train`")
    parser.add_argument("--shape", default="llama-8b", help="one of benchmarks.random_shards' shapes")
    parser.add_argument("--config", type=json.loads, default={}, help="changes to the shape, as JSON")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="loftshard-step-") as work, ExitStack() as stack:
        run(options, Path(work), stack)


if __name__ == "__main__":
    main()
