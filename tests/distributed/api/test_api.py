"""The Python API on two ranks: a user's own loop, and `transformers.Trainer`."""

import os
import re
import shutil
from pathlib import Path

import deepspeed
import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments, default_data_collator

import loftshard
from loftshard.format.matrix import view_lora
from loftshard.format.reader import ModelFolder
from tests.support import reference
from tests.support.models import save_tiny_model
from tests.support.ranks import run_ranks

STEPS, RATE = 3, 2e-3


def batch():
    """Four rows; the second is padded on the right and the third on the left."""
    ids = torch.randint(4, 260, (4, 12), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[1, 7:] = mask[2, :3] = 0
    labels = torch.where(mask.bool(), ids, -100)
    labels[:, :5] = -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    source = save_tiny_model(folder / "source")
    return loftshard.prepare(source, folder / "out", world_size=2, rank=4, alpha=8, calibration="none")


@pytest.fixture(scope="module")
def plain(shards):
    model, rows = reference.peft_model(shards), batch()
    examples = [(i[m.bool()], y[m.bool()]) for i, m, y in zip(*rows.values(), strict=True)]
    losses, _ = reference.train_plainly(model, [examples] * STEPS, [RATE] * STEPS)
    return model, losses


def assert_holds_adapter(run, shards, model):
    adapter = load_file(run / "adapter.safetensors")
    for layer in ModelFolder(shards).manifest.layers:
        for matrix in layer.matrices:
            module = model.get_submodule(matrix.label)
            expected = (module.lora_A.default.weight, module.lora_B.default.weight)
            torch.testing.assert_close(
                view_lora(adapter[layer.lora_name], matrix), expected, atol=1e-4, rtol=0
            )


def start_engine(model, **changes):
    adam = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=RATE, weight_decay=0.0)
    return deepspeed.initialize(model=model, optimizer=adam, config={**model.deepspeed_config(), **changes})[
        0
    ]


def own_loop(world, shards, run):
    rows = {name: value[world.process_rank :: 2] for name, value in batch().items()}
    labels = (batch()["labels"][:, 1:] != -100).sum()
    model = loftshard.load_model(shards)
    with pytest.raises(loftshard.UserError, match="only under ZeRO-3"):
        model(**rows)
    engine, losses = start_engine(model), []
    for _ in range(STEPS):
        output = engine(**rows, num_items_in_batch=labels / 2)
        assert output.logits is None
        engine.backward(output.loss)
        engine.step()
        losses.append(world.sum(output.loss.detach())[0] / 2)
    loftshard.save_adapter(engine, run)
    loftshard.save_adapter(engine, run)  # Its own is replaced.
    for other, held in (
        (run.with_name("stored"), "a run of `train`"),
        (run.with_name("foreign"), "another base"),
        (shards, "a model"),
    ):
        with pytest.raises(loftshard.UserError, match=held):
            loftshard.save_adapter(engine, other)

    with torch.no_grad():
        logits = start_engine(loftshard.load_model(shards, run=run).eval())(batch()["input_ids"]).logits
    unsafe = loftshard.load_model(shards)
    with pytest.raises(loftshard.UserError, match=r"torch_autocast\.enabled"):
        start_engine(unsafe, torch_autocast={"enabled": True, "dtype": "bfloat16"})(**rows)
    return losses, logits


def test_a_users_own_loop_trains_saves_and_loads_again(shards, plain, tmp_path):
    stored = next((Path(__file__).parents[2] / "golden" / "v2").rglob("settings.json")).parent
    shutil.copytree(stored, tmp_path / "stored")
    shutil.copytree(
        stored, tmp_path / "foreign", ignore=shutil.ignore_patterns("settings.json", "checkpoints")
    )
    losses, logits = run_ranks(2, own_loop, shards, tmp_path / "run")[1]
    assert losses == pytest.approx(plain[1], rel=1e-5)
    assert_holds_adapter(tmp_path / "run", shards, plain[0])
    torch.testing.assert_close(logits, plain[0](batch()["input_ids"]).logits, atol=1e-3, rtol=0)


