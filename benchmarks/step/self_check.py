"""Time the kernels' check of themselves, on a few layers of a real shape.

    python -m benchmarks.step.self_check llama-8b

Run it twice: the first time also compiles the kernels, as a first step would without the check.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig

from benchmarks.step.cases import Contender, shallow_sizes
from loftshard.model.build import assemble
from loftshard.model.compute import ModelOptions
from loftshard.model.proof import verdicts
from tests.support.random_shards import DrawnShard


def main() -> None:
    contender, device = Contender.parse(sys.argv[1]), torch.device("cuda", 0)
    shape = contender.config | shallow_sizes(AutoConfig.for_model(**contender.config))
    torch.ones((8, 8), device=device).matrix_power(2)  # Any run starts CUDA and cuBLAS.
    with tempfile.TemporaryDirectory() as work:
        os.environ["LOFTSHARD_CACHE"] = work
        shard = DrawnShard(Path(work) / "shard", shape, 4, contender.lora_rank, device)
        row, proves_on = {"shape": contender.shape}, verdicts.proves_on
        for name in ("compiling", "unchecked", "checked", "remembered"):
            verdicts.proves_on = proves_on if name in ("checked", "remembered") else lambda device: False
            began = time.perf_counter()
            paths = assemble(shard, ModelOptions(device, torch.bfloat16)).paths
            row[f"seconds, {name}"] = f"{time.perf_counter() - began:.2f}"
    print(json.dumps(row | {"peak_memory_bytes": torch.cuda.max_memory_allocated(), "paths": paths.text()}))


if __name__ == "__main__":
    main()
