"""Examples a second with one image in each, beside a peer whose tower is frozen too. The model is a random Gemma-3-4B.

    python -m benchmarks.image_step --out image-step.json [--peer unsloth|peft] [--tiny]

Both read the same JPEG files through the model's processor, ahead of the GPU, and train rank-64 adapters over 4-bit
weights with no activation checkpointing. Ours is the `train` command, timed as for `metrics.jsonl`. It needs an 80 GB
GPU, 15 GB of disk, and `pip install unsloth bitsandbytes`.
"""

import argparse
import itertools
import json
import multiprocessing
import random
import statistics
import string
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.environment import DEVICE, environment

_BATCH, _WARM_UP, _RANK = 8, 4, 64
_QUESTION_TOKENS, _ANSWER_TOKENS = 32, 96  # The tokenizer has one for each letter.
_TEXT = {
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 34,
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 1024,
    "layer_types": None,
    "max_position_embeddings": 8192,
}
_TOWER = {
    "vision": {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "image_size": 896,
        "patch_size": 14,
        "vision_use_head": False,
    },
    "images": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 896, "width": 896}},
    "processor": {"image_seq_length": 256},
    "own": {"mm_tokens_per_image": 256},
}


def write_inputs(folder: Path, steps: int, tiny: bool) -> None:
    from tests.support.images import noise, save_vision_model

    with DEVICE:
        save_vision_model(
            folder / "source",
            "gemma3",
            False,
            None if tiny else _TOWER,
            **{"head_dim": 32} if tiny else _TEXT,
        )
    draw, rows = random.Random(0), []
    for number in range(steps * _BATCH):
        noise(number, (80, 60)).resize((640, 480)).save(folder / f"{number}.jpg")
        question, answer = (
            "".join(draw.choices(string.ascii_letters, k=n)) for n in (_QUESTION_TOKENS, _ANSWER_TOKENS)
        )
        rows.append({"prompt": question, "completion": answer, "image": f"{number}.jpg"})
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def time_ours(folder: Path, steps: int) -> list[float]:
    """The seconds of each step."""
    from benchmarks.quality.real_model import command

    shards, data = ("--shards", folder / "shards"), folder / "data.jsonl"
    quickly = f"run default --world-size 1 --bits 4 --rank {_RANK} --iters 1 --calibration none"
    command("prep", quickly, "--model", folder / "source", "--out", folder / "shards")
    tokens = json.loads(command("train", "data --json", data, *shards))["tokens"] / steps
    flags = f"--steps {steps} --batch-size {_BATCH} --micro-batch-size {_BATCH} --no-packing --recompute none"
    command("train", f"{flags} --world-size 1", *shards, "--data", data, "--out", folder / "run")
    rows = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    return [tokens / row["tokens_per_second"] for row in rows]


def time_peer(peer: str, folder: Path) -> list[float]:
    model = (_unsloth if peer == "unsloth" else _peft)(folder / "source")
    from PIL import Image
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(folder / "source")

    def collate(rows: list[dict[str, str]]) -> Any:
        texts = [
            f"user: <start_of_image>{row['prompt']}</s>assistant: {row['completion']}</s>" for row in rows
        ]
        images = [[Image.open(folder / row["image"])] for row in rows]
        batch = processor(text=texts, images=images, add_special_tokens=False, return_tensors="pt")
        batch["labels"] = batch["input_ids"].clone()
        batch["labels"][:, : -_ANSWER_TOKENS - 1] = -100
        return batch

    trained = [parameter for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert not any("vision" in name for name, each in model.named_parameters() if each.requires_grad)
    optimizer, ends = torch.optim.AdamW(trained, 1e-5, fused=True), [time.perf_counter()]
    rows: Any = list(map(json.loads, (folder / "data.jsonl").read_text().splitlines()))
    on_gpu = DEVICE.type != "cpu"
    ahead = {"num_workers": 8, "pin_memory": True, "multiprocessing_context": "fork"} if on_gpu else {}
    for batch in torch.utils.data.DataLoader(rows, _BATCH, collate_fn=collate, **ahead):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(**{name: each.to(DEVICE, non_blocking=True) for name, each in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the optimizer too
        ends.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(ends)]


def _unsloth(source: Path) -> Any:
    from unsloth import FastVisionModel

    model, _ = FastVisionModel.from_pretrained(
        str(source), load_in_4bit=True, use_gradient_checkpointing=False
    )
    model = FastVisionModel.get_peft_model(
        model, finetune_vision_layers=False, r=_RANK, lora_alpha=_RANK, use_gradient_checkpointing=False
    )
    FastVisionModel.for_training(model, use_gradient_checkpointing=False)
    return model.train()


def _peft(source: Path) -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

    quantization = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16,
        llm_int8_skip_modules=["model.vision_tower", "lm_head"],
    )  # fmt: skip
    model = AutoModelForImageTextToText.from_pretrained(
        source, quantization_config=quantization, dtype=torch.bfloat16, device_map={"": DEVICE}
    )
    lora = LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules=r".*language_model.*_proj")
    return get_peft_model(model, lora).train()


def _apart(function: Any, *arguments: Any) -> Any:
    """In a process of its own, which leaves the GPU empty and no library patched."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", choices=("unsloth", "peft"), default="unsloth")
    parser.add_argument("--steps", type=int, default=16, help=f"timed, after {_WARM_UP} that are not")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try this script on a CPU")
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, steps = Path(name), _WARM_UP + given.steps
        _apart(write_inputs, folder, steps, given.tiny)
        seconds = {"loftshard": time_ours(folder, steps)}
        print(json.dumps(seconds), flush=True)  # It is not lost if the peer fails.
        seconds[given.peer] = _apart(time_peer, given.peer, folder)
    rows = [[stack, round(_BATCH / statistics.mean(each[_WARM_UP:]), 2)] for stack, each in seconds.items()]
    result = {
        "model": "tiny" if given.tiny else "Gemma-3-4B",
        "columns": ["Stack", "Examples a second"],
        "rows": rows,
    }
    print(json.dumps(result))
    given.out.write_text(json.dumps(result | environment(), indent=1) + "\n")


if __name__ == "__main__":
    main()