def two_passes(world, shards, run):
    """Each rank runs its two rows one at a time, and then one backward, with a bucket that holds every layer."""
    engine = start_engine(
        loftshard.load_model(shards), zero_optimization={"stage": 3, "reduce_bucket_size": 10**6}
    )
    share = (batch()["labels"][:, 1:] != -100).sum() / 2
    rows = [
        {name: value[[row]] for name, value in batch().items()} for row in range(world.process_rank, 4, 2)
    ]
    for _ in range(STEPS):
        engine.backward(sum(engine(**row, num_items_in_batch=share).loss for row in rows))
        engine.step()
    loftshard.save_adapter(engine, run)


def test_two_forward_passes_may_share_one_backward(shards, plain, tmp_path):
    run_ranks(2, two_passes, shards, tmp_path)
    assert_holds_adapter(tmp_path, shards, plain[0])


def convert(_, shards):
    model = loftshard.load_model(shards, compute="bf16")
    for conversion in (model.half, model.float, lambda: model.to("meta")):
        with pytest.raises(loftshard.UserError, match="cannot be converted"):
            conversion()
    assert model.to("cpu", torch.bfloat16) is model
    return {buffer.dtype for buffer in model.buffers()}


def test_the_model_is_never_cast(shards):
    assert run_ranks(2, convert, shards)[0] == {torch.float32}, "RoPE's frequencies keep their precision"


def saved_after_loading_a_checkpoint(world, shards, folder):
    engine = start_engine(loftshard.load_model(shards, compute="bf16"))
    engine.backward(engine(**batch()).loss)
    engine.step()
    engine.save_checkpoint(folder / "theirs", exclude_frozen_parameters=True)
    loftshard.save_adapter(engine, folder / "before")
    engine = start_engine(loftshard.load_model(shards, compute="bf16"))
    engine.load_checkpoint(folder / "theirs", load_module_strict=False)
    loftshard.save_adapter(engine, folder / "after")


def test_an_adapter_saved_with_no_forward_holds_what_deepspeed_restored(shards, tmp_path):
    run_ranks(2, saved_after_loading_a_checkpoint, shards, tmp_path)
    before, after = ((tmp_path / name / "adapter.safetensors").read_bytes() for name in ("before", "after"))
    assert before == after


def with_trainer(world, shards, out, model_first, evaluate_first=False):
    def arguments(config):
        return TrainingArguments(
            out,
            deepspeed=config,
            max_steps=STEPS,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            learning_rate=RATE,
            lr_scheduler_type="constant",
            logging_steps=1,
            save_steps=2,
            report_to=[],
            disable_tqdm=True,
        )

    if model_first:
        model = loftshard.load_model(shards)
        args = arguments(model.deepspeed_config(for_trainer=True))
    else:
        automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        zero = {"stage": 3, "reduce_bucket_size": "auto", "stage3_gather_16bit_weights_on_model_save": True}
        args = arguments({**dict.fromkeys(automatic, "auto"), "zero_optimization": zero})
        model = loftshard.load_model(shards)
    rows = [{name: value[index] for name, value in batch().items()} for index in range(4)]
    trainer = Trainer(model, args, default_data_collator, rows, eval_dataset=rows)
    if evaluate_first:
        trainer.evaluate()
    trainer.train(
        resume_from_checkpoint=str(out / "checkpoint-2") if (out / "checkpoint-2").exists() else None
    )
    trainer.save_model(out / "final")
    return [row["loss"] for row in trainer.state.log_history if "loss" in row], trainer.evaluate()[
        "eval_loss"
    ]


