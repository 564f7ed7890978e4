"""`train generate` and the Python API on a GPU, against stock PEFT in float32 on the CPU."""

from unittest.mock import patch

import pytest
import torch
from click.testing import CliRunner
from transformers import Trainer, TrainingArguments, default_data_collator

import loftshard
from loftshard.base.options import from_values, with_values
from loftshard.data.answers import AnswerReader
from tests.support import reference
from tests.support.ranks import run_ranks
from tests.support.shards import make_shards
from train.cli import main
from train.generate.generator import Generator
from train.settings import GenerateSettings

STEPS, RATE = 3, 3e-3
IDS = torch.randint(4, 260, (4, 48), generator=torch.Generator().manual_seed(0))


def spy(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_an_answer_comes_from_the_fused_kernel(tmp_path, device):
    from loftshard.kernels.linear.gemm import LowBitGemm

    shards = make_shards(tmp_path)
    arguments = ["generate", "--shards", str(shards), "--prompt", "Why?", "--max-new-tokens", "5"]
    with spy(LowBitGemm, "__call__") as fused, spy(AnswerReader, "read") as streamed:
        assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    prompt, answer = map(torch.tensor, streamed.call_args.args[1:])
    answer = answer.split(1)
    assert fused.call_count == 5 * 2 * 7  # tokens, layers, matrices

    logits = reference.peft_model(shards)(torch.cat([prompt, *answer])[None]).logits[0, len(prompt) - 1 : -1]
    chosen = logits.gather(1, torch.stack(answer)).flatten()
    assert (logits.amax(1) - chosen < 0.05 * logits.std()).all()  # bf16 may break a near tie otherwise


def test_a_padded_batch_is_answered_as_stock_peft_answers_each_prompt(tmp_path):
    shards = make_shards(tmp_path)
    prompts = [row[:length].tolist() for row, length in zip(IDS, (30, 14, 4), strict=False)]
    settings = from_values(GenerateSettings, {"shards": shards, "max_new_tokens": 5})
    with spy(AnswerReader, "read") as decoded:
        greedy = list(Generator(settings).answer_all(prompts))
    model = reference.peft_model(shards)
    for prompt, call in zip(prompts, decoded.call_args_list, strict=True):
        logits = model(torch.tensor([prompt + call.args[2]])).logits[0, len(prompt) - 1 : -1]
        chosen = logits.gather(1, torch.tensor(call.args[2])[:, None]).flatten()
        assert (logits.amax(1) - chosen < 0.05 * logits.std()).all()  # bf16 may break a near tie otherwise

    sampling = Generator(with_values(settings, temperature=1, top_p=0.9))
    assert list(sampling.answer_all(prompts)) == list(sampling.answer_all(prompts)) != greedy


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
