"""A few layers of Qwen3-30B-A3B's shape: our training step beside 16-bit LoRA in transformers with PEFT.

    python -m benchmarks.experts > experts.json

The weights are random. The vocabulary is cut in proportion to the layers, so that the embeddings and the head
have the share of time and memory that they have in the whole model. Every stack takes the same tokens, trains
bf16 adapters with fused AdamW, clips the gradients and recomputes nothing.
"""

import argparse
import gc
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.environment import environment
from benchmarks.random_data import write_data
from benchmarks.step.cases import WARM_UP_STEPS
from loftshard.base.distributed import World
from loftshard.data.batch import Step, collate
from loftshard.model.compute import model_options
from tests.support.random_shards import SHAPES, write_random_shards
from train.resolve import resolve_training
from train.zero.init import join_world, leave_world

_LR = 1e-5
_TINY = {"hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 16, "num_attention_heads": 4}
_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


@dataclass(frozen=True)
class Stack:
    step: Callable[[Tensor], float]  # one optimizer step on token ids [rows, length]; returns the loss
    weights: Sequence[Tensor]  # all that the model holds, its adapters included


def ours(shards: Path, world: World) -> Iterator[Stack]:
    """The step that `train` takes, under ZeRO-3."""
    from train.trainer import Trainer

    # The trainer needs data to be set up, but every step is given its own batch.
    values = {
        "shards": shards,
        "data": write_data(shards.parent / "data.jsonl", 16),
        "seq_len": 16,
        "batch_size": 1,
        "packing": False,
        "recompute": "none",
        "steps": 10**6,
        "lr": _LR,
        "schedule": "constant",
        "warmup_steps": 0,
    }
    job = resolve_training(values)
    trainer = Trainer(job, world, *job.tokenize())

    def step(tokens: Tensor) -> float:
        batch = collate([[(row, row >= 0)] for row in tokens.numpy()])
        return trainer.step(Step((batch,), len(batch.targets), tokens.numel())).loss

    yield Stack(step, [parameter.ds_tensor for parameter in trainer.partitions.parameters.values()])
    trainer.close()
    gc.unfreeze()  # The trainer froze all objects, and the next stack needs this model's memory back.


def stock(shards: Path, world: World, lora_rank: int, adapt_experts: bool) -> Iterator[Stack]:
    """Grouped GEMMs and no ZeRO, which is the quickest that transformers offers with no extra package."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    dtype = model_options("auto", world.device).dtype
    with world.device:
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(shards, use_cache=False),
            dtype=dtype,
            experts_implementation="grouped_mm",
        )
        adapters = LoraConfig(
            r=lora_rank,
            lora_alpha=lora_rank,
            target_modules=_ATTENTION,
            target_parameters=_EXPERTS if adapt_experts else None,
        )
        model = get_peft_model(model, adapters, autocast_adapter_dtype=False).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    adam = torch.optim.AdamW(trained, lr=_LR, fused=True)

    def step(tokens: Tensor) -> float:
        tokens = tokens.to(world.device)
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        adam.step()
        adam.zero_grad()
        return loss.item()

    yield Stack(step, list(model.parameters()))


def time_steps(stack: Stack, batches: Tensor, on_gpu: bool, left_over: int) -> dict[str, Any]:
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    speeds, loss = [], 0.0
    for tokens in batches:
        began = time.perf_counter()
        loss = stack.step(tokens)
        if on_gpu:
            torch.cuda.synchronize()
        speeds.append(tokens.numel() / (time.perf_counter() - began))
    timed = speeds[WARM_UP_STEPS:]
    return {
        "tokens_per_second": round(statistics.median(timed)),
        "slowest": round(min(timed)),
        "fastest": round(max(timed)),
        "weight_bytes": sum(tensor.nbytes for tensor in stack.weights),
        "peak_memory_bytes": torch.cuda.max_memory_allocated() - left_over if on_gpu else None,
        "last_loss": round(loss, 4),
    }


def measure(loading: Iterator[Stack], cases: dict[str, Tensor], on_gpu: bool) -> dict[str, Any]:
    """Each case's figures. A stack that fails, as one that does not fit may, is reported as that."""
    found: dict[str, Any] = {}
    gc.collect()
    left_over = torch.cuda.memory_allocated() if on_gpu else 0  # by an earlier stack
    try:
        for stack in loading:
            for name, batches in cases.items():
                found[name] = time_steps(stack, batches, on_gpu, left_over)
    except Exception as error:
        found["error"] = repr(error)
        sys.excepthook(type(error), error, error.__traceback__)
    return found


def ratios(own: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    keys = ("tokens_per_second", "weight_bytes", "peak_memory_bytes")
    return {
        case: {key: round(own[case][key] / other[case][key], 3) for key in keys if own[case][key]}
        for case in own
        if case in other and case != "error"
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--lora-rank", type=int, default=16)
    parser.add_argument("--steps", type=int, default=20, help="timed steps for each case")
    parser.add_argument("--tiny", action="store_true", help="sizes that a CPU can run, to try the script")
    options = parser.parse_args()
    whole = SHAPES["qwen3-30b-a3b"]
    vocab_size = whole["vocab_size"] * options.layers // whole["num_hidden_layers"] // 64 * 64
    shape = whole | {"num_hidden_layers": options.layers, "vocab_size": vocab_size}
    shape |= _TINY if options.tiny else {}
    length = 16 if options.tiny else 2048
    torch.manual_seed(0)
    steps = WARM_UP_STEPS + options.steps
    cases = {f"{rows}x{length}": torch.randint(3, vocab_size, (steps, rows, length)) for rows in (1, 2, 8)}
    world = join_world(World())
    on_gpu = world.device.type == "cuda"
    results = {}
    with tempfile.TemporaryDirectory() as work:
        shards = write_random_shards(Path(work, "shards"), shape, lora_rank=options.lora_rank)
        for name, loading in {
            "ours": ours(shards, world),
            "peft": stock(shards, world, options.lora_rank, adapt_experts=True),
            "peft, experts frozen": stock(shards, world, options.lora_rank, adapt_experts=False),
        }.items():
            results[name] = measure(loading, cases, on_gpu)
            print(name, json.dumps(results[name]), file=sys.stderr, flush=True)
    compared = {f"ours / {name}": ratios(results["ours"], results[name]) for name in list(results)[1:]}
    report = {**environment(), "shape": shape, "bits": 4, "lora_rank": options.lora_rank}
    print(json.dumps({**report, "results": results, "ratios": compared}, indent=1), flush=True)
    leave_world(world)


if __name__ == "__main__":
    main()