@pytest.mark.parametrize("model_first", [True, False])
def test_trainer_works_in_either_order_and_saves_a_whole_adapter(shards, plain, tmp_path, model_first):
    losses, held_out = run_ranks(2, with_trainer, shards, tmp_path, model_first)[0]
    assert losses == pytest.approx(plain[1], rel=1e-4)
    assert held_out < losses[0]
    assert_holds_adapter(tmp_path / "final", shards, plain[0])
    if model_first:
        (tmp_path / "final" / "adapter.safetensors").unlink()
        run_ranks(2, with_trainer, shards, tmp_path, model_first)  # this time from Trainer's own checkpoint
        assert_holds_adapter(tmp_path / "final", shards, plain[0])


def test_training_after_only_evaluating_names_the_way_that_works(shards, tmp_path):
    with pytest.raises(AssertionError, match="eval_on_start=True"):
        run_ranks(2, with_trainer, shards, tmp_path, True, True)


IDS = batch()["input_ids"]
OPTIONS = {"plain": {}, "smoothed": {"label_smoothing_factor": 0.2}, "noisy": {"neftune_noise_alpha": 20}}


def losses_with_options(_, shards, out):
    """The first step's loss and the held-out loss, at a rate of 0, with every token a label."""

    def trainer_with(**options):
        model = loftshard.load_model(shards)
        sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "max_steps": 1}
        # Only a loss that is logged is averaged over the ranks.
        quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
        config = model.deepspeed_config(for_trainer=True)
        args = TrainingArguments(out, deepspeed=config, learning_rate=0.0, **sizes, **quiet, **options)
        rows = [{"input_ids": ids, "labels": ids} for ids in IDS]
        return Trainer(model, args, default_data_collator, rows, eval_dataset=rows)

    found = {}
    for name, options in OPTIONS.items():
        trainer = trainer_with(**options)
        found[name] = trainer.train().training_loss, trainer.evaluate()["eval_loss"]
    # This much decay undoes all earlier steps, so what is left is the init and one step of Adam.
    decayed = trainer_with(weight_decay=1 / RATE, lr_scheduler_type="constant")
    decayed.args.learning_rate, decayed.args.max_steps = RATE, 3
    decayed.train()
    decayed.save_model(out / "decayed")
    with pytest.raises(loftshard.UserError, match="Leave use_liger_kernel out"):
        trainer_with(use_liger_kernel=True)
    return found


def test_trainer_treats_the_model_as_a_causal_one(shards, tmp_path):
    found = run_ranks(2, losses_with_options, shards, tmp_path)[0]
    logits = reference.peft_model(shards)(IDS).logits[:, :-1].flatten(0, 1)
    plain, smoothed = (
        torch.nn.functional.cross_entropy(logits, IDS[:, 1:].flatten(), label_smoothing=share).item()
        for share in (0.0, 0.2)
    )
    name = "model.layers.0.lora"
    moved = load_file(tmp_path / "decayed/adapter.safetensors")[name] - ModelFolder(shards).read(name)
    assert moved.abs().max().item() == pytest.approx(RATE, rel=0.02)
    assert found["plain"] == pytest.approx((plain, plain), rel=1e-5)
    assert found["smoothed"] == pytest.approx((smoothed, smoothed), rel=1e-5)
    assert found["noisy"][0] != pytest.approx(plain, rel=1e-3)
    assert found["noisy"][1] == pytest.approx(plain, rel=1e-5)


def run_examples(world, folder, examples):
    os.chdir(folder)
    for example in examples:
        exec(example, {})


def test_the_documented_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "api.md").read_text()
    prepare, *others = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    # A folder of the example's name comes before the hub, so a tiny model stands in for the real one.
    save_tiny_model(tmp_path / "HuggingFaceTB" / "SmolLM2-135M")
    exec(prepare, {})
    run_ranks(2, run_examples, tmp_path, others)
    start = ModelFolder(tmp_path / "out").read("model.layers.0.lora")
    for run in ("own-loop", "trainer"):
        assert not torch.equal(
            load_file(tmp_path / "runs" / run / "adapter.safetensors")["model.layers.0.lora"], start
        )
