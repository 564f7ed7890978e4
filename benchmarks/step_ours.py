"""Our side of the step benchmark: `train`'s own steps and logging, timed as it times them for `metrics.jsonl`."""

import json
import random
import string
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.step_cases import WARM_UP_STEPS, Case, Contender, summary
from prep.distributed import World
from train.data.sampler import Sampler
from train.preflight import Job, open_job
from train.run.folder import RunFolder
from train.run.metrics import RunLogger, StepMetrics
from train.settings import TrainSettings
from train.trainer import Trainer
from train.zero.config import gathered_bytes
from train.zero.init import join_world

_PROFILED_STEPS = 2
# A kernel belongs to the first kind that has a word in its name.
_KINDS = {
    "attention": ("flash", "sdpa", "fmha", "cudnn"),
    "products": ("nvjet", "gemm", "cutlass", "cublas"),
    "SwiGLU's backward, with three LoRA gradients": ("_swiglu_lora",),
    "LoRA's small products": ("_lora_shrink", "_lora_expand", "_lora_gradients"),
    "dequantization": ("_dequantize", "_unpack"),
    "FP8 casts": ("_quantize_fp8",),
    "norm, rotary, SwiGLU, loss": ("_norm_", "_rotate", "_swiglu_", "_cross_entropy"),
    "Adam": ("multi_tensor",),
    "copies, sums and the rest": ("",),
}


def write_data(path: Path, length: int, example_length: int | None = None) -> str:
    """Texts that fill rows of `length` tokens exactly, or that vary around `example_length`."""
    draw = random.Random(0)
    sizes = [
        draw.randint(example_length // 4, example_length * 7 // 4) if example_length else length
        for _ in range(100)
    ]
    # One token a letter, and one to end the text.
    texts = ("".join(draw.choices(string.ascii_letters, k=size - 1)) for size in sizes)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def measure(contender: Contender, work: Path) -> Iterator[dict[str, Any] | None]:
    """Yields None once imported and again once warm, and then each case's result."""
    yield None
    world = join_world(World())
    numbers = count()

    def job_for(case: Case) -> Job[TrainSettings]:
        data = write_data(Path(f"data-{next(numbers)}.jsonl").resolve(), case.length, case.example_length)
        settings = TrainSettings(
            shards=contender.model_folder(work), data=data, seq_len=case.length, batch_size=case.rows,
            micro_batch_size=case.rows, recompute=case.recompute, compute=contender.compute,
            offload=contender.offload, steps=1000, lr=2e-4,
        )  # fmt: skip
        return open_job(settings)

    job = job_for(replace(contender.cases[0], recompute="all"))
    trainer = Trainer(job, world, *job.tokenize())
    _run(trainer, 2)
    _forget_peak()
    yield None
    packed, unpacked = gathered_bytes(job.folder.manifest)
    for case in contender.cases:
        _forget_peak()
        # The model is loaded once, and each case brings its own batches and activation checkpointing.
        trainer.model.recompute_first(len(trainer.model.layers) if case.recompute == "all" else 0)
        trainer.sampler = Sampler(
            job_for(case).tokenize()[0], seq_len=case.length, batch_size=case.rows, micro_batch_size=case.rows,
            packing=True, seed=0, process_rank=0, world_size=1,
        )  # fmt: skip
        assert case.example_length or trainer.sampler.step(0).token_count == case.rows * case.length
        steps = _run(trainer, WARM_UP_STEPS + contender.steps)
        speeds = [step.tokens_per_second for step in steps]
        result = summary(case, speeds, steps[-1].peak_memory_bytes, steps[-1].loss)
        result |= {"gathered_bytes": packed, "gathered_bytes_at_16_bits": unpacked}
        if case.profile and world.device.type == "cuda":
            result |= _profile(trainer)
        yield result


def _forget_peak() -> None:
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _run(trainer: Trainer, steps: int) -> list[StepMetrics]:
    """Take and log a run's first steps, as `train` does between checkpoints."""
    trainer.global_step, taken = 0, []
    with ExitStack() as stack:
        run = RunFolder(Path(stack.enter_context(TemporaryDirectory(dir="."))))
        logger = RunLogger(run, 0, steps, False, stack)
        for _ in range(steps):
            taken.append(trainer.step())
            logger.step(taken[-1])
    return taken


def _profile(trainer: Trainer) -> dict[str, Any]:
    """The milliseconds that a step keeps the GPU busy, by kind and for the costliest kernels."""
    _run(trainer, 1)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(_PROFILED_STEPS):
            trainer.step()
            torch.cuda.synchronize()
    by_kind: dict[str, float] = dict.fromkeys(_KINDS, 0.0)
    by_kernel: Counter[str] = Counter()
    for event in profiler.key_averages():
        microseconds = event.self_device_time_total // _PROFILED_STEPS
        by_kind[next(k for k, words in _KINDS.items() if any(word in event.key for word in words))] += (
            microseconds
        )
        by_kernel[f"{event.count // _PROFILED_STEPS} x {event.key[:100]}"] += microseconds
    return {
        "busy_ms": {kind: round(time / 1000, 1) for kind, time in by_kind.items()},
        "kernels_ms": {name: round(time / 1000, 2) for name, time in by_kernel.most_common(30)},
    }
