"""Our side of the step benchmark: `train`'s own loop, timed by the `metrics.jsonl` that it writes."""

import json
import random
import string
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.step_cases import WARM_UP_STEPS, Case, Contender, summary
from prep.distributed import World
from prep.format.reader import ModelFolder
from train.data.batch import Step
from train.data.cache import tokenize
from train.load import Session
from train.settings import TrainSettings
from train.trainer import Training, prepare_training, run_training
from train.zero.config import gathered_bytes
from train.zero.init import join_world

_PROFILED_STEPS = 2
# A kernel belongs to the first kind that has a word in its name.
_KINDS = {
    "attention": ("flash", "sdpa", "fmha", "cudnn"),
    "products": ("nvjet", "gemm", "cutlass", "cublas", "_matmul"),
    "SwiGLU's backward, with three LoRA gradients": ("_swiglu_lora",),
    "LoRA's small products": ("_lower", "_raise", "_gradients"),
    "dequantization": ("_dequantize", "_unpack"),
    "FP8 casts": ("_narrow",),
    "norm, rotary, SwiGLU, loss": ("_norm_", "_rotate", "_swiglu_", "_cross_entropy"),
    "Adam": ("multi_tensor",),
    "copies, sums and the rest": ("",),
}


class _Enough(Exception):
    """Leaves the loop between two steps, before it would save a checkpoint."""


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
    folder, runs = ModelFolder(contender.model_folder(work)), count()

    def settings_for(case: Case) -> TrainSettings:
        run = Path(f"run-{next(runs)}").resolve()
        return TrainSettings(
            shards=folder.path, data=write_data(run.with_suffix(".jsonl"), case.length, case.example_length),
            seq_len=case.length, batch_size=case.rows, micro_batch_size=case.rows, recompute=case.recompute,
            compute=contender.compute, offload=contender.offload, steps=1000, lr=2e-4, save_every=0, out=run,
        )  # fmt: skip

    def training_for(case: Case, loaded: Training | None) -> Training:
        settings = settings_for(case)
        session, data = Session(settings, folder, world), tokenize(str(settings.data), folder.path, settings)
        if loaded is None:
            return prepare_training(session, settings, data, None)
        model = loaded.optimizer.partitions.model
        model.recompute_first(len(model.layers) if case.recompute == "all" else 0)
        return replace(loaded, settings=settings, sampler=session.sampler(data, True, case.rows, seed=0))

    loaded = training_for(replace(contender.cases[0], recompute="all"), None)
    _run(loaded, 2)
    _forget_peak()
    yield None
    packed, unpacked = gathered_bytes(folder.manifest)
    for case in contender.cases:
        _forget_peak()
        training = training_for(case, loaded)
        assert case.example_length or training.sampler.step(0).token_count == case.rows * case.length
        lines = _run(training, WARM_UP_STEPS + contender.steps)
        speeds = [line["tokens_per_second"] for line in lines]
        result = summary(case, speeds, lines[-1]["peak_memory_bytes"], lines[-1]["loss"])
        result |= {"gathered_bytes": packed, "gathered_bytes_at_16_bits": unpacked}
        if case.profile and world.device.type == "cuda":
            result |= _profile(training_for(case, loaded))
        yield result


def _forget_peak() -> None:
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _run(
    training: Training, steps: int, after_step: Callable[[int], None] = lambda _: None
) -> list[dict[str, Any]]:
    sample = training.sampler.step

    def next_batch(taken: int) -> Step:
        after_step(taken)
        if taken == steps:
            raise _Enough
        return sample(taken)

    with suppress(_Enough), patch.object(training.sampler, "step", next_batch):
        run_training(training)
    assert training.settings.out
    return [json.loads(line) for line in (training.settings.out / "metrics.jsonl").read_text().splitlines()]


def _profile(training: Training) -> dict[str, Any]:
    """The milliseconds that a step keeps the card busy, by kind and for the costliest kernels."""
    profiler = profile(activities=[ProfilerActivity.CUDA])

    def switch(step: int) -> None:
        torch.cuda.synchronize()
        if step == 1:
            profiler.start()
        elif step == 1 + _PROFILED_STEPS:
            profiler.stop()

    _run(training, 1 + _PROFILED_STEPS, switch)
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
