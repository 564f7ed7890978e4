"""The other stacks in the step benchmark, each loaded and set up as its own documentation advises.

All train adapters on every linear layer, over NF4 weights, with fused AdamW, and clip the gradients, as we do.
"""

import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.step.cases import Case, Contender, Referee, summary, warm_up_depth

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Step = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Stack:
    model: Any
    recompute: Callable[[bool], None]
    step: Step  # one optimizer step on a batch of token ids and its labels; returns the loss


# From a checkpoint, the longest row, and the LoRA settings by PEFT's names.
Loader = Callable[[Path, int, dict[str, Any]], Stack]


class RandomCheckpoint:
    """A bf16 checkpoint for the peers to quantize as they load it.

    Its file has a header and a hole. transformers gets this object in the file's place, and each tensor is drawn
    on the GPU as it is read.
    """

    def __init__(self, folder: Path, shape: dict[str, Any]) -> None:
        from tests.support.random_shards import write_model_files

        folder.mkdir()
        self.meta_model = write_model_files(folder, shape)
        stored = self.meta_model.state_dict()
        named = (*self.meta_model.named_parameters(), *self.meta_model.named_buffers())
        self._tensors = {name: tensor for name, tensor in named if name in stored}
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        for name, tensor in self._tensors.items():
            span = [end, end := end + 2 * math.prod(tensor.shape)]
            header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": span}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / "model.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + end)

    def keys(self) -> list[str]:
        return list(self._tensors)

    def get_slice(self, name: str) -> "_RandomSlice":
        return _RandomSlice(name, self._tensors[name])

    def __enter__(self) -> "RandomCheckpoint":
        return self

    def __exit__(self, *_: Any) -> None:
        pass


@dataclass(frozen=True)
class _RandomSlice:
    name: str
    like: Tensor

    def get_shape(self) -> list[int]:
        return list(self.like.shape)

    def get_dtype(self) -> str:
        return "BF16"

    def __getitem__(self, index: Any) -> Tensor:
        from tests.support.random_shards import random_ordinary

        if not self.like.is_meta:  # a buffer
            return self.like[index]
        generator = torch.Generator(_DEVICE).manual_seed(0)
        return random_ordinary(self.name, tuple(self.like.shape), generator)[index].clone()


def measure(contender: Contender, referee: Referee) -> None:
    os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", HF_HUB_OFFLINE="1")
    load = _import_unsloth() if contender.stack == "unsloth" else _import_peft(contender.stack)
    folder = Path("checkpoint").resolve()
    checkpoint = RandomCheckpoint(folder, contender.config)
    config, layers = checkpoint.meta_model.config, _layers(checkpoint.meta_model)
    linears = {
        name.rpartition(".")[2]
        for name, module in layers.named_modules()
        if isinstance(module, nn.Linear)
        and module.out_features > 1  # We leave a shared expert's gate frozen.
    }
    lora = {
        "r": contender.lora_rank,
        "lora_alpha": contender.lora_rank,
        "lora_dropout": contender.options.get("lora_dropout", 0),
        "target_modules": sorted(linears),
    }
    # This process loads nothing else.
    sys.modules["transformers.modeling_utils"].safe_open = lambda *_, **__: checkpoint  # type: ignore[attr-defined]
    stack = load(folder, max(case.length for case in contender.cases), lora)
    # A GPU multiplies zeros faster than real values.
    assert stack.model.get_input_embeddings().weight[3:9].any() or contender.stack.startswith("peft-zero3")

    def run(case: Case, steps: int) -> tuple[list[float], float]:
        stack.recompute(case.recompute == "all")
        speeds, loss = [], 0.0
        for tokens in torch.randint(3, config.vocab_size, (steps, case.rows, case.length), device=_DEVICE):
            labels = tokens.clone()
            labels[:, : contender.options.get("prompt", 0)] = -100
            began = time.perf_counter()
            # This waits for the optimizer too, since that is on the same stream.
            loss = stack.step(tokens, labels).item()
            speeds.append(tokens.numel() / (time.perf_counter() - began))
        return speeds, loss

    if contender.stack.startswith("peft-zero3"):
        referee.wait_for_turn()
    else:
        # The last layers may read the keys of those in the middle.
        depth = len(layers) if getattr(config, "num_kv_shared_layers", 0) else warm_up_depth(config)
        with _only_the_ends(_layers(stack.model), depth):
            for case in contender.cases:
                run(case, 2)  # Unsloth compiles here.
            torch.cuda.empty_cache()
            referee.wait_for_turn()
    for case in contender.cases:
        run(case, 1)
        if _DEVICE == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        speeds, loss = run(case, contender.steps)
        peak = torch.cuda.max_memory_allocated() if _DEVICE == "cuda" else 0
        referee.report(summary(case, speeds, peak, loss))


