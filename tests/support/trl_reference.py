"""TRL's own trainers on a stock transformers + PEFT model, in one process; and small preference data."""

import copy
import json
import os
import random
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from loftshard.format.matrix import view_lora
from loftshard.format.reader import ModelFolder
from tests.support.reference import peft_model

NO_TELEMETRY = {"CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
OPTIONS = {
    "lr_scheduler_type": "constant",
    "learning_rate": 2e-3,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "bf16": False,
}


def preferences(count, seed=0):
    """Sums, with a right and a wrong answer of different lengths."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        terms = [rng.randrange(50) for _ in range(rng.randint(2, 6))]
        answers = {"chosen": f" {sum(terms)}", "rejected": " no" * rng.randint(1, 4)}
        rows.append({"prompt": "+".join(map(str, terms)) + "=", **answers})
    return rows


def write_preferences(path, count, seed=0):
    path.write_text("".join(json.dumps(row) + "\n" for row in preferences(count, seed)))
    return str(path)


def factors(model, shards, run):
    """Each of a PEFT model's A and B, with the same factor of a run's adapter."""
    adapter = load_file(run / "adapter.safetensors")
    for layer in ModelFolder(shards).manifest.layers:
        for matrix in layer.matrices:
            module = model.get_submodule(matrix.label)
            own = module.lora_A.default.weight, module.lora_B.default.weight
            yield from zip(own, view_lora(adapter[layer.lora_name], matrix), strict=True)


def train_stock(kind, shards, rows, out, start=None, given=None, **options):
    """`kind` is SFT, DPO, KTO or GRPO, and `start` a run whose adapter to start from. Returns the model and its log.

    `given` are the trainer's own arguments.
    """
    import trl
    from datasets import Dataset

    model = peft_model(shards)
    for own, stored in factors(model, shards, start) if start else ():
        own.data.copy_(stored)
    given = {"ref_model": copy.deepcopy(model)} if kind in ("DPO", "KTO") else given or {}
    values = OPTIONS | {"use_cpu": True, "gradient_checkpointing": False} | options
    with with_plain_head(), mock.patch.dict(os.environ, NO_TELEMETRY):
        trainer = getattr(trl, f"{kind}Trainer")(
            model,
            args=getattr(trl, f"{kind}Config")(out, **values),
            train_dataset=Dataset.from_list(rows),
            processing_class=AutoTokenizer.from_pretrained(shards),
            **given,
        )
        trainer.train()
    return model, [row for row in trainer.state.log_history if "loss" in row]


def with_plain_head():
    """TRL's head is a Triton kernel, which needs a GPU."""
    return mock.patch("trl.trainer.utils._ChunkedLogProbFunction", SimpleNamespace(apply=_plain_head))


def _plain_head(hidden, weight, bias, labels, temperature, *_):
    logits = torch.nn.functional.linear(hidden, weight, bias) / temperature
    every = logits.log_softmax(-1)
    return (
        every.gather(1, labels[:, None])[:, 0],
        -(every.exp() * every).sum(-1),
        (2 * every).logsumexp(-1),
        logits.mean(-1),
        logits.argmax(-1) == labels,
        None,  # the scores of other tokens
    )
