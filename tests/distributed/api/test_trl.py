"""TRL's trainers on two ranks, against the same trainers on a stock PEFT model in one process."""

import math
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import normalizers
from transformers import AutoTokenizer, Trainer, TrainingArguments

import loftshard
from loftshard.export.command import export
from loftshard.export.settings import ExportSettings
from tests.support import trl_reference
from tests.support.ranks import run_ranks
from tests.support.runs import column
from tests.support.shards import make_shards
from tests.train.test_generate import TEMPLATE

STEPS = 3
PAIRS = trl_reference.preferences(4)
ANSWERS = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
# KTO compares each prompt with a neighbour's answer in its rank's batch. So each rank has the same two rows.
JUDGED = 2 * [{**ANSWERS[0], "label": True}, {**ANSWERS[1], "completion": " no", "label": False}]
ROWS = {"SFT": ANSWERS, "DPO": PAIRS, "KTO": JUDGED}
LOGGED = {
    "SFT": ("loss", "entropy", "mean_token_accuracy"),
    "DPO": ("loss", "rewards/margins", "logps/chosen", "logits/rejected", "entropy"),
    "KTO": ("loss", "kl", "rewards/chosen", "rewards/rejected"),
}


def trainer_of(kind, folder, start=None, dataset=None, model=None, given=None, **options):
    import trl
    from datasets import Dataset

    model = model or loftshard.load_model(folder / "shards", run=start)
    sizes = {"max_steps": STEPS, "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    values = trl_reference.OPTIONS | sizes | {"deepspeed": model.deepspeed_config(for_trainer=True)} | options
    return getattr(trl, f"{kind}Trainer")(
        model,
        args=getattr(trl, f"{kind}Config")(folder / kind, **values),
        train_dataset=dataset or Dataset.from_list(ROWS[kind]),
        **{"processing_class": AutoTokenizer.from_pretrained(folder / "shards"), **(given or {})},
    )


def trained(trainer):
    trainer.train()
    return [row for row in trainer.state.log_history if "loss" in row]


def on_ranks(world, folder, example):
    import trl
    from datasets import Dataset, load_from_disk

    logs = {}
    for kind in ROWS:
        # TRL cannot precompute for a data set in memory, and KTO must run all the same.
        options = {"precompute_ref_log_probs": True} if kind == "KTO" else {}
        trainer = trainer_of(kind, folder, None if kind == "SFT" else folder / "SFT", **options)
        logs[kind] = trained(trainer)
        trainer.save_model()
        if kind == "DPO":
            logs["held out"] = trainer.evaluate(Dataset.from_list(PAIRS))
    logs["packed"] = trained(trainer_of("SFT", folder, packing=True, max_length=24, max_steps=1))
    # TRL caches these beside the data set, and must not take one model's for another's.
    logs["precomputed"] = [
        trained(
            trainer_of(
                "DPO",
                folder,
                start,
                load_from_disk(folder / "pairs"),
                precompute_ref_log_probs=True,
                max_steps=1,
            )
        )[0]["loss"]
        for start in (None, folder / "SFT")
    ]

    with pytest.raises(loftshard.UserError, match="Another trainer or engine has run this model"):
        trainer_of("DPO", folder, model=trainer.model)
    model = loftshard.load_model(folder / "shards")
    for cause, options in {
        "Leave peft_config out": {"given": {"peft_config": object()}},
        "sync_ref_model would average": {"sync_ref_model": True},
        "only under ZeRO-3": {"deepspeed": None},
    }.items():
        with pytest.raises(loftshard.UserError, match=cause):
            trainer_of("DPO", folder, model=model, **options)
    with pytest.raises(loftshard.UserError, match="exported model does not stop"):
        trainer_of("SFT", folder, model=model, eos_token="<s>")
    for name in ("GRPOTrainer", "RLOOTrainer", "RewardTrainer", "DistillationTrainer"):
        with pytest.raises(loftshard.UserError, match=f"{name} cannot train"):
            getattr(trl, name)(model=model)
    for name in (
        "generate",
        "save_pretrained",
        "merge_and_unload",
        "get_decoder",
        "lm_head",
        "print_trainable_parameters",
    ):
        with pytest.raises(loftshard.UserError, match=f"no `{name}`. Call `loftshard.save_adapter"):
            getattr(model, name)()
    assert not hasattr(model, "get_decoder")

    chats = Dataset.from_list(
        [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}] * 4
    )
    unlearned = loftshard.load_model(folder / "shards")
    table = unlearned._partitions.parameters["model.embed_tokens.weight"]
    if world.is_main:
        table.ds_tensor[2 * 80 : 3 * 80] = 0  # the row of </s>
    trainer_of("SFT", folder, model=unlearned, weight_decay=0.1, learning_rate=0.01).train()
    loftshard.save_adapter(unlearned, folder / "rows")
    first = trainer_of(
        "SFT", folder, dataset=chats, chat_template_path=str(folder / "own.jinja"), max_steps=1
    )
    first.train()
    first.save_model(folder / "templated")
    second = trainer_of("DPO", folder, folder / "templated", given={"processing_class": None})
    assert second.processing_class.chat_template == TEMPLATE
    loftshard.save_adapter(second.model, folder / "inherited")

    rebuilt = AutoTokenizer.from_pretrained(folder / "shards")
    rebuilt.backend_tokenizer.normalizer = normalizers.Lowercase()
    mended = trainer_of("SFT", folder, model=model, given={"processing_class": rebuilt})
    assert mended.processing_class.encode("A") == model.tokenizer.encode("A") != rebuilt.encode("A")
    with pytest.raises(loftshard.UserError, match="gives other ids"):
        arguments = TrainingArguments(folder / "plain", deepspeed=model.deepspeed_config(for_trainer=True))
        Trainer(model, arguments, train_dataset=[{"input_ids": [5, 6]}] * 2, processing_class=rebuilt).train()

    os.chdir(folder)
    exec(example, {})
    return logs


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    from datasets import Dataset

    folder = tmp_path_factory.mktemp("trl")
    (folder / "out").symlink_to(make_shards(folder, world_size=2))
    Dataset.from_list(PAIRS).save_to_disk(folder / "pairs")
    (folder / "own.jinja").write_text(TEMPLATE)
    page = (Path(__file__).parents[3] / "docs" / "trl.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    logs = run_ranks(2, on_ranks, folder, example, variables_of=lambda _: trl_reference.NO_TELEMETRY)
    return folder, logs[0]


@pytest.mark.parametrize("kind", ROWS)
def test_a_trainer_logs_and_learns_what_it_does_on_a_stock_model(job, kind, tmp_path):
    folder, logs = job
    shards, start = folder / "shards", None if kind == "SFT" else folder / "SFT"
    rows = ROWS[kind][:2] if kind == "KTO" else ROWS[kind]
    options = {"max_steps": STEPS, "per_device_train_batch_size": len(rows)}
    model, expected = trl_reference.train_stock(kind, shards, rows, tmp_path, start, **options)
    assert expected[-1]["loss"] < 0.99 * expected[0]["loss"]
    for name in (*LOGGED[kind], "grad_norm"):
        assert column(logs[kind], name) == pytest.approx(column(expected, name), rel=1e-3, abs=1e-5), name
    for stock, found in trl_reference.factors(model, shards, folder / kind):
        torch.testing.assert_close(found, stock, atol=1e-4, rtol=0)


def test_the_reference_is_the_model_as_the_trainer_got_it(job):
    logs = job[1]
    assert [logs["DPO"][0]["loss"], *logs["precomputed"]] == pytest.approx(3 * [math.log(2)], abs=1e-5)
    assert logs["KTO"][0]["loss"] == pytest.approx(0.5, abs=1e-5)
    assert logs["held out"]["eval_loss"] < logs["DPO"][-1]["loss"]


def test_trls_packing_keeps_examples_apart(job):
    assert job[1]["packed"][0]["loss"] == pytest.approx(job[1]["SFT"][0]["loss"], rel=1e-5)


@pytest.mark.parametrize("run", ["templated", "inherited"])
def test_a_template_given_to_trl_reaches_the_export(job, run, tmp_path):
    export(ExportSettings(shards=job[0] / "shards", run=job[0] / run, out=tmp_path / "model"))
    assert AutoTokenizer.from_pretrained(tmp_path / "model").chat_template == TEMPLATE


def test_a_stop_token_that_the_model_never_learned_gets_its_row_trained(job):
    with_rows, plain = (load_file(job[0] / run / "adapter.safetensors") for run in ("rows", "SFT"))
    (rows,) = (with_rows[name] for name in with_rows.keys() - plain.keys())
    assert rows.shape == (1, 80)
    assert rows.abs().max() > 2 * STEPS * 0.01, "Adam moves a value by about its rate in a step"


def test_the_documented_example_runs(job):
    sft, dpo = (load_file(job[0] / "runs" / name / "adapter.safetensors") for name in ("trl-sft", "trl-dpo"))
    assert not torch.equal(sft["model.layers.0.lora"], dpo["model.layers.0.lora"])
