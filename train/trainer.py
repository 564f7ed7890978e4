"""Everything that a run needs before its first step, made on each rank.

The training loop, for AdamW and BAdam alike.

One optimizer step, with the same result at any world size and any micro-batch size.
"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from prep.cache import mark_trained_on
from prep.console import note, quoted, size_text, warn
from prep.data.tokenize.tokenizer import given_template
from prep.errors import UserError
from prep.format.manifest import Manifest
from prep.memory_estimate import split_batch
from prep.options import plain_values
from train.data.batch import Step
from train.data.sampler import Sampler
from train.data.store import TokenizedData
from train.data.untrained_tokens import warn_of_untrained_tokens
from train.evaluate import evaluate
from train.load import Session
from train.optim import BlockPlan, Schedule, make_blocks, trains_full_weights
from train.preflight import run_path
from train.recompute import choose_recomputed, peak_memory_bytes
from train.run.checkpoint import resume, save_adapter, save_checkpoint
from train.run.folder import CHAT_TEMPLATE_NAME, FIXED_SETTINGS, RunFolder
from train.run.metrics import NullLogger, Report, StepMetrics
from train.settings import TrainSettings
from train.zero.config import gathered_bytes, read_user_config
from train.zero.engine import BlockOptimizer, Engine

_WARMUP_SHARE = 0.03
# With these, ranks that were started with different settings would compute different things or hang.
_SHARED_SETTINGS = (
    *FIXED_SETTINGS,
    *("steps", "epochs", "micro_batch_size", "compute", "lr", "schedule", "warmup_steps", "weight_decay"),
    *("max_grad_norm", "lora_dropout", "eval_every", "eval_sequences", "save_every", "resume"),
)


@dataclass(frozen=True)
class Training:
    settings: TrainSettings
    optimizer: BlockOptimizer
    schedule: Schedule
    sampler: Sampler
    eval_sampler: Sampler | None
    eval_steps: int
    facts: dict[str, Any]  # what identifies the run and what its defaults came to


def prepare_training(
    session: Session, settings: TrainSettings, data: TokenizedData, eval_data: TokenizedData | None
) -> Training:
    world, manifest = session.world, session.folder.manifest
    identity = {"model_id": manifest.model_id, "data_fingerprint": data.fingerprint}
    extra = settings.deepspeed_config and read_user_config(settings.deepspeed_config)[0]
    shared = {"--eval-data": eval_data and eval_data.fingerprint, "--deepspeed-config": extra}
    _check_ranks_agree(session, {**identity, **shared})
    session.say(data.description("Data"))
    if eval_data is not None:
        session.say(eval_data.description("Held-out data"))
    rows, accumulates = split_batch(settings.batch_size, session.micro_batch_size, world.world_size)
    with world.sync_errors():
        plan = plan_blocks(settings, manifest, *outer_names(session, settings))
        model = session.assemble(frozenset(plan.names), settings.lora_dropout)
        for tokenized in (data, eval_data):
            if tokenized is not None:
                session.check_fits(tokenized, model)
        config = session.zero_config(model, max_grad_norm=settings.max_grad_norm, accumulates=accumulates)
    partitions = session.load(model)
    mark_trained_on(manifest.model_id)
    warn_of_untrained_tokens(partitions, data)
    packing = session.can_pack(partitions)
    recomputed = choose_recomputed(settings, partitions, plan, rows * settings.seq_len, accumulates)
    model.train().recompute_first(recomputed)

    sampler = session.sampler(data, packing, settings.batch_size, settings.seed)
    steps = settings.steps or math.ceil((settings.epochs or 1) * sampler.steps_per_epoch)
    warmup = int(_WARMUP_SHARE * steps) if settings.warmup_steps is None else settings.warmup_steps
    assert settings.lr is not None
    eval_sampler, eval_steps = _held_out(session, settings, eval_data, packing)
    facts = {
        **identity,
        "world_size": world.world_size,
        "total_steps": steps,
        "warmup_steps": warmup,
        "micro_batch_size": rows,
        "packing": packing,
        "dtype": str(model.options.dtype).removeprefix("torch."),
        "recomputed_layers": recomputed,
        "gathered_bytes_per_step": gathered_bytes(manifest)[0] * len(sampler.step(0).micro_batches),
    }
    _announce(session, facts, plan, sampler)
    optimizer = BlockOptimizer(partitions, config, plan, settings.weight_decay)
    schedule = Schedule(settings.lr, settings.schedule, warmup, steps)
    return Training(settings, optimizer, schedule, sampler, eval_sampler, eval_steps, facts)


def plan_blocks(
    settings: TrainSettings, manifest: Manifest, before: list[str], after: list[str]
) -> BlockPlan:
    blocks = make_blocks(manifest, settings.layers_per_block, before, after)
    if settings.optimizer == "badam":
        return BlockPlan(blocks, settings.switch_every, settings.block_order, settings.seed)
    return BlockPlan((sum(blocks, ()),))


def outer_names(session: Session, settings: TrainSettings) -> tuple[list[str], list[str]]:
    """The trained parameters outside the layers: those that go with the embeddings, and with the head."""
    if not (settings.train_embeddings or settings.train_head):
        return [], []
    manifest, causal_lm = session.folder.manifest, session.assemble(frozenset()).causal_lm
    name_of = {id(parameter): name for name, parameter in causal_lm.named_parameters()}
    before = [name_of[id(p)] for p in causal_lm.get_input_embeddings().parameters()]
    after = [name_of[id(p)] for p in causal_lm.get_output_embeddings().parameters()]
    if trains_full_weights(manifest):
        inside = tuple(f"{layer.name}." for layer in manifest.layers)
        others = [
            p for p in manifest.ordinary_parameters if not p.name.startswith((*inside, *before, *after))
        ]
        # Position tables and projections go with the embeddings, and the final norm with the head.
        before += [p.name for p in others if len(p.shape) > 1]
        after += [p.name for p in others if len(p.shape) <= 1]
    return before if settings.train_embeddings else [], after if settings.train_head else []


def _held_out(
    session: Session, settings: TrainSettings, data: TokenizedData | None, packing: bool
) -> tuple[Sampler | None, int]:
    if data is None:
        return None, 0
    if settings.eval_sequences:  # one step of a fixed shuffle: a fair sample, the same at any world size
        return session.sampler(data, packing, settings.eval_sequences, seed=0), 1
    sampler = session.sampler(data, packing, session.micro_batch_size * session.world.world_size, seed=None)
    return sampler, sampler.steps_per_epoch


def _check_ranks_agree(session: Session, identity: dict[str, Any]) -> None:
    values = plain_values(session.settings)
    own = {**identity, **{"--" + name.replace("_", "-"): values[name] for name in _SHARED_SETTINGS}}
    first = session.world.broadcast_json(own)
    with session.world.sync_errors():
        if different := [name for name in own if own[name] != first[name]]:
            raise UserError(
                f"Rank {session.world.process_rank} has another {different[0]} than rank 0. "
                "Give every machine the same shards, data and flags."
            )


def _announce(session: Session, facts: dict[str, Any], plan: BlockPlan, sampler: Sampler) -> None:
    world, manifest = session.world, session.folder.manifest
    trained = sum(manifest.parameter_by_name[name].elements for name in plan.names)
    packed, unpacked = gathered_bytes(manifest)
    session.say(
        f"{facts['total_steps']:,} steps ({sampler.steps_per_epoch:,} an epoch) on {world.world_size} "
        f"{world.device.type} rank(s) in {facts['dtype']}, training {trained:,} parameters. "
        f"{facts['recomputed_layers']} of {len(manifest.layers)} layers are recomputed. A step gathers "
        f"{size_text(facts['gathered_bytes_per_step'])} of layers, {packed / unpacked:.2f}× what 16 bits would."
    )
    if (
        plan.switch_every
        and facts["total_steps"] <= plan.switch_every * (len(plan.blocks) - 1)
        and world.is_main
    ):
        warn(
            f"BAdam needs {plan.switch_every * len(plan.blocks):,} steps to visit its {len(plan.blocks)} blocks, "
            "so some will not be trained. Lower --switch-every, raise --layers-per-block, or train longer."
        )


@dataclass(frozen=True)
class StepResult:
    loss: float  # the mean over the step's labels, on all ranks
    grad_norm: float
    stop: bool  # whether any rank was asked to stop


def take_step(
    engine: Engine, step: Step, lr: float, interrupted: Callable[[], bool] = lambda: False
) -> StepResult:
    world = engine.partitions.world
    # ZeRO-3 averages over the ranks, and the mean that we want is over all their labels.
    loss_scale = world.world_size / step.label_count
    last = len(step.micro_batches) - 1
    # A rank has one device, so a thread for its backward gains nothing, and a short step loses a tenth.
    with torch.autograd.set_multithreading_enabled(False):
        losses = [engine.backward(batch, loss_scale, i == last) for i, batch in enumerate(step.micro_batches)]
    grad_norm, (loss, stops) = engine.update(lr, sum(loss.double() for loss in losses), interrupted())
    return StepResult(loss / step.label_count, grad_norm, stops > 0)


def run_training(training: Training, interrupted: Callable[[], bool] = lambda: False) -> bool:
    """Train, save, and return whether the run reached its last step."""
    settings, optimizer = training.settings, training.optimizer
    world, total = optimizer.partitions.world, training.schedule.total_steps
    run = RunFolder(run_path(settings))
    with ExitStack() as stack:
        with world.sync_errors():
            if world.is_main:
                stack.enter_context(run.locked())
                run.check_usable(settings, training.facts["model_id"])
                run.check_same_data(settings, training.facts)
        start = resume(optimizer, run) if settings.resume else 0
        if start > total:
            raise UserError(f"{run.path} is already at step {start}, past this run's {total}. Raise --steps.")
        with world.sync_errors():
            report = _open_report(training, run, start, stack) if world.is_main else NullLogger()
        done = _take_steps(training, run, report, start, interrupted)
        save_adapter(optimizer.partitions, run.path, done)
        if world.is_main:
            run.keep_newest(settings.keep_checkpoints)
    shards, out = quoted(settings.shards), quoted(run.path)
    if world.is_main and done < total:
        note(f"Stopped and saved after step {done} of {total}. Continue with: train --resume --out {out}")
    elif world.is_main:
        note(f"Done. Next: train export --shards {shards} --run {out} --format merged --out DIR")
    return done == total


def _take_steps(
    training: Training, run: RunFolder, report: NullLogger, start: int, interrupted: Callable[[], bool]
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
            with world.sync_errors():
                if world.is_main:
                    run.set_aside_diverged(index)
            raise UserError(
                f"The loss or its gradient is not finite at step {step} (loss {result.loss:.4g}), so the run "
                "stops. The checkpoints before it are kept: continue with --resume and a lower --lr."
            )
        began, ended = ended, time.perf_counter()
        speed = batch.token_count / (ended - began)
        report.step(StepMetrics(step, result.loss, lr, result.grad_norm, speed, peak_memory_bytes(world)))

        # An old checkpoint goes only once a step has shown that the newest one is good.
        if world.is_main and _is_due(index, settings.save_every):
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
