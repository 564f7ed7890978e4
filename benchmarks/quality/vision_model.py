"""Tune a real vision-language model on text, and judge its export with stock transformers.

    python -m benchmarks.quality.vision_model --data train.jsonl --eval-data test.jsonl --out vision_model.json

The files have GSM8K's columns. It needs Pillow and no GPU. The source and the exports are scored on the held-out
answers, and asked for the colour of two drawn circles.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.environment import environment
from benchmarks.quality.real_model import command

PREP = "run default --world-size 2 --bits 4 --rank 16 --iters 1 --calibration-tokens 2048"
TRAIN = "--steps 16 --batch-size 2 --seq-len 256 --lr 5e-4"
HELD_OUT = 16
COLOURS = ("red", "blue")
QUESTION = "What colour is the circle?"


def said(role: str, text: str, *before: dict[str, Any]) -> dict[str, Any]:
    return {"role": role, "content": [*before, {"type": "text", "text": text}]}


def held_out_loss(model: Any, processor: Any, rows: list[dict[str, str]]) -> float:
    """Over each answer and its end of turn."""
    total, count = 0.0, 0
    for row in rows:
        chat = [said("user", row["question"]), said("assistant", row["answer"])]
        prompt = processor.apply_chat_template(chat[:1], add_generation_prompt=True)
        texts = [prompt, processor.apply_chat_template(chat).rstrip()]
        fed, whole = processor.tokenizer(texts, add_special_tokens=False)["input_ids"]
        labels = torch.tensor([[-100] * len(fed) + whole[len(fed) :]])
        total += model(input_ids=torch.tensor([whole]), labels=labels).loss.item() * (len(whole) - len(fed))
        count += len(whole) - len(fed)
    return total / count


def answer(model: Any, processor: Any, colour: str) -> str:
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((96, 96, 416, 416), fill=colour)
    chat = [said("user", QUESTION, {"type": "image"})]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], do_image_splitting=False, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=16)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(written, skip_special_tokens=True).strip()


@torch.no_grad()
def judge(source: str | Path, rows: list[dict[str, str]]) -> list[str]:
    model, info = AutoModelForImageTextToText.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    processor = AutoProcessor.from_pretrained(source)
    answers = [answer(model, processor, colour) for colour in COLOURS]
    return [f"{held_out_loss(model, processor, rows):.4f}", str(sum(map(len, info.values()))), *answers]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--data", required=True)
    parser.add_argument("--eval-data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    with options.eval_data.open(encoding="utf-8") as file:
        rows = list(map(json.loads, itertools.islice(file, HELD_OUT)))

    with tempfile.TemporaryDirectory() as folder:
        shards, run, before, after = (Path(folder) / name for name in ("shards", "run", "before", "after"))
        command("prep", PREP, "--model", options.model, "--out", shards)
        command("train", TRAIN, "--shards", shards, "--data", options.data, "--out", run)
        command("train", "export --format merged --base quantized", "--shards", shards, "--out", before)
        command(
            "train",
            "export --format merged --base quantized",
            "--shards",
            shards,
            "--run",
            run,
            "--out",
            after,
        )
        models = {"The source": options.model, "Exported untrained": before, "Exported after training": after}
        results = {
            "environment": environment(),
            "model": options.model,
            "commands": [f"prep {PREP}", f"train {TRAIN}", "train export --format merged --base quantized"],
            "columns": [
                "Model",
                "Held-out loss",
                "Missing or stray tensors",
                *(f"A {c} circle" for c in COLOURS),
            ],
            "rows": [[name, *judge(source, rows)] for name, source in models.items()],
        }
    options.out.write_text(json.dumps(results, indent=1) + "\n")
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
