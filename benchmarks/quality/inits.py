"""The texts and the adapter inits that the quality benchmarks compare."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.environment import DEVICE
from loftshard.format.matrix import dequantize, view_lora, view_matrix
from loftshard.format.reader import ModelFolder
from loftshard.quantize.settings import DEFAULT_MODEL, LoftqSettings
from prep.commands.loftq import run_loftq

WINDOW = 512

# For each linear layer's module path: the frozen matrix, A and B, with LoRA's scale at 1.
Init = dict[str, tuple[Tensor, Tensor, Tensor]]


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a dense model")
    parser.add_argument("--gsm8k", type=Path, required=True, help="a folder with train.jsonl and test.jsonl")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--windows", type=int, default=32, help=f"held-out windows of {WINDOW} tokens")
    parser.add_argument("--work", type=Path, default=Path("out/quality"), help="keeps the stage-one folders")
    return parser


def load_model(name: str) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.pytorch_utils import Conv1D

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for path, module in list(model.named_modules()):
        if isinstance(module, Conv1D):  # GPT-2's linear layer, which stores its weight transposed
            linear = torch.nn.Linear(*module.weight.shape)
            linear.load_state_dict({"weight": module.weight.T, "bias": module.bias})
            model.set_submodule(path, linear)
    return model.to(DEVICE).requires_grad_(False).eval(), AutoTokenizer.from_pretrained(name)


def gsm8k_text(path: Path) -> str:
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return "\n\n".join(f"Question: {row['question']}\nAnswer: {row['answer']}" for row in rows)


def windows_of(text: str, tokenizer: Any, count: int) -> Tensor:
    """[count, WINDOW] tokens, from places spread evenly over the text."""
    pieces = [text[offset:][: 12 * WINDOW] for offset in range(0, len(text), len(text) // count)][:count]
    return torch.tensor(
        [ids[:WINDOW] for ids in tokenizer(pieces, verbose=False)["input_ids"]], device=DEVICE
    )


def prepared(options: argparse.Namespace, bits: float, calibration: str) -> Init:
    """Run `prep loftq`, or reuse its folder. `calibration` may also be "gsm8k"."""
    settings = LoftqSettings(
        model=options.model,
        bits=bits,
        rank=options.rank,
        calibration=str(options.gsm8k / "train.jsonl") if calibration == "gsm8k" else calibration,
        out=options.work / f"{Path(options.model).name}-{calibration}-{bits:g}",
    )
    return read_init(run_loftq(settings))


def read_init(path: Path) -> Init:
    folder, init = ModelFolder(path), {}
    for layer in folder.manifest.layers:
        packed, lora = (folder.read(name).to(DEVICE) for name in (layer.packed_name, layer.lora_name))
        for spec in layer.matrices:
            init[spec.label] = (dequantize(view_matrix(packed, spec), spec), *view_lora(lora, spec))
    return init


def linear_layers(model: Any) -> dict[str, torch.nn.Linear]:
    return {
        n: m for n, m in model.named_modules() if isinstance(m, torch.nn.Linear) and m is not model.lm_head
    }


def nf4_rounded(weight: Tensor) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight, quant_type="nf4"))


def peer_inits(model: Any, lora_rank: int) -> dict[str, Init]:
    """16-bit LoRA, QLoRA through bitsandbytes, and PEFT's LoftQ with one iteration."""
    from peft.utils.loftq_utils import loftq_init

    torch.manual_seed(0)
    linears = linear_layers(model)
    fresh = {
        name: (
            torch.nn.Linear(linear.in_features, lora_rank, device=DEVICE).weight.detach(),
            torch.zeros(linear.out_features, lora_rank, device=DEVICE),
        )
        for name, linear in linears.items()
    }

    def with_fresh(base: Callable[[Tensor], Tensor]) -> Init:
        return {name: (base(linear.weight.data), *fresh[name]) for name, linear in linears.items()}

    return {
        "16-bit LoRA": with_fresh(torch.clone),
        "QLoRA": with_fresh(nf4_rounded),
        "PEFT LoftQ": {
            name: loftq_init(linear.weight.data, 4, lora_rank) for name, linear in linears.items()
        },
    }
