"""Peak memory and time of one step on one long sequence, on random weights of a real shape.

    python -m benchmarks.long_context --out long.json 131072,layers=32,gpu_gib=24,examples=4096 500000,layers=2

A case is a length, followed by any of these, with commas between:

    layers=N     build only so many layers. The result then has an extrapolation to the whole model.
    gpu_gib=G    let PyTorch's allocator reserve no more than this, less 0.75 GiB for the driver's context
    examples=N   pack the row from examples of N tokens. Attention is then quick, and all tensors are as large.
    a setting of `train`, such as tiling=on or offload_activations=all

`train` makes its own choices, for a GPU of that size. Each case takes one step of two tiles to compile the kernels,
and then one timed step, which includes pinning the host's memory.
"""

import argparse
import gc
import json
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.environment import environment
from benchmarks.random_data import write_data
from benchmarks.step.ours import discard
from loftshard.base.distributed import World
from loftshard.data.batch import Step, collate
from loftshard.model.memory_estimate import TILE_TOKENS, ModelShape, Savings, Workload, footprint
from prep.predict import predict
from prep.settings import PlanSettings
from tests.support.random_shards import SHAPES, DrawnShard
from train.memory.room import peak_memory_bytes
from train.resolve import resolve_training
from train.trainer import Trainer
from train.zero.init import join_world
from train.zero.loading import ShardLoader

_CONTEXT_BYTES = 3 * 2**28
_LORA_RANK = 64


def one_row(length: int, example_length: int) -> Step:
    ids = np.random.default_rng(0).integers(3, 250, length)
    examples = np.split(ids, range(example_length, length, example_length))
    batch = collate([[(example, np.ones(len(example), dtype=bool)) for example in examples]])
    return Step((batch,), len(batch.targets), length)


def measure(world: World, work: Path, shape: dict[str, Any], case: str) -> dict[str, Any]:
    first, *words = case.split(",")
    length, given = int(first), dict(word.split("=") for word in words)
    depth, examples = shape["num_hidden_layers"], int(given.pop("examples", length))
    layers, memory = int(given.pop("layers", depth)), int(float(given.pop("gpu_gib", 80)) * 2**30)
    on_gpu = world.device.type == "cuda"
    if on_gpu:
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min((memory - _CONTEXT_BYTES) / total, 1.0))
    shard = DrawnShard(work / "shards", shape | {"num_hidden_layers": layers}, 4, _LORA_RANK, world.device)
    values = {
        "shards": shard.path,
        "data": write_data(work / "data.jsonl", 64),
        "seq_len": length,
        "batch_size": 1,
        "steps": 9,
        **given,
    }
    job = replace(resolve_training(values), folder=shard)
    with patch("train.memory.room._memory_for_this_rank", lambda _: memory - _CONTEXT_BYTES):
        trainer = Trainer(job, world, job.tokenize()[0], loader=cast(ShardLoader, shard))
    savings = Savings(trainer.info.recomputed_layers, trainer.info.tiled, trainer.info.offloaded_layers)
    trainer.step(one_row(min(2 * TILE_TOKENS, length), min(examples, 2 * TILE_TOKENS)))
    step = one_row(length, examples)
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    metrics = trainer.step(step)
    seconds, peak = time.perf_counter() - began, peak_memory_bytes(world)
    stats = torch.cuda.memory_stats() if on_gpu else {}
    offload = trainer.model.layers[0].offload
    built = ModelShape.stored_in(shard.manifest, shard.meta_model)
    result = {
        "case": case, "tokens": length, "layers": layers, "example_tokens": examples, **savings._asdict(),
        "seconds": round(seconds, 2), "loss": metrics.loss, "grad_norm": metrics.grad_norm,
        "peak_memory_bytes": peak, "planned_bytes": _planned(built, length, savings),
        "peak_active_bytes": stats.get("active_bytes.all.peak"),
        "peak_reserved_bytes": stats.get("reserved_bytes.all.peak"),
        "allocator_retries": stats.get("num_alloc_retries"),
        "pinned_bytes": sum(chunk.nbytes for chunk in offload.free_chunks) if offload else 0,
        "paths": trainer.model.paths.text(),
    }  # fmt: skip
    if layers < depth:
        result["whole_model"] = _extrapolate(built, depth, memory, result)
    discard(trainer)
    return result


def _planned(shape: ModelShape, length: int, savings: Savings) -> int:
    trained = [layer.lora_elements for layer in shape.layers]
    return footprint(shape, Workload(1, length, sum(trained), max(trained)), *savings).total


def _extrapolate(built: ModelShape, depth: int, memory: int, result: dict[str, Any]) -> dict[str, Any]:
    """Add the other layers' weights and optimizer state, and the inputs that `prep plan` leaves on the GPU."""
    whole, length = (
        replace(built, layers=built.layers[:1] * depth, parts=built.parts[:1] * depth),
        result["tokens"],
    )
    way = predict(whole, PlanSettings(seq_len=length, batch_size=1), memory)["training"][0]
    return {
        "offloaded": way["offloaded_layers"],
        "peak_memory_bytes": result["peak_memory_bytes"] + way["gpu_bytes"] - result["planned_bytes"],
        "ram_bytes": way["ram_bytes_per_rank"],
        "seconds": round(result["seconds"] * depth / result["layers"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    options = parser.parse_args()
    world = join_world(World())
    report: dict[str, Any] = {**environment(), "shape": options.shape, "cases": []}
    for case in options.cases:
        with tempfile.TemporaryDirectory() as work:
            os.environ["LOFTSHARD_CACHE"] = work
            try:
                result = measure(world, Path(work), SHAPES[options.shape], case)
            except torch.OutOfMemoryError as error:
                result = {"case": case, "failure": str(error)}
        gc.unfreeze()
        gc.collect()
        print(json.dumps(result), flush=True)
        report["cases"].append(result)
        if options.out:
            options.out.write_text(json.dumps(report, indent=1) + "\n")
    if any("failure" in result for result in report["cases"]):
        raise SystemExit("Some cases ran out of memory.")


if __name__ == "__main__":
    main()
