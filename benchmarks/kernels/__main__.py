"""Time the low-bit GEMM of one matrix beside bf16 cuBLAS, in each direction.

    python -m benchmarks.kernels --out gemm.json

Each is replayed as a CUDA graph, over copies of the weights that outgrow the GPU's cache. The two take turns, for long
enough that the power limit sets the clock, as it does in training.
"""

import argparse
import json
import statistics
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import linear

from benchmarks.environment import environment
from benchmarks.kernels.matrices import copies_for, matrix_spec, random_packed_on_gpu, rotating
from loftshard.kernels.linear.projection import Projection

SHAPES = ((14336, 4096), (4096, 14336), (4096, 4096))  # Llama-3-8B's
TOKENS = (1, 16, 64, 256, 512, 1024, 2048, 4096)
_TURNS, _TURN_MILLISECONDS = 2, 80


def _replayer(call: Callable[[], object], calls: int) -> Callable[[], float]:
    """A function that takes one turn, and gives the microseconds of a call in its second half."""
    graph = torch.cuda.CUDAGraph()
    call()
    graph.capture_begin()
    for _ in range(calls):
        call()
    graph.capture_end()

    def milliseconds(replays: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / replays

    replays = int(_TURN_MILLISECONDS / 2 / milliseconds(2)) + 1
    return lambda: [milliseconds(replays) for _ in range(2)][1] * 1000 / calls


def measure(rows: int, columns: int, bits: int) -> Iterator[dict[str, Any]]:
    spec, size = matrix_spec(rows, columns, bits, lora_rank=0)
    projection = Projection([spec], torch.device("cuda", 0), torch.bfloat16, eight_bit=None)
    packed = rotating(random_packed_on_gpu(spec, size))
    weight = rotating(0.02 * torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16))

    def row(backward: bool, tokens: int) -> dict[str, Any]:
        x = torch.randn(tokens, rows if backward else columns, device="cuda", dtype=torch.bfloat16)
        ours, cublas = (projection.input_gradient, torch.mm) if backward else (projection.forward, linear)
        calls = (lambda: ours(x, packed(), None), lambda: cublas(x, weight()))
        turns = [_replayer(call, copies_for(size)) for call in calls]
        times = zip(*([turn() for turn in turns] for _ in range(_TURNS)), strict=True)
        ours_us, cublas_us = (round(statistics.fmean(each), 1) for each in times)
        case = {"rows": rows, "columns": columns, "bits": bits, "backward": backward, "tokens": tokens}
        return case | {"ours_us": ours_us, "cublas_us": cublas_us}

    return (row(*case) for case in product((False, True), TOKENS))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("gemm.json"))
    parser.add_argument("--bits", type=int, default=4)
    options, report = parser.parse_args(), {**environment(), "gemms": []}
    with torch.cuda.stream(torch.cuda.Stream()):  # A graph cannot be captured on the default one.
        for shape in SHAPES:
            for row in measure(*shape, options.bits):
                print(*row.values(), f"{row['cublas_us'] / row['ours_us']:.2f}", flush=True)
                report["gemms"].append(row)
    options.out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
