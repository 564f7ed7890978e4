"""Our side of the step benchmark: `train`'s own steps and logging, timed as it times them for `metrics.jsonl`."""

import cProfile
import gc
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig

from benchmarks.random_data import write_data
from benchmarks.step.cases import Case, Contender, Referee, shallow_sizes, summary
from loftshard.base.distributed import World
from loftshard.base.options import options_of, with_values
from loftshard.model.memory_estimate import ModelShape
from loftshard.objectives.dpo import DPO
from loftshard.objectives.sft import SFT
from loftshard.run.logs import StepMetrics
from prep.predict import predict
from prep.settings import PlanSettings
from tests.support.random_shards import DrawnShard
from train.batching import Batches
from train.data.sampler import Sampler
from train.job import TrainJob
from train.reference import score_step, unscored_steps
from train.resolve import resolve_training
from train.run.folder import RunFolder
from train.run.metrics import RunLogger
from train.settings import TrainSettings
from train.trainer import Trainer
from train.zero.config import gathered_bytes
from train.zero.init import join_world
from train.zero.loading import ShardLoader

_PROFILED_STEPS = 2
_LISTED = 40
# A kernel belongs to the first kind that has a word in its name.
_KINDS = {
    "attention": ("flash", "sdpa", "fmha", "cudnn", "attention_"),
    "products": ("nvjet", "gemm", "cutlass", "cublas"),
    "linear attention": ("delta_rule_", "_short_convolution", "_gated_norm", "chunk_"),
    "MoE routing and gates": ("_route", "_sort_pairs", "_collect_rows", "_expert_gate", "_shared_gate"),
    "LoRA's small products": ("_lora_shrink", "_lora_expand", "_lora_gradients", "grouped_weight_gradient"),
    "dequantization": ("_dequantize", "_unpack"),
    "8-bit casts": ("_quantize_fp8", "_quantize_int8"),
    "norm, rotary, SwiGLU, loss": (
        "_norm_",
        "_rotate",
        "_latent_heads",
        "_swiglu_",
        "_cross_entropy",
        "triton_",
    ),
    "Adam": ("multi_tensor",),
    "copies, sums and the rest": ("",),
}


def measure(contender: Contender, referee: Referee) -> None:
    world = join_world(World())
    config = AutoConfig.for_model(**contender.config)
    _warm_up(contender, world, shallow_sizes(config))
    left_over = torch.cuda.memory_allocated() if world.device.type == "cuda" else 0
    shard = _shard(contender, world, {})
    shard.before_loading = referee.wait_for_turn
    samplers = {case: _sampler(contender, shard, case) for case in contender.cases}
    planned = {case: _planned_bytes(contender, shard, case) for case in contender.cases}
    trainer = _trainer(contender, shard, world)
    packed, unpacked = gathered_bytes(shard.manifest)
    for case in contender.cases:
        _switch(trainer, case, samplers[case], contender.steps)
        _run(trainer, 1)  # The first step of all also sets up the optimizer.
        _forget_peak()
        steps = _run(trainer, contender.steps)
        speeds = [step.tokens_per_second for step in steps]
        referee.report(
            summary(case, speeds, steps[-1].peak_memory_bytes, steps[-1].loss)
            | {
                "lora_rank": contender.lora_rank,
                "planned_bytes": planned[case],
                "recomputed_layers": sum(layer.recompute for layer in trainer.model.layers),
                "left_over_bytes": left_over,  # by the warm-up; the peak includes them
                "gathered_bytes": packed,
                "gathered_bytes_at_16_bits": unpacked,
                "paths": trainer.model.paths.text(),
            }
        )
    for case in contender.cases:  # Last, because the profiler leaves launches slower.
        if case.profile:
            _switch(trainer, case, samplers[case], contender.steps)
            referee.report({"case": case.name, **_profile(trainer)})


def _warm_up(contender: Contender, world: World, sizes: dict[str, int]) -> None:
    """Compile every kernel on a few layers, which take little of the GPU that other contenders share."""
    shard = _shard(contender, world, sizes, "shallow")
    trainer = _trainer(contender, shard, world)
    for case in contender.cases:
        _switch(trainer, case, _sampler(contender, shard, case), 2)
        _run(trainer, 2)
    discard(trainer)
    del trainer
    gc.unfreeze()
    gc.collect()
    _forget_peak()


def discard(trainer: Trainer) -> None:
    trainer.close()
    trainer.model.recompute_first(0)
    for parameter in trainer.partitions.parameters.values():  # DeepSpeed's hooks may outlive the model.
        parameter.ds_tensor.data = parameter.data = parameter.new_empty(0)


def _shard(contender: Contender, world: World, sizes: dict[str, int], name: str = "whole") -> DrawnShard:
    shape, bits = contender.config | sizes, contender.options.get("bits", 4)
    return DrawnShard(Path(name).resolve(), shape, bits, contender.lora_rank, world.device)


