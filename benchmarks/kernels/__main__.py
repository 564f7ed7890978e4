"""Time one linear layer, forward and backward, beside bitsandbytes and bf16 cuBLAS.

    python -m benchmarks.kernels --out kernels.json

`wall_us` is what a training loop sees, the host's work included. `card_us` is the GPU's time alone.
"""

import argparse
import json
import statistics
from collections.abc import Callable, Iterator
from copy import copy
from itertools import cycle, product
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import torch
from torch import Tensor
from torch.nn.functional import linear

from benchmarks.environment import environment
from benchmarks.kernels.timing import (  # fmt: skip
    copies_for,
    gpu_microseconds,
    matrix_spec,
    median_gpu_microseconds,
    random_packed_on_gpu,
    rotating,
    wall_microseconds,
)
from loftshard.kernels.linear.autograd import lowbit_linear
from loftshard.kernels.linear.dequantize import Dequantize
from loftshard.kernels.linear.gemm import LowBitGemm
from loftshard.kernels.linear.triton_path import TILE_CONFIGS

SHAPES = {
    "8B q, o": (4096, 4096),
    "8B k, v": (1024, 4096),
    "8B gate, up": (14336, 4096),
    "8B down": (4096, 14336),
    "70B q, o": (8192, 8192),
    "70B k, v": (1024, 8192),
    "70B gate, up": (28672, 8192),
    "70B down": (8192, 28672),
}
TOKENS = (1, 16, 128, 256, 1024, 4096, 16384)
CROSSOVER_TOKENS = (16, 64, 128, 256, 512, 2048)
LORA_RANKS = (0, 64)
_ROUNDS = 3
_ROUND_MICROSECONDS = 10_000  # A round of one short call would time the start of an idle GPU.


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def layers(
    rows: int, columns: int, lora_rank: int
) -> tuple[dict[str, Callable[[Tensor], Tensor]], list[Tensor]]:
    """Each stack's forward, and the factors that they share."""
    spec, size = matrix_spec(rows, columns, lora_rank=lora_rank)
    packed, weight = rotating(random_packed_on_gpu(spec, size)), rotating(_random(rows, columns) * 0.02)
    # Without double quantization, which is its faster setting.
    codes, state = bnb.functional.quantize_4bit(weight(), quant_type="nf4", compress_statistics=False)
    states = [copy(state) for _ in range(copies_for(size))]
    for each in states:
        each.absmax = state.absmax.clone()
    theirs = cycle([(codes.clone(), each) for each in states]).__next__
    factors = [(_random(*shape) * 0.02).requires_grad_() for shape in (spec.lora_a_shape, spec.lora_b_shape)]
    a, b = factors if lora_rank else (None, None)

    def with_lora(base: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return (lambda x: torch.addmm(base(x), linear(x, factors[0]), factors[1].T)) if lora_rank else base

    def bitsandbytes(x: Tensor) -> Tensor:
        codes, state = theirs()
        return bnb.matmul_4bit(x, codes, state)

    stacks = {
        "ours": lambda x: lowbit_linear(x, packed(), spec, a, b),
        "bitsandbytes": with_lora(bitsandbytes),
        "bf16": with_lora(lambda x: linear(x, weight())),
    }
    return stacks, factors if lora_rank else []


def compare(
    stacks: dict[str, Callable[[Tensor], Tensor]], factors: list[Tensor], x: Tensor, dy: Tensor
) -> dict[str, Any]:
    """The stacks take turns, so that a drift of the GPU's clock falls on all alike."""
    calls = {name: lambda f=f: torch.autograd.grad(f(x), [x, *factors], dy) for name, f in stacks.items()}
    for call in calls.values():
        call()
    counts = {
        name: max(int(_ROUND_MICROSECONDS / wall_microseconds(call, 1)), 1) for name, call in calls.items()
    }
    wall: dict[str, list[float]] = {name: [] for name in calls}
    gpu: dict[str, list[float]] = {name: [] for name in calls}
    for _, (name, call) in product(range(_ROUNDS), calls.items()):
        wall[name].append(wall_microseconds(call, counts[name]))
        gpu[name].append(gpu_microseconds(call, min(counts[name], 4), min(2 * wall[name][-1], 2000)))
    return {
        "wall_us": {name: round(statistics.median(times), 1) for name, times in wall.items()},
        "card_us": {name: round(statistics.median(times), 1) for name, times in gpu.items()},
        "wall_spread": {name: round(max(t) / min(t) - 1, 2) for name, t in wall.items()},
    }


def layer_rows() -> Iterator[dict[str, Any]]:
    for (name, (rows, columns)), lora_rank in product(SHAPES.items(), LORA_RANKS):
        stacks, factors = layers(rows, columns, lora_rank)
        for tokens in TOKENS:
            x, dy = _random(tokens, columns).requires_grad_(), _random(tokens, rows)
            yield {
                "matrix": name,
                "lora_rank": lora_rank,
                "tokens": tokens,
                **compare(stacks, factors, x, dy),
            }


def crossover_rows(rows: int = 14336, columns: int = 4096) -> Iterator[dict[str, Any]]:
    """The GPU's time for each of our two paths, one direction at a time, whichever dispatch would choose."""
    spec, size = matrix_spec(rows, columns)
    device, packed = torch.device("cuda", 0), rotating(random_packed_on_gpu(spec, size))
    dequantize, weight = Dequantize(spec, device), rotating(_random(rows, columns))

    def row(tokens: int, backward: bool) -> dict[str, Any]:
        configs = next((entry for entry in TILE_CONFIGS if tokens <= entry[0].tokens), TILE_CONFIGS[-1])
        fused = LowBitGemm(spec, device, configs[backward], backward)
        x, multiply = _random(tokens, rows if backward else columns), torch.mm if backward else linear
        calls = {
            "fused": lambda: fused(x, packed()),
            "dequantize + cuBLAS": lambda: multiply(x, dequantize(packed(), x.dtype)),
            "bf16": lambda: multiply(x, weight()),
        }
        times = {name: median_gpu_microseconds(call) for name, call in calls.items()}
        return {"rows": rows, "columns": columns, "tokens": tokens, "backward": backward, "card_us": times}

    return (row(tokens, backward) for backward, tokens in product((False, True), CROSSOVER_TOKENS))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("kernels.json"))
    out, report = parser.parse_args().out, environment()
    # For every stack: handing over to a thread only adds time.
    torch.autograd.set_multithreading_enabled(False)
    for section, rows in (("layers", layer_rows), ("crossover", crossover_rows)):
        for row in rows():
            print(row, flush=True)
            report.setdefault(section, []).append(row)
        out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
