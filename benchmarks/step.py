"""Time a training step of ours beside Unsloth and PEFT + bitsandbytes, on random models of real shapes.

    python -m benchmarks.step --out step.json gemma3-4b gemma3-4b,unsloth llama-8b,1x512:none,lora_dropout=0.05

A contender is a shape of tests/support/random_shards.py, followed by any of these, with commas between:

    a stack     ours (the default), unsloth, peft, peft-zero3, peft-zero3-default
    cases       ROWSxLENGTH:RECOMPUTE[:examplesLENGTH][:dpo][:profile]; by default 2x2048:all,2x2048:none:profile
    options     a setting of `train` (compute=fp8, offload=true), bits=3, lora_rank=16, timed_steps=8,
                config.num_hidden_layers=4, or an environment variable in capitals

It needs one 80 GB GPU and, for the peers, `pip install unsloth bitsandbytes liger-kernel`. Weights are drawn on the
GPU. Each contender has a process of its own. They compile side by side, on a few layers each, and then take turns.
During a turn the others are suspended, except that the peers go on compiling while ours is timed.
"""

import argparse
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from benchmarks.step_cases import STACKS, Contender, environment

_SPAWN = multiprocessing.get_context("spawn")
_READY, _DONE = "ready", "done"


@dataclass(frozen=True)
class _PipeReferee:
    pipe: Connection

    def wait_for_turn(self) -> None:
        self.pipe.send(_READY)
        self.pipe.recv()

    def report(self, row: dict[str, Any]) -> None:
        self.pipe.send(row)


def _work(contender: Contender, work: Path, log: Path, pipe: Connection) -> None:
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    os.setpgrp()  # so that its compilers are suspended and ended with it
    os.chdir(tempfile.mkdtemp(dir=work))  # for the runs and caches that a stack leaves behind
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="2")
    os.environ.update({key: str(value) for key, value in contender.options.items() if key.isupper()})
    try:
        if contender.stack == "ours":
            from benchmarks.step_ours import measure
        else:
            os.nice(10)
            from benchmarks.peers import measure
        measure(contender, _PipeReferee(pipe))
        pipe.send(_DONE)
    except Exception:
        pipe.send({"failure": traceback.format_exc()})


class Worker:
    """A contender in its own process."""

    def __init__(self, contender: Contender, work: Path, log: Path, stack: ExitStack) -> None:
        self.contender, self.is_peer = contender, contender.stack != "ours"
        self.ready_after: float | None = None  # seconds
        self.pipe, theirs = _SPAWN.Pipe()
        self._process = _SPAWN.Process(target=_work, args=(contender, work, log, theirs))
        self._began = time.monotonic()
        self._process.start()
        theirs.close()
        stack.callback(self.end)

    def receive(self, seconds: float) -> Any:
        try:
            message = self.pipe.recv() if self.pipe.poll(seconds) else {"failure": "It ran out of time."}
        except (EOFError, ConnectionError):
            message = {"failure": "The process died."}
        if message == _READY:
            self.ready_after = round(time.monotonic() - self._began, 1)
        return message

    def signal(self, number: int) -> None:
        if self._process.is_alive():
            with suppress(ProcessLookupError):  # It has no group yet.
                os.killpg(self._process.pid or 0, number)

    def end(self) -> None:
        self.signal(signal.SIGKILL)
        self._process.kill()
        self._process.join()


def take_turns(
    workers: list[Worker], options: argparse.Namespace, record: Callable[[Worker, dict[str, Any]], None]
) -> None:
    """Time each worker once it is ready, ours first. One that fails or hangs loses only its own cases."""
    while workers:
        ready = sorted((w for w in workers if w.ready_after is not None), key=lambda w: w.is_peer)
        warming = {worker.pipe: worker for worker in workers if worker not in ready}
        arrived = wait(list(warming), 0 if ready else options.patience)
        for worker in [w for pipe, w in warming.items() if pipe in arrived or not (arrived or ready)]:
            if (message := worker.receive(0)) != _READY:
                record(worker, message)
                workers.remove(worker)
                worker.end()
        if arrived or not ready:
            continue
        timed = ready[0]
        workers.remove(timed)
        suspended = [w for w in warming.values() if timed.is_peer or options.alone or not w.is_peer]
        for worker in suspended:
            worker.signal(signal.SIGSTOP)
        with suppress(ConnectionError):
            timed.pipe.send(None)
        while (message := timed.receive(options.patience)) != _DONE:
            record(timed, message | {"peers_compiling": len(warming) - len(suspended)})
            if "failure" in message:
                break
        timed.end()
        for worker in suspended:
            worker.signal(signal.SIGCONT)


def time_launch(work: Path, name: str) -> dict[str, float]:
    """Seconds from typing `train` until it has read the data, loaded its shard, and ended its first step."""
    run, marks = (
        work / f"launch-{name}",
        {"Data:": "data_read", " per epoch)": "loaded", "Training: 1/": "first_step"},
    )
    flags = ["--shards", work / "shards", "--data", work / "launch.jsonl", "--out", run, "--steps", 100]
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


def _write_launch_files(work: Path) -> None:
    from benchmarks.step_ours import write_data
    from tests.support.random_shards import SHAPES, write_random_shards

    write_data(work / "launch.jsonl", 2048)
    write_random_shards(work / "shards", SHAPES["llama-8b"])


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
    log = options.out.with_suffix(".log")
    workers = [Worker(contender, work, log, stack) for contender in contenders]
    with ProcessPoolExecutor(2, _SPAWN) as pool:
        launch_files = pool.submit(_write_launch_files, work) if options.launch else None
        report: dict[str, Any] = {**pool.submit(environment).result(), "steps": []}
        rows: dict[tuple[Worker, str | None], dict[str, Any]] = {}
        crowded_out: list[Contender] = []
        began = time.monotonic()

        def save() -> None:
            options.out.write_text(json.dumps(report | {"steps": list(rows.values())}, indent=1) + "\n")

        def record(worker: Worker, row: dict[str, Any]) -> None:
            contender = worker.contender
            print(f"{time.monotonic() - began:4.0f} s  {_line(contender, row)}", flush=True)
            left = tuple(case for case in contender.cases if (worker, case.name) not in rows)
            if "out of memory" in row.get("failure", "") and left and worker in workers and workers[1:]:
                crowded_out.append(replace(contender, cases=left))
                return
            who = {"shape": contender.shape, "stack": STACKS[contender.stack], "options": contender.options}
            rows.setdefault((worker, row.get("case")), who).update(row, ready_seconds=worker.ready_after)
            save()

        take_turns(list(workers), options, record)
        for contender in crowded_out:
            take_turns([Worker(contender, work, log, stack)], options, record)
        if launch_files:
            launch_files.result()
            report["launch_seconds"] = [{"caches": c, **time_launch(work, c)} for c in ("cold", "warm")]
            print(report["launch_seconds"], flush=True)
            save()
    if any("failure" in row for row in rows.values()):
        raise SystemExit(f"Some contenders failed. {options.out} has their errors.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("contenders", nargs="+")
    parser.add_argument(
        "--out", type=Path, default=Path("step.json"), help="the stacks' output goes beside it"
    )
    parser.add_argument(
        "--launch", action="store_true", help="also time `train`'s launch on 8B shards on disk"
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
        run(contenders, options, Path(work), stack)


if __name__ == "__main__":
    main()