def _layers(model: Any) -> nn.ModuleList:
    return max((module for module in model.modules() if isinstance(module, nn.ModuleList)), key=len)


@contextmanager
def _only_the_ends(layers: nn.ModuleList, depth: int) -> Iterator[None]:
    """Take the middle layers out, `depth` at a time, and lend their weights' memory to the other contenders.

    The last ones stay, because Gemma 4's run other code, which must not be compiled in a timed turn.
    All layers of a kind hold the same bytes, so each weight comes back as a copy of an earlier layer's.
    """

    def frozen(modules: list[nn.Module]) -> Iterator[tuple[tuple[str, int], torch.UntypedStorage]]:
        for module in modules:
            for name, parameter in module.named_parameters():
                if not parameter.requires_grad and parameter.ndim > 1:
                    yield (name, parameter.untyped_storage().nbytes()), parameter.untyped_storage()

    whole, middle = list(layers), slice(depth, (len(layers) - 1) // depth * depth)
    kept = dict(frozen(whole[:depth]))
    lent = [(storage, kept[kind]) for kind, storage in frozen(whole[middle]) if kind in kept]
    del layers[middle]
    for storage, _ in lent:
        storage.resize_(0)
    torch.cuda.empty_cache()
    yield
    for storage, twin in lent:
        storage.resize_(twin.nbytes()).copy_(twin)
    del layers[depth:]
    layers.extend(whole[depth:])


def _adamw(model: Any) -> torch.optim.AdamW:
    return torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 2e-4, weight_decay=0, fused=True
    )


def _plain_step(model: Any, autocast: bool) -> Step:
    optimizer = _adamw(model)

    def step(tokens: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(_DEVICE, torch.bfloat16, enabled=autocast):
            loss = model(input_ids=tokens, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _import_unsloth() -> Loader:
    from unsloth import FastLanguageModel

    def load(folder: Path, length: int, lora: dict[str, Any]) -> Stack:
        model, _ = FastLanguageModel.from_pretrained(
            str(folder), max_seq_length=length, load_in_4bit=True, dtype=torch.bfloat16
        )
        # Its default, "unsloth", also moves the saved inputs to the host, which saves memory and costs time.
        model = FastLanguageModel.get_peft_model(model, **lora, use_gradient_checkpointing=True)

        def recompute(on: bool) -> None:
            model.for_training(use_gradient_checkpointing=on)
            model.train()

        return Stack(model, recompute, _plain_step(model, autocast=True))

    return load


def _import_peft(stack: str) -> Loader:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    from loftshard.base.distributed import World
    from train.zero.init import import_deepspeed, join_world

    import_deepspeed()

    def load(folder: Path, _: int, lora: dict[str, Any]) -> Stack:
        if stack != "peft":
            join_world(World())
        if stack != "peft-zero3-default" and _DEVICE == "cuda":
            from liger_kernel.transformers.monkey_patch import _apply_liger_kernel

            _apply_liger_kernel(json.loads((folder / "config.json").read_text())["model_type"])
        quantization = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16,
            bnb_4bit_quant_storage=torch.bfloat16, bnb_4bit_use_double_quant=stack == "peft-zero3-default",
        )  # fmt: skip
        base = AutoModelForCausalLM.from_pretrained(
            folder,
            quantization_config=quantization,
            dtype=torch.bfloat16,
            device_map={"": _DEVICE},
            use_cache=False,
        )
        base.enable_input_require_grads()
        model = get_peft_model(base, LoraConfig(**lora), autocast_adapter_dtype=False).train()

        def recompute(on: bool) -> None:
            if on:
                base.gradient_checkpointing_enable({"use_reentrant": True})
            else:
                base.gradient_checkpointing_disable()

        step = _plain_step(model, False) if stack == "peft" else _zero3_step(model, stack == "peft-zero3")
        return Stack(model, recompute, step)

    return load


def _zero3_step(model: Any, tuned: bool) -> Step:
    import deepspeed

    # Tuned, every adapter stays gathered, which spares ZeRO-3 most of its work for each parameter.
    zero = {"stage": 3, "reduce_bucket_size": 50_000_000} | (
        {"stage3_param_persistence_threshold": 10**6} if tuned else {}
    )
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "gradient_clipping": 1.0}
    engine = deepspeed.initialize(
        model=model, optimizer=_adamw(model), config={**config, "zero_optimization": zero}
    )[0]

    def step(tokens: Tensor, labels: Tensor) -> Tensor:
        loss = engine(input_ids=tokens, labels=labels).loss
        engine.backward(loss)
        engine.step()
        return loss

    return step
