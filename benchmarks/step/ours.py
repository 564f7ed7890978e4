"""Our side of the step benchmark: `train`'s own steps and logging, timed as it times them for `metrics.jsonl`."""

import cProfile
import gc
import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig

from benchmarks.random_data import write_data
from benchmarks.step.cases import Case, Contender, Referee, shallow_sizes, summary
from benchmarks.step.many_ranks import DrawnShare, SimulatedWorld, join_simulated, redraw_routers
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
from train.memory.speeds import Speeds
from train.reference import score_step, unscored_steps
from train.resolve import resolve_training
from train.run.folder import RunFolder
from train.run.metrics import RunLogger
from train.settings import TrainSettings
from train.trainer import Trainer
from train.zero.config import gathered_bytes
from train.zero.init import join_world
from train.zero.loading import ShardLoader

_CONTEXT_BYTES = 2**30  # of a GPU, which the driver and NCCL take
_PROFILED_STEPS = 2
_LISTED = 40
# A kernel belongs to the first kind that has a word in its name.
_KINDS = {
    "collectives": ("_ring", "nccl"),
    "attention": ("flash", "sdpa", "fmha", "cudnn", "attention_"),
    "products": ("nvjet", "gemm", "cutlass", "cublas"),
    "linear attention": ("delta_rule_", "_short_convolution", "_gated_norm", "chunk_"),
    "MoE routing and gates": ("_route", "_sort_pairs", "_collect_rows", "_expert_gate", "_shared_gate"),
    "LoRA's small products": ("_lora_shrink", "_lora_expand", "_lora_gradients", "grouped_weight_gradient"),
    "dequantization": ("_dequantize", "_unpack", "round_weights"),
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


def measure(contender: Contender, referee: Referee, world: World | None = None) -> None:
    """On one rank, simulated if the contender names more; or on this rank of a real `world`."""
    ranks, link = contender.options.get("ranks", 1), contender.options.get("link", 330)
    world = world or (join_simulated(ranks, 1e9 * link) if ranks > 1 else join_world(World()))
    _warm_up(contender, world, shallow_sizes(AutoConfig.for_model(**contender.config)))
    left_over = torch.cuda.memory_allocated() if world.device.type == "cuda" else 0
    shard = _shard(contender, world, {})
    shard.before_loading = referee.wait_for_turn
    shape = ModelShape.stored_in(shard.manifest, shard.meta_model)
    trainer = _trainer(contender, shard, world)
    packed, unpacked = gathered_bytes(shard.manifest)
    for case in contender.cases:
        _switch(trainer, contender, shard, case)
        _run(trainer, 1)  # The first step of all also sets up the optimizer.
        if isinstance(world, SimulatedWorld):
            redraw_routers(trainer)
        _forget_peak()
        steps = _run(trainer, contender.steps)
        assert math.isfinite(steps[-1].grad_norm), "A step with no finite gradient skips its update."
        speeds = [step.tokens_per_second / world.world_size for step in steps]
        referee.report(
            summary(case, speeds, steps[-1].peak_memory_bytes, steps[-1].loss, contender.warm_up_steps)
            | {
                "lora_rank": contender.lora_rank,
                "expert_rank": contender.options.get("expert_rank", contender.lora_rank),
                "planned_bytes": _planned_bytes(trainer, contender, shape, case),
                "recomputed_layers": sum(layer.recompute for layer in trainer.model.layers),
                "left_over_bytes": left_over,  # by the warm-up; the peak includes them
                "gathered_bytes": packed,
                "gathered_bytes_at_16_bits": unpacked,
                "paths": trainer.model.paths.text(),
            }
            | (_of_many_ranks(trainer, steps[-1]) if world.world_size > 1 else {})
        )
    for case in contender.cases:  # Last, because the profiler leaves launches slower.
        if case.profile:
            _switch(trainer, contender, shard, case)
            referee.report({"case": case.name, **_profile(trainer)})
    discard(trainer)


def _of_many_ranks(trainer: Trainer, step: StepMetrics) -> dict[str, Any]:
    info, speeds = trainer.info, Speeds.measure(trainer.partitions)
    return {
        "ranks": info.world_size,
        "simulated": isinstance(trainer.world, SimulatedWorld),
        "shard_size": trainer.partitions.shard_size,
        "passes": len(trainer.batches.sampler.step(0).micro_batches),
        "tiled": info.tiled,
        "offloaded_layers": info.offloaded_layers,
        "kept_gathered_layers": info.kept_gathered_layers,
        "gathered_bytes_in_a_step": step.gathered_bytes,
        "bus_gb_per_second": round(speeds.adapter * (1 - 1 / info.world_size) / 1e9, 1),
    }


def _warm_up(contender: Contender, world: World, sizes: dict[str, int]) -> None:
    """Compile every kernel on a few layers, which take little of the GPU that other contenders share."""
    shard = _shard(contender, world, sizes, "shallow")
    trainer = _trainer(contender, shard, world)
    for case in contender.cases:
        _switch(trainer, contender, shard, case, 2)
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
    options = contender.options
    details = Path(name).resolve(), contender.config | sizes, options.get("bits", 4), contender.lora_rank
    if world.world_size == 1 and "ranks" not in options:
        return DrawnShard(*details, world.device, options.get("expert_rank"))
    share = DrawnShare(*details, world.device, options.get("expert_rank"))
    share.world = world
    return share


def _job(contender: Contender, shard: DrawnShard, case: Case, world: World) -> TrainJob:
    path = Path(f"data-{case.rows}-{case.length}-{case.example_length}-{case.dpo}.jsonl").resolve()
    names = {spec.name for spec in options_of(TrainSettings)}
    given = {key: value for key, value in contender.options.items() if key in names}
    rows, objective = (case.rows // 2, "dpo") if case.dpo else (case.rows, "sft")
    values = {
        "shards": shard.path,
        "data": write_data(path, case.length, case.example_length, case.dpo, rows * world.world_size),
        "seq_len": case.length,
        "objective": objective,
        "batch_size": rows * world.world_size,
        "micro_batch_size": rows,
        "recompute": case.recompute,
        "steps": 1000,
        **given,
    }
    return replace(resolve_training(values), folder=shard)


def _trainer(contender: Contender, shard: DrawnShard, world: World) -> Trainer:
    """The model is loaded once, and each case brings its own batches and activation checkpointing."""
    chooses = next((case for case in contender.cases if case.recompute == "auto"), contender.cases[0])
    job = _job(contender, shard, chooses, world)
    with ExitStack() as stack:
        if world.device.type == "cuda":
            usable = _gpu_bytes(contender, world) - _CONTEXT_BYTES
            share = usable / torch.cuda.mem_get_info()[1] if "gpu_gib" in contender.options else 1.0
            torch.cuda.set_per_process_memory_fraction(min(share, 1.0))
            if "gpu_gib" in contender.options:
                stack.enter_context(patch("train.memory.room._memory_for_this_rank", lambda _: usable))
        return Trainer(job, world, job.tokenize()[0], loader=cast(ShardLoader, shard))


def _gpu_bytes(contender: Contender, world: World) -> int:
    present = torch.cuda.mem_get_info()[1] if world.device.type == "cuda" else 2**40
    return int(contender.options.get("gpu_gib", present / 2**30) * 2**30)


def _rows_in_a_pass(trainer: Trainer, job: TrainJob) -> int:
    return job.settings.ranks.micro_batch_size or trainer.info.micro_batch_size


def _switch(trainer: Trainer, contender: Contender, shard: DrawnShard, case: Case, steps: int = 0) -> None:
    """Under DPO, this also makes the reference pass over the first `steps` steps, by default the contender's."""
    world = trainer.world
    job = _job(contender, shard, case, world)
    sampler = Sampler(
        job.tokenize()[0], seq_len=case.length, batch_size=job.settings.batch_size,
        micro_batch_size=_rows_in_a_pass(trainer, job), packing=True, seed=0, process_rank=world.process_rank,
        world_size=world.world_size,
    )  # fmt: skip
    assert case.example_length or sampler.step(0).token_count == case.rows * case.length * world.world_size
    counts = {"all": len(trainer.model.layers), "none": 0, "auto": trainer.info.recomputed_layers}
    trainer.model.recompute_first(counts[case.recompute], trainer.info.offloaded_layers)
    trainer.batches = batches = Batches(DPO() if case.dpo else SFT(), sampler, steps or contender.steps)
    # For the log.
    trainer.settings = with_values(trainer.settings, objective=batches.objective.name, beta=None)
    if unscored := unscored_steps(batches):
        with trainer.optimizer.engine_for(0).evaluating() as forward:
            for step in unscored:
                score_step(forward, trainer.partitions, batches, step)


def _planned_bytes(trainer: Trainer, contender: Contender, shape: ModelShape, case: Case) -> int | None:
    """What `prep plan` predicts: with its own choices, or with nothing kept gathered."""
    world, passes = trainer.world, len(trainer.batches.sampler.step(0).micro_batches)
    settings = PlanSettings(
        gpus=world.world_size, shard_size=trainer.partitions.shard_size, seq_len=case.length,
        batch_size=case.rows * world.world_size, micro_batch_size=-(-case.rows // passes),
    )  # fmt: skip
    flags = "--offload" if contender.options.get("offload") else ""
    ways = predict(shape, settings, _gpu_bytes(contender, world) - _CONTEXT_BYTES)["training"]
    (way,) = (way for way in ways if way["flags"] == flags)
    if case.recompute == "auto":
        return way["gpu_bytes"]
    return None if trainer.info.kept_gathered_layers else way[f"gpu_bytes_{case.recompute}_recomputed"]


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
