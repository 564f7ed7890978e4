"""The training loop, for AdamW and BAdam alike."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack

import torch

from prep.console import note, quoted
from prep.errors import UserError
from prep.records.tokenizer import given_template
from train.checkpoint import resume, save_adapter, save_checkpoint
from train.evaluate import evaluate
from train.memory import peak_memory_bytes
from train.metrics import Report, Silence, StepMetrics
from train.preflight import run_path
from train.run_folder import CHAT_TEMPLATE_NAME, RunFolder
from train.training import Training
from train.zero.step import take_step


def run_training(training: Training, interrupted: Callable[[], bool] = lambda: False) -> bool:
    """Train, save, and return whether the run reached its last step."""
    settings, optimizer = training.settings, training.optimizer
    world, total = optimizer.partitions.world, training.schedule.total_steps
    run = RunFolder(run_path(settings))
    with ExitStack() as stack:
        with world.together():
            if world.leads:
                stack.enter_context(run.locked())
                run.check_usable(settings, training.facts["model_id"])
                run.check_same_data(settings, training.facts)
        start = resume(optimizer, run) if settings.resume else 0
        if start > total:
            raise UserError(f"{run.path} is already at step {start}, past this run's {total}. Raise --steps.")
        with world.together():
            report = _open_report(training, run, start, stack) if world.leads else Silence()
        done = _take_steps(training, run, report, start, interrupted)
        save_adapter(optimizer.partitions, run.path, done)
        if world.leads:
            run.keep_newest(settings.keep_checkpoints)
    shards, out = quoted(settings.shards), quoted(run.path)
    if world.leads and done < total:
        note(f"Stopped and saved after step {done} of {total}. Continue with: train --resume --out {out}")
    elif world.leads:
        note(f"Done. Next: train export --shards {shards} --run {out} --format merged --out DIR")
    return done == total


def _take_steps(
    training: Training, run: RunFolder, report: Silence, start: int, interrupted: Callable[[], bool]
) -> int:
    settings, optimizer, schedule = training.settings, training.optimizer, training.schedule
    world = optimizer.partitions.world

    def evaluate_after(step: int) -> None:
        if training.eval_sampler:
            engine = optimizer.engine_for(max(step - 1, 0))
            with optimizer.partitions.model.without_fp8():
                evaluation = evaluate(engine, training.eval_sampler, training.eval_steps, interrupted)
            if evaluation:
                report.evaluation(step, evaluation)

    if start == 0:
        evaluate_after(0)
    # A device is still updating while the host reports, so each step is timed from the end of the one before.
    ended = time.perf_counter()
    for index in range(start, schedule.total_steps):
        step, lr = index + 1, schedule.lr(index)
        batch = training.sampler.step(index)
        if settings.lora_dropout:
            torch.manual_seed(hash((settings.seed, index, world.process_rank)) % 2**63)
        result = take_step(optimizer.engine_for(index), batch, lr, interrupted)
        if not (math.isfinite(result.loss) and math.isfinite(result.grad_norm)):
            with world.together():
                if world.leads:
                    run.set_aside_diverged(index)
            raise UserError(
                f"The loss or its gradient is not finite at step {step} (loss {result.loss:.4g}), so the run "
                "stops. The checkpoints before it are kept: continue with --resume and a lower --lr."
            )
        began, ended = ended, time.perf_counter()
        speed = batch.token_count / (ended - began)
        report.step(StepMetrics(step, result.loss, lr, result.grad_norm, speed, peak_memory_bytes(world)))

        # An old checkpoint goes only once a step has shown that the newest one is good.
        if world.leads and _is_due(index, settings.save_every):
            run.keep_newest(settings.keep_checkpoints)
        last = step == schedule.total_steps
        if training.eval_sampler and (last or _is_due(step, settings.eval_every)) and not result.stop:
            evaluate_after(step)
            ended = time.perf_counter()
        if last or result.stop or _is_due(step, settings.save_every):
            report.flush()
            save_checkpoint(optimizer, run, step)
            ended = time.perf_counter()
        if result.stop:
            return step
    return schedule.total_steps


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _open_report(training: Training, run: RunFolder, start: int, stack: ExitStack) -> Report:
    run.save_settings(training.settings, training.facts)
    if template := given_template(training.settings):
        run.write_text(CHAT_TEMPLATE_NAME, template)
    else:  # An attempt that failed before its first step may have left one.
        (run.path / CHAT_TEMPLATE_NAME).unlink(missing_ok=True)
    return Report(run, start, training.schedule.total_steps, training.settings.tensorboard, stack)
