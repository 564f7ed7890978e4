"""Teach a real vision-language model a task that needs the picture, and score its export with stock transformers.

    python -m benchmarks.quality.picture_task --out picture-task.json

Each picture is drawn by this program: one shape in one colour, at a random place and size, on a random grey. The
question is always the same, and the answer is a code for the shape and the colour. Chance is 1 in 12. The held-out
pictures are new, and are also scored in a shuffled order.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.environment import DEVICE, environment
from benchmarks.quality.real_model import command

_COLOURS = {"red": "K", "green": "M", "blue": "T", "yellow": "W"}
_CORNERS = {0: "2", 3: "5", 4: "8"}  # A circle has none.
_QUESTION = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is the code?"}]}]
_SIDE, _BATCH = 256, 16


def draw_pictures(folder: Path, name: str, count: int) -> list[dict[str, Any]]:
    """Writes them, and their records as NAME.jsonl."""
    draw, rows = random.Random(name), []
    for number in range(count):
        colour, corners = draw.choice(list(_COLOURS)), draw.choice(list(_CORNERS))
        radius = draw.randint(_SIDE // 6, _SIDE // 3)
        circle = (draw.randint(radius, _SIDE - radius), draw.randint(radius, _SIDE - radius), radius)
        picture = Image.new("RGB", (_SIDE, _SIDE), (draw.randint(170, 240),) * 3)
        ImageDraw.Draw(picture).regular_polygon(circle, corners or 64, draw.randrange(360), fill=colour)
        picture.save(folder / f"{name}-{number}.png")
        answer = {"role": "assistant", "content": _COLOURS[colour] + _CORNERS[corners]}
        rows.append({"messages": [*_QUESTION, answer], "images": [f"{name}-{number}.png"]})
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


@torch.no_grad()
def answers(source: str | Path, folder: Path, rows: list[dict[str, Any]]) -> list[str]:
    dtype = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
    model = AutoModelForImageTextToText.from_pretrained(source, dtype=dtype).to(DEVICE)
    processor, found = AutoProcessor.from_pretrained(source), []
    prompt = processor.apply_chat_template(_QUESTION, add_generation_prompt=True)
    for start in range(0, len(rows), _BATCH):  # All pictures have one size, so no prompt is padded.
        pictures = [[Image.open(folder / row["images"][0])] for row in rows[start : start + _BATCH]]
        texts = [prompt] * len(pictures)
        inputs = processor(text=texts, images=pictures, add_special_tokens=False, return_tensors="pt")
        written = model.generate(**inputs.to(DEVICE, dtype), max_new_tokens=6, do_sample=False)
        found += processor.batch_decode(written[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return found


def exact_match(found: list[str], rows: list[dict[str, Any]]) -> float:
    both = zip(found, rows, strict=True)
    return sum(answer.strip() == row["messages"][-1]["content"] for answer, row in both) / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--prep-flags", default="--bits 4 --rank 16")
    parser.add_argument("--train-flags", default="--epochs 1 --batch-size 8 --no-packing --lr 5e-4")
    parser.add_argument("--pictures", type=int, default=960, help="to train on")
    parser.add_argument("--held-out", type=int, default=96)
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shards, run, merged, data = (folder / each for each in ("shards", "run", "merged", "train.jsonl"))
        draw_pictures(folder, "train", given.pictures)
        rows = draw_pictures(folder, "held-out", given.held_out)
        paths = ("--model", given.model, "--calibration", data, "--out", shards)
        command("prep", f"run default --world-size 1 {given.prep_flags}", *paths)
        command("train", given.train_flags, "--shards", shards, "--data", data, "--out", run)
        command("train", "export --format merged", "--shards", shards, "--run", run, "--out", merged)
        tuned = answers(merged, folder, rows)
        scored = {
            "The source": answers(given.model, folder, rows),
            "The export": tuned,
            # The question is the same for all, so shuffling the pictures only shuffles the answers.
            "The export, with the pictures shuffled": random.Random(0).sample(tuned, len(tuned)),
        }
        result = {
            "setting": f"{given.model}, {given.prep_flags}, {given.train_flags}, {given.pictures} pictures",
            "columns": ["Model", f"Exact match on {given.held_out} held-out pictures"],
            "rows": [[title, f"{exact_match(found, rows):.1%}"] for title, found in scored.items()],
        }
    print(json.dumps(result))
    given.out.write_text(json.dumps(result | environment(), indent=1) + "\n")


if __name__ == "__main__":
    main()
