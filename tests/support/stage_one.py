"""Run stage one on tiny models, and judge what it wrote with stock transformers."""

import json
import os
import signal
import sys

import torch
from transformers import AutoModelForCausalLM

from loftshard.base.errors import UserError
from loftshard.format.matrix import as_in_model, dequantize, view_lora, view_matrix
from loftshard.format.reader import ModelFolder
from loftshard.quantize import resume
from loftshard.quantize.settings import LoftqSettings
from prep.commands.loftq import run_loftq
from tests.support.models import tiny_tokenizer

HELD_OUT = "Nobody had asked the gardener why the east wall was warmer, or what 17 plus 26 came to. " * 2


def prepare(source, out, **values):
    defaults = {"model": str(source), "rank": 4, "calibration_tokens": 1024, "overwrite": True}
    return run_loftq(LoftqSettings(**defaults | values, out=out))


def write_text_data(folder):
    rows = [
        {"question": f"Why was the wall {n} warmer than {n * n}?", "answer": f"It came to {n * 7}."}
        for n in range(60)
    ]
    path = folder / "data.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def merged_weights(out):
    """Q + sBA for each matrix, by the parameter's name and in the model's own layout."""
    folder, weights = ModelFolder(out), {}
    for layer in folder.manifest.layers:
        packed = folder.read(layer.packed_name)
        for spec in layer.matrices:
            weight = dequantize(view_matrix(packed, spec), spec)
            if spec.lora_rank:
                a, b = view_lora(folder.read(layer.lora_name), spec)
                weight += (b * spec.lora_scale) @ a
            weights[spec.name] = as_in_model(weight, spec)
    return weights


@torch.no_grad()
def divergence(source, out, ids=None):
    """KL from the source to stage one's model, on text that calibration did not see."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    ids = torch.tensor([tiny_tokenizer()(HELD_OUT).input_ids]) if ids is None else ids
    full = model(ids).logits.log_softmax(-1)
    for name, weight in merged_weights(out).items():
        model.get_parameter(name).copy_(weight)
    return (full.exp() * (full - model(ids).logits.log_softmax(-1))).sum(-1).mean().item()


def folder_bytes(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def prepare_in_child(source, out, values, environment, log, kill_at):
    """Logs each layer file that is written, and dies by SIGKILL with the one named `kill_at` half on disk."""
    os.environ.update(environment)
    write = resume.write_tensors

    def logged_write(path, tensors):
        file, name = write(path, tensors), f"{path.parent.name}/{path.stem}"
        log.write_text(f"{log.read_text()}{name}\n")
        if name == kill_at:
            os.truncate(path, file.size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        return file

    resume.write_tensors = logged_write
    try:
        prepare(source, out, **values)
    except UserError:
        sys.exit(2)
