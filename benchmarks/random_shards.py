"""Write a shard folder of random weights in seconds, to measure speed and memory with no download.

    python -m benchmarks.random_shards out/ --shape llama-8b --bits 4 --lora-rank 64 --world-size 1

Every layer holds the same bytes, and the tokenizer has one token for each byte of text.
"""

import argparse
import json
from pathlib import Path

from loftshard.format.layout import BIT_WIDTHS
from tests.support.random_shards import SHAPES, write_random_shards


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path, help="a folder that does not exist yet")
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument(
        "--config", type=json.loads, default={}, help="changes, as in '{\"num_hidden_layers\": 4}'"
    )
    parser.add_argument("--bits", type=int, choices=BIT_WIDTHS, default=4)
    parser.add_argument("--lora-rank", type=int, default=64)
    parser.add_argument("--world-size", type=int, default=1)
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"{options.out} exists. Give a new folder.")
    shape = SHAPES[options.shape] | options.config
    print(write_random_shards(options.out, shape, options.bits, options.lora_rank, options.world_size))


if __name__ == "__main__":
    main()
