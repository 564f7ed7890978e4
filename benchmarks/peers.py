"""The other stacks in the step benchmark, each loaded and set up as its own documentation advises.

All train bf16 rank-64 adapters on NF4 weights with fused AdamW, and clip the gradients, as we do.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.step_cases import WARM_UP_STEPS, Case, Contender, summary

LORA_RANK = 64
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Switches recomputation on or off; and takes one step on a batch of token ids, returning the loss.
Stack = tuple[Callable[[bool], None], Callable[[torch.Tensor], torch.Tensor]]


def write_checkpoint(folder: Path, shape: dict[str, Any]) -> None:
    """A random bf16 checkpoint, for the peers to quantize as they load it."""
    from concurrent.futures import ThreadPoolExecutor
    from functools import cache

    from prep.format.safetensors_io import TensorEntry, tensor_bytes
    from tests.support.random_shards import WEIGHT_SIZE, random_normal, write_model_files

    folder.mkdir(parents=True)
    generator = torch.Generator().manual_seed(0)
    values = cache(lambda size: random_normal(size, WEIGHT_SIZE, generator) + (len(size) == 1))
    tensors = {
        name: values(tuple(p.shape)) for name, p in write_model_files(folder, shape).named_parameters()
    }
    files = {f"model-{index}.safetensors": list(tensors)[index::4] for index in range(4)}

    def write(file: str) -> None:
        header, end = {}, 0
        for entry in (TensorEntry(name, "BF16", tuple(tensors[name].shape)) for name in files[file]):
            span = [end, end := end + entry.size_bytes]
            header[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": span}
        text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
        text += b" " * (-len(text) % 8)
        with (folder / file).open("wb") as out:  # safetensors' own writer refuses tensors that share memory
            out.writelines(
                [len(text).to_bytes(8, "little"), text, *(tensor_bytes(tensors[n]) for n in files[file])]
            )

    with ThreadPoolExecutor() as threads:
        list(threads.map(write, files))
    index = {"metadata": {}, "weight_map": {name: file for file, names in files.items() for name in names}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def measure(contender: Contender, work: Path) -> Iterator[dict[str, Any] | None]:
    """Yields None once imported and again once warm, and then each case's result."""
    os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", HF_HUB_OFFLINE="1")
    load = _import_unsloth() if contender.stack == "unsloth" else _import_peft(contender.stack)
    yield None
    folder = contender.model_folder(work)
    vocabulary = json.loads((folder / "config.json").read_text())["vocab_size"]
    recompute, step = load(folder, max(case.length for case in contender.cases))

    def run(case: Case, steps: int) -> tuple[list[float], float]:
        recompute(case.recompute == "all")
        speeds, loss = [], 0.0
        for tokens in torch.randint(3, vocabulary, (steps, case.rows, case.length), device=_DEVICE):
            began = time.perf_counter()
            loss = step(tokens).item()  # waits for the optimizer too, since that is on the same stream
            speeds.append(tokens.numel() / (time.perf_counter() - began))
        return speeds, loss

    for case in contender.cases:
        # Unsloth compiles here. Without recomputation, PEFT would not fit beside the others.
        if case.recompute == "all" or contender.stack == "unsloth":
            run(case, 2 if contender.stack == "unsloth" else 1)
    torch.cuda.empty_cache()
    yield None
    for case in contender.cases:
        if _DEVICE == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        speeds, loss = run(case, WARM_UP_STEPS + contender.steps)
        yield summary(case, speeds, torch.cuda.max_memory_allocated() if _DEVICE == "cuda" else 0, loss)


def _adamw(model: Any) -> torch.optim.AdamW:
    return torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 2e-4, weight_decay=0, fused=True
    )


def _plain_step(model: Any, autocast: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    optimizer = _adamw(model)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(_DEVICE, torch.bfloat16, enabled=autocast):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _import_unsloth() -> Callable[[Path, int], Stack]:
    from unsloth import FastLanguageModel

    def load(folder: Path, length: int) -> Stack:
        model, _ = FastLanguageModel.from_pretrained(
            str(folder), max_seq_length=length, load_in_4bit=True, dtype=torch.bfloat16
        )
        # Its default, "unsloth", also moves the saved inputs to the host, which saves memory and costs time.
        model = FastLanguageModel.get_peft_model(
            model, r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=PROJECTIONS, lora_dropout=0,
            use_gradient_checkpointing=True,
        )  # fmt: skip

        def recompute(on: bool) -> None:
            model.for_training(use_gradient_checkpointing=on)
            model.train()

        return recompute, _plain_step(model, autocast=True)

    return load


def _import_peft(stack: str) -> Callable[[Path, int], Stack]:
    from peft import LoraConfig, get_peft_model
    from transformers import BitsAndBytesConfig, LlamaForCausalLM

    from prep.distributed import World
    from train.zero.init import import_deepspeed, join_world

    import_deepspeed()
    if stack != "peft-zero3-default" and _DEVICE == "cuda":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()

    def load(folder: Path, _: int) -> Stack:
        if stack != "peft":
            join_world(World())
        quantization = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16,
            bnb_4bit_quant_storage=torch.bfloat16, bnb_4bit_use_double_quant=stack == "peft-zero3-default",
        )  # fmt: skip
        base = LlamaForCausalLM.from_pretrained(
            folder,
            quantization_config=quantization,
            dtype=torch.bfloat16,
            device_map={"": _DEVICE},
            use_cache=False,
        )
        base.enable_input_require_grads()
        adapters = LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=PROJECTIONS)
        model = get_peft_model(base, adapters, autocast_adapter_dtype=False).train()

        def recompute(on: bool) -> None:
            if on:
                base.gradient_checkpointing_enable({"use_reentrant": True})
            else:
                base.gradient_checkpointing_disable()

        return recompute, _plain_step(model, False) if stack == "peft" else _zero3_step(
            model, stack == "peft-zero3"
        )

    return load


def _zero3_step(model: Any, tuned: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    import deepspeed

    # Tuned, every adapter stays gathered, which spares ZeRO-3 most of its work for each parameter.
    zero = {"stage": 3, "reduce_bucket_size": 50_000_000} | (
        {"stage3_param_persistence_threshold": 10**6} if tuned else {}
    )
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "gradient_clipping": 1.0}
    engine = deepspeed.initialize(
        model=model, optimizer=_adamw(model), config={**config, "zero_optimization": zero}
    )[0]

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        return loss

    return step
