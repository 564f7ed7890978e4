"""Tokens per second of the decoder, on random 4-bit weights of real shapes with LoRA rank 64.

    python -m benchmarks.decode --out decode.jsonl
    python -m benchmarks.decode llama-8b:16x512 gemma3-4b:64x512      # SHAPE:BATCHxNEW_TOKENS

A row times one whole call, with its prefill: different prompts of 128 tokens, sampled at temperature 1 with no stop
token. A short call before it has compiled the kernels and captured the graph.
"""

import argparse
import gc
import json
import os
import sys
import traceback
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.environment import DEVICE, environment
from loftshard.decode.decoder import Decoder
from loftshard.decode.request import Request
from loftshard.decode.sampling import Sampling
from loftshard.model.build import assemble_whole
from loftshard.model.causal_lm import QuantizedCausalLM
from loftshard.model.compute import model_options
from loftshard.model.proof import verdicts
from tests.support.random_shards import SHAPES, DrawnShard

ROWS = ("llama-8b:64x512", "llama-8b:1x256", "qwen3.5-9b:64x512", "qwen3-30b-a3b:64x512")
_SAMPLING = Sampling(1.0)
_PROFILED_STEPS, _LISTED = 4, 24
_ON_GPU = DEVICE.type == "cuda"


def _load(shape: str, folder: Path) -> QuantizedCausalLM:
    device = torch.device("cuda", 0) if _ON_GPU else DEVICE
    shard = DrawnShard(folder / shape, SHAPES[shape], 4, 64, device)
    drawn, specs = dict(shard.partitions()), shard.manifest.parameter_by_name
    options = model_options("auto", device, compile=False)
    return assemble_whole(shard, options, lambda name: drawn.pop(name).view(specs[name].shape))


def _measure(decoder: Decoder, batch: int, new_tokens: int, prompt_tokens: int) -> Iterator[dict[str, Any]]:
    """Yields each finding as soon as it has it."""
    prompts = torch.randint(
        3, 500, (batch, prompt_tokens), generator=torch.Generator().manual_seed(0)
    ).tolist()

    def seconds(count: int) -> float:
        began, requests = (
            perf_counter(),
            [Request(prompt, count, seed) for seed, prompt in enumerate(prompts)],
        )
        assert sum(len(each.tokens) for each in decoder.decode(requests, _SAMPLING)) == batch * count
        return perf_counter() - began

    first_call = seconds(2)
    yield {"path": str(decoder.path), "first_call_seconds": round(first_call, 1)}
    if _ON_GPU and decoder.passes is None:
        new_tokens = min(new_tokens, 16)  # Stock code would take minutes.
    prefill, whole = seconds(1), seconds(new_tokens)
    yield {
        "new_tokens": new_tokens,
        "tokens_per_second": round(batch * new_tokens / whole),
        "prefill_ms": round(1e3 * prefill, 1),
        "step_ms": round(1e3 * (whole - prefill) / (new_tokens - 1), 2),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1) if _ON_GPU else None,
    }
    if decoder.passes:
        from loftshard.decode.proof import difference

        yield _profile(decoder, prompts)
        with torch.no_grad():
            yield dict(zip(("difference", "allowed"), difference(decoder.passes, _SAMPLING), strict=True))


@torch.no_grad()
def _profile(decoder: Decoder, prompts: list[list[int]]) -> dict[str, Any]:
    """The first steps' costliest kernels: launches and microseconds in one step. Early launches overlap."""
    from loftshard.decode.passes import Row
    from loftshard.decode.request import Completion

    passes = decoder.passes
    assert passes
    rows = [
        Row(Completion(0, Request(prompt, 2, seed), 2), passes.cache.allocate(len(prompt) + _PROFILED_STEPS))
        for seed, prompt in enumerate(prompts)
    ]
    for row, drawn in zip(rows, passes.prefill([[row] for row in rows], _SAMPLING), strict=True):
        row.completion.add(*drawn)
    with profile(activities=[ProfilerActivity.CUDA if _ON_GPU else ProfilerActivity.CPU]) as profiler:
        passes.steps(rows, _PROFILED_STEPS, _SAMPLING)
    spent = "self_device_time_total" if _ON_GPU else "self_cpu_time_total"
    events = [(getattr(each, spent), each.count, each.key[:100]) for each in profiler.key_averages()]
    events = sorted((each for each in events if each[0]), reverse=True)
    return {
        "launches": sum(count for _, count, _ in events) // _PROFILED_STEPS,
        "kernels": [
            [name, count // _PROFILED_STEPS, round(time / _PROFILED_STEPS)]
            for time, count, name in events[:_LISTED]
        ],
    }


def _is_usable() -> bool:
    try:
        return not _ON_GPU or torch.cuda.synchronize() is None
    except RuntimeError:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", default=ROWS)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--out", type=Path, help="A file to append each row to, with its profile.")
    given = parser.parse_args()
    left, machine = list(given.rows), environment()
    for shape, rows in groupby(given.rows, lambda row: row.partition(":")[0]):
        sizes, decoder = {row: [*map(int, row.partition(":")[2].split("x"))] for row in rows}, None
        for batch, new_tokens in sizes.values():
            began, result = perf_counter(), dict[str, Any](row=left.pop(0))
            try:
                if decoder is None:
                    with TemporaryDirectory() as folder:
                        decoder = Decoder(_load(shape, Path(folder)), max(size[0] for size in sizes.values()))
                    result["load_seconds"] = round(perf_counter() - began, 1)
                for found in _measure(decoder, batch, new_tokens, given.prompt_tokens):
                    result |= found
            except Exception:
                result["failure"] = traceback.format_exc()[-3000:]
            result["seconds"] = round(perf_counter() - began, 1)
            print(json.dumps({key: value for key, value in result.items() if key != "kernels"}), flush=True)
            if given.out:
                with given.out.open("a") as file:
                    print(json.dumps(result | machine), file=file)
            if left and not _is_usable():  # After a stray memory access, only a new process can use the GPU.
                options = [
                    f"--prompt-tokens={given.prompt_tokens}",
                    *([f"--out={given.out}"] if given.out else []),
                ]
                os.execv(sys.executable, [sys.executable, "-m", "benchmarks.decode", *options, *left])
        del decoder
        gc.collect()
        if _ON_GPU and _is_usable():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    # The kernels' checks would compile every backward pass. The decoder's own is run, and reported, after the timing.
    with mock.patch.object(verdicts, "proves_on", lambda _: False):
        main()
