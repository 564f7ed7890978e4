"""Time each INT8 kernel on Llama-3-8B's matrices, with several tile configs for the GEMM, beside FP8.

    python -m benchmarks.kernels.int8 --out int8.json

Times are the GPU's alone, in microseconds. FP8's leave out LoRA's expand GEMM, which INT8's GEMM includes.
"""

import argparse
import json
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from benchmarks.environment import environment
from benchmarks.kernels.timing import matrix_spec, median_gpu_microseconds, random_packed_on_gpu
from loftshard.kernels.launch import compiling_together
from loftshard.kernels.linear.fp8 import Fp8Gemm
from loftshard.kernels.linear.int8.gemm import HOPPER_TILES, SMALL_TILES, Int8Gemm, Int8TileConfig
from loftshard.kernels.linear.int8.matrix import Int8Matrix

SHAPES = {"q, k, v": (6144, 4096), "o": (4096, 4096), "gate, up": (28672, 4096), "down": (4096, 14336)}
TOKENS = 4096
CONFIGS = (
    HOPPER_TILES,
    SMALL_TILES,
    Int8TileConfig(128, 128, 128, 8, 3),
    Int8TileConfig(128, 256, 128, 8, 4),
)


def rows_of_report() -> Iterator[dict[str, Any]]:
    device, dtype = torch.device("cuda", 0), torch.bfloat16
    draw = partial(torch.randn, device=device, dtype=dtype)
    for (name, (rows, columns)), backward in product(SHAPES.items(), (False, True)):
        spec, size = matrix_spec(rows, columns)
        packed, matrix = random_packed_on_gpu(spec, size), Int8Matrix(spec, [rows], device, dtype)
        gemms = {config: Int8Gemm(spec, [rows], dtype, backward, config) for config in CONFIGS}
        (unpack, quantize, _), fp8 = matrix.directions[backward], Fp8Gemm(spec, device, backward)
        with compiling_together():
            fp8.compile(dtype)
            for kernel in (unpack, quantize, *gemms.values()):
                kernel.compile()

        x, scales = draw(TOKENS, rows if backward else columns), matrix.scales(packed)
        expansion = draw(TOKENS, spec.lora_rank), draw(spec.lora_a_shape if backward else spec.lora_b_shape)
        calls = {
            "unpack": partial(unpack, packed, scales.outputs[backward], scales.row_sizes),
            "quantize": partial(quantize, x, scales.row_sizes),
            "FP8, all three": partial(fp8, x, packed),
        }
        operands = (*quantize(x, scales.row_sizes), calls["unpack"](), scales.outputs[backward], expansion)
        calls |= {str(config): partial(gemm, *operands) for config, gemm in gemms.items()}
        times = {label: median_gpu_microseconds(call, 32, 150) for label, call in calls.items()}
        yield {"matrix": name, "backward": backward, "card_us": times}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True)
    out, report = parser.parse_args().out, environment()
    for row in rows_of_report():
        print(row, flush=True)
        report.setdefault("kernels", []).append(row)
        out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
