"""Stage one's speed and memory, on random models of real shapes.

    python -m benchmarks.stage_one plain                                  --calibration none beside PEFT's LoftQ
    python -m benchmarks.stage_one whole --shape llama-8b                 the default: time and peak memory
    python -m benchmarks.stage_one whole --shape llama-70b --layers 2
    python -m benchmarks.stage_one whole --shape llama-8b --layers 3      beside 32 layers: memory against depth

Targets on an H100: 10× PEFT's speed with 98% of the exact SVD's gain; 180 s for the 8B shape; 24 GiB of GPU
memory and 16 GiB of RAM for the 70B shape; 15% more memory for ten times the layers.
"""

import argparse
import json
import multiprocessing
import resource
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.environment import DEVICE, describe_machine
from loftshard.format.codebook import NF4
from loftshard.format.layout import MatrixSpec
from loftshard.format.matrix import dequantize
from loftshard.hf.structure import read_structure
from loftshard.quantize.settings import LoftqSettings
from loftshard.quantize.solver.matrix import Problem, SolverOptions, quantize_chunk
from prep.commands.loftq import run_loftq
from tests.support.random_shards import SHAPES, WEIGHT_SIZE, random_normal, write_model_files

GIB = 2**30


def write_random_source(folder: Path, shape: dict[str, Any]) -> None:
    """A model as transformers saves one, in a file for each layer. Every layer holds the same weights."""
    folder.mkdir(parents=True, exist_ok=True)
    meta_model = write_model_files(folder, shape)
    structure, generator = read_structure(meta_model), torch.Generator().manual_seed(0)

    @cache
    def tensor(role: str, size: tuple[int, ...]) -> Tensor:
        return torch.ones(size).bfloat16() if len(size) == 1 else random_normal(size, WEIGHT_SIZE, generator)

    files = {
        "outer.safetensors": {n: tensor(n, tuple(meta_model.get_parameter(n).shape)) for n in structure.outer}
    }
    for layer in structure.layers:
        own = meta_model.get_submodule(layer.name).named_parameters()
        files[f"{layer.name}.safetensors"] = {f"{layer.name}.{n}": tensor(n, tuple(p.shape)) for n, p in own}
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: save_file(files[name], folder / name), files))
    index = {"weight_map": {key: name for name, tensors in files.items() for key in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def source_folder(options: argparse.Namespace) -> Path:
    shape = SHAPES[options.shape] | ({"num_hidden_layers": options.layers} if options.layers else {})
    folder = options.work / f"{options.shape}-{shape['num_hidden_layers']}"
    if not (folder / "model.safetensors.index.json").exists():
        # In a process of its own: a child's peak RAM starts from its parent's.
        _in_new_process(write_random_source, folder, shape)
    return folder


def measured_run(settings: LoftqSettings) -> dict[str, float]:
    run_loftq(settings)
    peaks = {"ram_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB}
    if DEVICE.type != "cpu":
        peaks["gpu_allocated_gib"] = torch.accelerator.max_memory_allocated() / GIB
        peaks["gpu_reserved_gib"] = torch.accelerator.max_memory_reserved() / GIB
    return peaks


def whole(options: argparse.Namespace) -> dict[str, Any]:
    """`prep loftq` in a new process, from its start to its exit."""
    source = source_folder(options)
    out = source.with_name(f"{source.name}-{Path(options.calibration).stem}")
    settings = LoftqSettings(model=str(source), rank=options.rank, calibration=options.calibration, out=out)
    started = time.perf_counter()
    peaks = _in_new_process(measured_run, settings)
    seconds = time.perf_counter() - started
    shutil.rmtree(out)
    return {"model": source.name, "calibration": options.calibration, "seconds": seconds, **peaks}


def plain(options: argparse.Namespace) -> dict[str, Any]:
    """A layer's matrices, one iteration at 4 bits. The gain is the squared error that BA removes."""
    from peft.utils.loftq_utils import loftq_init

    shape, rows = SHAPES[options.shape], []
    width, inner = shape["hidden_size"], shape["intermediate_size"]
    keys = width // shape["num_attention_heads"] * shape["num_key_value_heads"]
    torch.manual_seed(0)
    for size, count in (((keys, width), 2), ((width, width), 2), ((inner, width), 2), ((width, inner), 1)):
        weight = (torch.randn(size, device=DEVICE) * WEIGHT_SIZE).bfloat16().float()
        spec = MatrixSpec("matrix", *size, 4, NF4, options.rank, 1.0, scale_format="float32")
        ours = partial(quantize_chunk, Problem(weight[None], weight[None]), spec, range(1), SolverOptions())
        peft = partial(loftq_init, weight, 4, options.rank)
        if not rows:
            peft()
        (matrix, our_seconds), ((_, peft_a, peft_b), peft_seconds) = _timed(ours, 3), _timed(peft, 1)
        error = weight - dequantize(matrix.packed, spec).to(DEVICE)
        a, b = (factor[0].to(DEVICE) for factor in matrix.factors)
        share = _gain(error, b @ a) / _gain(error, peft_b @ peft_a)
        rows.append(
            {"shape": size, "count": count, "ours_s": our_seconds, "peft_s": peft_seconds, "gain": share}
        )
    ours_total, peft_total = (sum(row["count"] * row[key] for row in rows) for key in ("ours_s", "peft_s"))
    return {
        "matrices": rows,
        "speed_up": peft_total / ours_total,
        "least_gain": min(row["gain"] for row in rows),
    }


def _gain(error: Tensor, product: Tensor) -> float:
    return (error.double().square().sum() - (error - product).double().square().sum()).item()


def _timed(work: Callable[[], Any], repeats: int) -> tuple[Any, float]:
    """The result, and the median seconds."""
    seconds = []
    for _ in range(repeats):
        torch.get_device_module(DEVICE).synchronize()
        started = time.perf_counter()
        result = work()
        torch.get_device_module(DEVICE).synchronize()
        seconds.append(time.perf_counter() - started)
    return result, sorted(seconds)[repeats // 2]


def _in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=("plain", "whole"))
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument("--layers", type=int, help="default: all of the shape's")
    parser.add_argument("--rank", type=int, default=64)
    parser.add_argument("--calibration", default="synthetic")
    parser.add_argument("--work", type=Path, default=Path("out/stage-one"), help="keeps the random models")
    options = parser.parse_args()
    result = plain(options) if options.case == "plain" else whole(options)
    print(json.dumps({**result, "machine": describe_machine()}))


if __name__ == "__main__":
    main()