def _job(contender: Contender, shard: DrawnShard, case: Case) -> TrainJob:
    path = Path(f"data-{case.length}-{case.example_length}-{case.dpo}.jsonl").resolve()
    names = {spec.name for spec in options_of(TrainSettings)}
    given = {key: value for key, value in contender.options.items() if key in names}
    rows, objective = (case.rows // 2, "dpo") if case.dpo else (case.rows, "sft")
    values = {
        "shards": shard.path,
        "data": write_data(path, case.length, case.example_length, case.dpo),
        "seq_len": case.length,
        "objective": objective,
        "batch_size": rows,
        "micro_batch_size": rows,
        "recompute": case.recompute,
        "steps": 1000,
        **given,
    }
    return replace(resolve_training(values), folder=shard)


def _trainer(contender: Contender, shard: DrawnShard, world: World) -> Trainer:
    """The model is loaded once, and each case brings its own batches and activation checkpointing."""
    chooses = next((case for case in contender.cases if case.recompute == "auto"), contender.cases[0])
    job = _job(contender, shard, chooses)
    return Trainer(job, world, job.tokenize()[0], loader=cast(ShardLoader, shard))


def _sampler(contender: Contender, shard: DrawnShard, case: Case) -> Sampler:
    job = _job(contender, shard, case)
    sampler = Sampler(
        job.tokenize()[0], seq_len=case.length, batch_size=job.settings.batch_size,
        micro_batch_size=job.settings.batch_size, packing=True, seed=0, process_rank=0, world_size=1,
    )  # fmt: skip
    assert case.example_length or sampler.step(0).token_count == case.rows * case.length
    return sampler


def _switch(trainer: Trainer, case: Case, sampler: Sampler, steps: int) -> None:
    """Under DPO, this also makes the reference pass over the first `steps` steps."""
    counts = {"all": len(trainer.model.layers), "none": 0, "auto": trainer.info.recomputed_layers}
    trainer.model.recompute_first(counts[case.recompute], trainer.info.offloaded_layers)
    trainer.batches = batches = Batches(DPO() if case.dpo else SFT(), sampler, steps)
    trainer.settings = with_values(
        trainer.settings, objective=batches.objective.name, beta=None
    )  # for the log
    if unscored := unscored_steps(batches):
        with trainer.optimizer.engine_for(0).evaluating() as forward:
            for step in unscored:
                score_step(forward, trainer.partitions, batches, step)


def _planned_bytes(contender: Contender, shard: DrawnShard, case: Case) -> int | None:
    """What `prep plan` predicts."""
    shape = ModelShape.stored_in(shard.manifest, shard.meta_model)
    settings = PlanSettings(seq_len=case.length, batch_size=case.rows, micro_batch_size=case.rows)
    flags = "--offload" if contender.options.get("offload") else ""
    (way,) = (way for way in predict(shape, settings, 2**40)["training"] if way["flags"] == flags)
    return way.get(f"gpu_bytes_{case.recompute}_recomputed")


def _forget_peak() -> None:
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _run(trainer: Trainer, steps: int) -> list[StepMetrics]:
    """Take and log a run's first steps, as `train` does between checkpoints."""
    trainer.global_step, taken = 0, []
    with ExitStack() as stack:
        run = RunFolder(Path(stack.enter_context(TemporaryDirectory(dir="."))))
        logger = RunLogger(run, 0, steps, trainer.settings, stack)
        for _ in range(steps):
            taken.append(trainer.step())
            logger.step(taken[-1])
    return taken


def _profile(trainer: Trainer) -> dict[str, Any]:
    _run(trainer, 1)
    return _host_profile(trainer) | (_gpu_profile(trainer) if trainer.world.device.type == "cuda" else {})


def _host_profile(trainer: Trainer) -> dict[str, Any]:
    """The functions in which Python spends the most of one step, with their callees and without."""
    with cProfile.Profile() as profiler:
        trainer.step()
    entries = profiler.getstats()

    def costliest(seconds: str) -> dict[str, float]:
        found = {}
        for entry in sorted(entries, key=attrgetter(seconds), reverse=True)[:_LISTED]:
            code = entry.code
            name = code if isinstance(code, str) else f"{Path(code.co_filename).name}: {code.co_qualname}"
            found[f"{entry.callcount} x {name}"] = round(1000 * getattr(entry, seconds), 1)
        return found

    return {"host_own_ms": costliest("inlinetime"), "host_total_ms": costliest("totaltime")}


def _gpu_profile(trainer: Trainer) -> dict[str, Any]:
    """The milliseconds that a step keeps the GPU busy, by kind and for the costliest kernels."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(_PROFILED_STEPS):
            trainer.step()
            torch.cuda.synchronize()
    by_kind: dict[str, float] = dict.fromkeys(_KINDS, 0.0)
    by_kernel: Counter[str] = Counter()
    launches = 0
    for event in profiler.key_averages():
        if microseconds := event.self_device_time_total // _PROFILED_STEPS:
            kind = next(kind for kind, words in _KINDS.items() if any(word in event.key for word in words))
            by_kind[kind] += microseconds
            by_kernel[f"{event.count // _PROFILED_STEPS} x {event.key[:140]}"] += microseconds
            launches += event.count // _PROFILED_STEPS
    return {
        "launches": launches,
        "busy_ms": {kind: round(time / 1000, 1) for kind, time in by_kind.items()},
        "kernels_ms": {name: round(time / 1000, 2) for name, time in by_kernel.most_common(_LISTED)},
    }
