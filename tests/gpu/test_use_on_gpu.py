"""`train generate` and the Python API on a GPU, against stock PEFT in float32 on the CPU."""

from unittest.mock import patch

import pytest
import torch
from click.testing import CliRunner
from transformers import Trainer, TrainingArguments, default_data_collator

import loftshard
from loftshard.data.answers import AnswerReader
from tests.support import reference
from tests.support.ranks import run_ranks
from tests.support.shards import make_shards
from train.cli import main

STEPS, RATE = 3, 3e-3
IDS = torch.randint(4, 260, (4, 48), generator=torch.Generator().manual_seed(0))


def spy(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_the_command_answers_with_the_fast_decoder(tmp_path, device):
    shards = make_shards(tmp_path, model_details={"num_hidden_layers": 1})
    arguments = ["generate", "--shards", str(shards), "--prompt", "Why?", "--max-new-tokens", "3"]
    with spy(AnswerReader, "read") as read:
        said = CliRunner().invoke(main, arguments, catch_exceptions=False).stderr
    assert f"Decoding: {'CUDA graphs' if device.type == 'cuda' else 'eager steps'}" in said
    _, prompt, answer = read.call_args.args
    logits = reference.peft_model(shards)(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    chosen = logits[range(len(answer)), answer]
    assert (logits.amax(1) - chosen < 0.05 * logits.std()).all()  # bf16 may break a near tie otherwise


def own_loop(_, shards, run):
    import deepspeed

    model, losses = loftshard.load_model(shards), []
    adam = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=RATE, weight_decay=0.0)
    engine = deepspeed.initialize(model=model, optimizer=adam, config=model.deepspeed_config())[0]
    for _ in range(STEPS):
        engine.backward(loss := engine(input_ids=IDS, labels=IDS).loss)
        engine.step()
        losses.append(loss.item())
    loftshard.save_adapter(engine, run)
    return losses


def with_trainer(_, shards, run):
    model = loftshard.load_model(shards)
    config = model.deepspeed_config(for_trainer=True)
    arguments = TrainingArguments(
        run, deepspeed=config, bf16=config["bf16"]["enabled"], max_steps=STEPS, per_device_train_batch_size=4,
        learning_rate=RATE, lr_scheduler_type="constant", logging_steps=1, save_strategy="no", report_to=[],
    )  # fmt: skip
    rows = [{"input_ids": ids, "labels": ids} for ids in IDS]
    trainer = Trainer(model, arguments, default_data_collator, rows)
    trainer.train()
    trainer.save_model()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


@pytest.mark.parametrize("script", [own_loop, with_trainer])
def test_the_api_trains_and_saves(tmp_path, script):
    shards = make_shards(tmp_path)
    (losses,) = run_ranks(1, script, shards, tmp_path / "run", on_gpu=True)
    model, steps = reference.peft_model(shards), [list(zip(IDS, IDS, strict=True))] * STEPS
    (*expected, after), _ = reference.train_plainly(model, [*steps, steps[0]], [RATE] * STEPS + [0.0])
    assert expected[-1] - after > 5e-3 * after  # So an adapter that is saved a step early fails.
    assert losses == pytest.approx(expected, rel=1e-3)
    saved = reference.peft_model(shards, tmp_path / "run" / "adapter.safetensors")
    assert reference.mean_loss(saved, steps[0]).item() == pytest.approx(after, rel=1e-3)
