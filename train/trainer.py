"""The trainer: set-up, the loop and the optimizer step, on one rank. AdamW and BAdam share all three.

A step is a function of its number: that fixes the batch, the learning rate, BAdam's block and the dropout seed.
So resuming needs only the weights and Adam's moments, and the world size does not change the result.
"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, cast

import torch

from prep.console import note, quoted, size_text, warn
from prep.data.chat.source import given_template
from prep.data.tokenize.encode import ENCODER_VERSION
from prep.distributed import World
from prep.errors import UserError
from prep.format.layout import round_up
from prep.memory_estimate import split_batch
from train.batching import Batching, micro_batch_size
from train.data.batch import Step
from train.data.sampler import Sampler
from train.data.store import TokenizedData
from train.data.untrained_tokens import warn_of_untrained_tokens
from train.evaluate import evaluate, objective_for
from train.load import load_partitioned
from train.objectives.dpo import DPO
from train.objectives.protocol import Objective, summed
from train.optim import Schedule
from train.preflight import Job
from train.recompute import choose_kept_gathered, choose_savings, peak_memory_bytes
from train.reference import Pairs, keep_reference
from train.run.adapter import START_NAME, best_checkpoint
from train.run.best import best_step, evaluations_since_best, held_out_losses
from train.run.checkpoint import resume, save_adapter, save_checkpoint
from train.run.folder import CHAT_TEMPLATE_NAME, RunFolder, claim_run_path, starting_point
from train.run.info import RunInfo
from train.run.metrics import NullLogger, RunLogger, StepMetrics
from train.settings import TrainSettings
from train.zero.config import gathered_bytes
from train.zero.engine import BlockOptimizer
from train.zero.loading import ShardLoader

_DEFAULT_WARMUP_RATIO = 0.03


class Trainer:
    """Every rank makes one, and calls the same methods in the same order.

    `train` runs a whole job in its run folder. `step` takes one optimizer step, and writes nothing.
    """

    def __init__(
        self,
        job: Job[TrainSettings],
        world: World,
        data: TokenizedData,
        eval_data: TokenizedData | None = None,
        loader: ShardLoader | None = None,
    ) -> None:
        settings, manifest = job.settings, job.folder.manifest
        self.settings, self.world = settings, world
        self.objective = objective_for(data, job.beta)
        if world.is_main:
            note(data.description("Data"))
            if eval_data is not None:
                note(eval_data.description("Held-out data"))

        rows, accumulates = split_batch(
            settings.batch_size, micro_batch_size(settings, world), world.world_size
        )
        all_data = [data] if eval_data is None else [data, eval_data]
        start, step = starting_point(settings)
        loaded = load_partitioned(
            job, world, run=start, step=step, data=all_data, accumulates=accumulates, loader=loader
        )
        self.partitions, self.model = loaded.partitions, loaded.partitions.model
        warn_of_untrained_tokens(self.partitions, data)
        batching = Batching.choose(settings, self.partitions)
        sequences = rows * data.counts.sequences_per_example  # of --seq-len tokens, in a micro-batch
        savings = choose_savings(settings, self.partitions, loaded.plan, sequences, accumulates)
        self.model.train().recompute_first(savings.recomputed, savings.offloaded)
        self.model.set_tiling(savings.tiled)
        kept = choose_kept_gathered(settings, self.partitions, loaded.plan, sequences, accumulates, savings)
        self.partitions.keep_gathered(kept)

        self.sampler = batching.shuffled(data, settings.batch_size, settings.seed)
        self._eval_batches = None if eval_data is None else _eval_batches(job, batching, eval_data)
        self._zero_config = loaded.zero_config
        self.schedule = _schedule(settings, self.sampler.steps_per_epoch)
        self.optimizer = BlockOptimizer(
            self.partitions, loaded.zero_config, loaded.plan, settings.weight_decay
        )
        passes = len(self.sampler.step(0).micro_batches)
        self.info = RunInfo(
            model_id=manifest.model_id,
            data_fingerprint=data.fingerprint,
            encoder_version=ENCODER_VERSION,
            world_size=world.world_size,
            total_steps=self.schedule.total_steps,
            warmup_steps=self.schedule.warmup_steps,
            micro_batch_size=rows,
            packing=batching.packing,
            dtype=str(self.model.options.dtype).removeprefix("torch."),
            recomputed_layers=savings.recomputed,
            tiled=savings.tiled,
            offloaded_layers=savings.offloaded,
            kept_gathered_layers=sum(layer.packed_name in kept for layer in manifest.layers),
            gathered_bytes_per_step=gathered_bytes(manifest, kept)[0] * passes,
            paths=self.model.paths.as_json(),
            eval_fingerprint=None
            if eval_data is None
            else f"{eval_data.fingerprint}/{settings.eval_sequences or 'all'}",
        )
        if world.is_main:
            self._print_summary(passes)
        self.global_step = 0  # the number, from 1, of the step under way or last taken
        self._held_out_losses: dict[int, float] = {}  # by step
        self._stopping = False
        self._timed_from = time.perf_counter()

    @property
    def run(self) -> RunFolder:
        assert self.settings.out, "`train` chooses the default folder"
        return RunFolder(self.settings.out)

    @property
    def _done(self) -> bool:
        """At the last step, or out of --patience."""
        waited = evaluations_since_best(self._held_out_losses) if self.settings.patience else 0
        return self.global_step == self.schedule.total_steps or waited >= (self.settings.patience or math.inf)

    def step(self, batch: Step | None = None, interrupted: Callable[[], bool] = lambda: False) -> StepMetrics:
        """Take the next optimizer step, on the sampler's batch unless one is given."""
        index, world = self.global_step, self.world
        self.global_step += 1
        gathered_before = self.partitions.gathered_bytes
        batch, lr = batch or self.sampler.step(index), self.schedule.lr(index)
        if self.settings.lora_dropout:
            torch.manual_seed(hash((self.settings.seed, index, world.process_rank)) % 2**63)
        engine, normalizer = self.optimizer.engine_for(index), self.objective.normalizer(batch)
        # ZeRO-3 averages the gradients over the ranks, and we want the mean over all their terms.
        scale, last = world.world_size / normalizer, len(batch.micro_batches) - 1
        # With one GPU to a rank, autograd's own thread gains nothing, and costs a short step 10%.
        with torch.autograd.set_multithreading_enabled(False):
            sums = [
                engine.forward_backward(micro_batch, self.objective, scale, ends_step=i == last)
                for i, micro_batch in enumerate(batch.micro_batches)
            ]
        # The step's one host sync: the loss and any rank's request to stop travel with the gradient norm.
        own = summed(sums)
        grad_norm, (stops, *totals) = engine.update(lr, interrupted(), *own.values())
        means = {name: total / normalizer for name, total in zip(own, totals, strict=True)}
        self._stopping = stops > 0
        # The GPU is still updating the weights, so a step is timed from the end of the one before.
        began, self._timed_from = self._timed_from, time.perf_counter()
        speed = batch.token_count / (self._timed_from - began)
        gathered = self.partitions.gathered_bytes - gathered_before
        loss, peak = means.pop("loss"), peak_memory_bytes(world)
        return StepMetrics(self.global_step, loss, lr, grad_norm, speed, peak, gathered, means)

    def train(self, interrupted: Callable[[], bool] = lambda: False) -> bool:
        """Train until the run is done or a rank is `interrupted`, and save. Returns whether it is done."""
        if self.settings.out is None:
            self._claim_default_folder()
        with ExitStack() as stack:
            self._lock_run(stack)
            if not self._keep_reference(interrupted):
                return False
            self._loop(self._open_run(stack), interrupted)
            save_adapter(self.partitions, self.run.path, self.global_step)
            self._prune_checkpoints()
        if self.world.is_main:
            self._print_next_command()
        return self._done

    def close(self) -> None:
        """Free the gradients and the optimizer state."""
        self.optimizer.close()

    def _loop(self, logger: NullLogger, interrupted: Callable[[], bool]) -> None:
        self._stopping, just_saved = False, True
        self._evaluate_if_due(logger, interrupted)  # before the first step, or one that a stop cut short
        logger.start()
        self._timed_from = time.perf_counter()
        while not (self._done or self._stopping):
            metrics = self.step(interrupted=interrupted)
            if not (math.isfinite(metrics.loss) and math.isfinite(metrics.grad_norm)):
                self._fail_diverged(
                    f"The loss or its gradient is not finite at step {metrics.step} (loss {metrics.loss:.4g})",
                    metrics.step - 1,
                )
            logger.step(metrics)
            # An old checkpoint is deleted only once a step has shown that the newest one is good.
            if just_saved:
                self._prune_checkpoints()
            is_best = self._evaluate_if_due(logger, interrupted)
            if ending := self._done or self._stopping:
                self._check_last_update()
            if just_saved := ending or is_best or _is_due(metrics.step, self.settings.save_every):
                logger.flush()
                save_checkpoint(self.optimizer, self.run, metrics.step)
                self._timed_from = time.perf_counter()

    def _claim_default_folder(self) -> None:
        """Only now, so that a job that fails to load leaves no folder behind."""
        out = None
        with self.world.sync_errors():
            if self.world.is_main:
                out = str(claim_run_path())
                note(f"The run's folder is {out}.")
        self.settings = replace(self.settings, out=Path(self.world.broadcast_json(out)))

    def _lock_run(self, stack: ExitStack) -> None:
        settings, world, run = self.settings, self.world, self.run
        with world.sync_errors():
            if world.is_main:
                stack.enter_context(run.locked())
                # Again, now under the lock: another job may have used the folder while the model loaded.
                run.check_usable(settings, self.info.model_id)
                run.check_same_data(settings, self.info)
                if not run.has_work():  # so that --resume works even if the job stops before its first step
                    run.save_settings(settings, self.info)

    def _keep_reference(self, interrupted: Callable[[], bool]) -> bool:
        """Before a checkpoint is loaded, while the model is as the run starts. Returns False if interrupted."""
        if not isinstance(self.objective, DPO):
            return True
        data_sets = [Pairs(self.objective, self.sampler, self.schedule.total_steps)]
        if self._eval_batches:
            objective, sampler, steps = self._eval_batches
            data_sets.append(Pairs(cast(DPO, objective), sampler, steps, held_out=True))
        return keep_reference(self.partitions, self._zero_config, data_sets, self.settings, interrupted)

    def _open_run(self, stack: ExitStack) -> NullLogger:
        """Resume if asked to, and write the settings. Returns this rank's logger."""
        settings, world, run, total = self.settings, self.world, self.run, self.schedule.total_steps
        if settings.resume:
            self.global_step = resume(self.optimizer, run)
        if self.global_step > total:
            raise UserError(
                f"{run.path} is already at step {self.global_step}, past this run's {total}. Raise --steps."
            )
        with world.sync_errors():
            logger = self._start_files(stack) if world.is_main else NullLogger()
        if settings.init_from and self.global_step == 0:
            save_adapter(self.partitions, run.path, 0, START_NAME)
        first, losses = world.broadcast_json(
            world.is_main and [self.info.first_compared_step, [*held_out_losses(run.path).items()]]
        )
        self.info, self._held_out_losses = replace(self.info, first_compared_step=first), dict(losses)
        return logger

    def _start_files(self, stack: ExitStack) -> RunLogger:
        settings, run = self.settings, self.run
        self.info = replace(
            self.info, first_compared_step=run.first_compared_step(self.info, self.global_step)
        )
        run.save_settings(settings, self.info)
        # An attempt that failed before its first step may have left either file.
        if template := given_template(settings):
            run.write_text(CHAT_TEMPLATE_NAME, template)
        else:
            (run.path / CHAT_TEMPLATE_NAME).unlink(missing_ok=True)
        if not settings.init_from:
            (run.path / START_NAME).unlink(missing_ok=True)
        return RunLogger(run, self.global_step, self.schedule.total_steps, settings, stack)

    def _evaluate_if_due(self, logger: NullLogger, interrupted: Callable[[], bool]) -> bool:
        """Returns whether this made the step the best so far."""
        step, losses = self.global_step, self._held_out_losses
        due = step in (0, self.schedule.total_steps) or _is_due(step, self.settings.eval_every)
        done_before = step in losses or step < self.info.first_compared_step
        if self._eval_batches is None or not due or done_before or self._stopping:
            return False
        engine = self.optimizer.engine_for(max(step - 1, 0))
        with self.model.without_fp8():
            evaluation = evaluate(engine, *self._eval_batches, interrupted)
        if evaluation:
            if not math.isfinite(evaluation.loss):
                self._fail_diverged(f"The held-out loss is not finite after step {step}", step)
            logger.evaluation(step, evaluation)
            losses[step] = evaluation.loss
        # A run stops where it was interrupted, so that resuming makes up the evaluation. Step 0 has no checkpoint.
        self._stopping, self._timed_from = evaluation is None and step > 0, time.perf_counter()
        return best_step(losses) == step

    def _check_last_update(self) -> None:
        """No later step will show whether the weights that are about to be saved still work."""
        index = self.global_step - 1
        batch = self.sampler.step(index).micro_batches[0]
        with self.optimizer.engine_for(index).evaluating() as forward:
            (loss,) = self.world.sum(self.objective.loss(forward(batch), batch))
        if not math.isfinite(loss):
            self._fail_diverged(f"The loss is not finite after step {self.global_step}", self.global_step)

    def _prune_checkpoints(self) -> None:
        if self.world.is_main:
            self.run.keep_newest(self.settings.keep_checkpoints)

    def _fail_diverged(self, finding: str, steps_taken: int) -> NoReturn:
        """The weights after `steps_taken` steps are the ones that failed."""
        with self.world.sync_errors():
            if self.world.is_main:
                self.run.set_aside_diverged(steps_taken)
        raise UserError(
            f"{finding}, so the run stops. The checkpoints before it are kept: continue with --resume and a "
            "lower --lr."
        )

    def _print_summary(self, passes: int) -> None:
        info, plan, manifest = self.info, self.optimizer.plan, self.partitions.folder.manifest
        trainable = sum(manifest.parameter_by_name[name].elements for name in plan.names)
        in_16_bits = gathered_bytes(manifest)[1] * passes
        tiled = ", with tiling" if info.tiled else ""
        offloaded = (
            f"The inputs of {info.offloaded_layers} wait in host memory. " if info.offloaded_layers else ""
        )
        kept = f"{info.kept_gathered_layers} layers stay gathered. " if info.kept_gathered_layers else ""
        note(
            f"{info.total_steps:,} steps ({self.sampler.steps_per_epoch:,} per epoch) on {info.world_size} "
            f"{self.world.device.type} rank(s) in {info.dtype}, with {trainable:,} trainable parameters.\n"
            f"Activation checkpointing on {info.recomputed_layers} of {len(manifest.layers)} layers{tiled}. {offloaded}"
            f"{kept}A step all-gathers {size_text(info.gathered_bytes_per_step)} of layer weights, "
            f"{info.gathered_bytes_per_step / in_16_bits:.2f}× as much as in 16 bits."
        )
        note(self.model.paths.text())
        if pairs := self.sampler.data.counts.pairs:
            each = pairs / self.sampler.steps_per_epoch
            note(f"DPO with beta {self.settings.beta:g}, on about {each:,.0f} pair(s) a step.")
        _warn_of_idle_ranks(self.settings.batch_size, info.world_size)
        if plan.switch_every and info.total_steps <= plan.switch_every * (len(plan.blocks) - 1):
            warn(
                f"BAdam needs {plan.switch_every * len(plan.blocks):,} steps to visit its {len(plan.blocks)} blocks, "
                "so some will not be trained. Lower --switch-every, raise --layers-per-block, or train longer."
            )

    def _print_next_command(self) -> None:
        done, total, losses = self.global_step, self.schedule.total_steps, self._held_out_losses
        shards, out = quoted(self.settings.shards), quoted(self.run.path)
        best = best_checkpoint(self.run.path)
        verdict = step_flag = ""
        if best in losses and best != done:
            last = f", against {losses[done]:.4f} at the last" if done in losses else ""
            verdict = f"The best step is {best}, with a held-out loss of {losses[best]:.4f}{last}. "
            step_flag = " --step best"
        if best in losses and losses[best] >= losses.get(0, math.inf):
            warn(f"No step has lowered the held-out loss of {losses[0]:.4f} that the run started with.")
        if not self._done:
            note(
                f"Stopped and saved after step {done} of {total}. {verdict}Continue with: train --resume --out {out}"
            )
            return
        if done < total:
            note(
                f"Stopped early, after step {done} of {total}: {evaluations_since_best(losses)} evaluation(s) in a "
                "row have not lowered the held-out loss. To go on, use --resume with a higher --patience."
            )
        note(
            f"Done. {verdict}Next: train export --shards {shards} --run {out}{step_flag} --format merged "
            "--base original --out DIR\n"
            "Or use --format peft for a small adapter, and gguf or compressed-tensors for a 4-bit model."
        )


def _warn_of_idle_ranks(batch_size: int, world_size: int) -> None:
    full = round_up(batch_size, world_size)
    if batch_size != full:
        when = "" if batch_size < world_size else " for part of each step"
        warn(
            f"--batch-size {batch_size} counts the sequences of all ranks together, so it leaves "
            f"{full - batch_size} of the {world_size} idle{when}. Use a multiple of {world_size}, such as {full}."
        )


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _schedule(settings: TrainSettings, steps_per_epoch: int) -> Schedule:
    steps = settings.steps or math.ceil((settings.epochs or 1) * steps_per_epoch)
    warmup = int(_DEFAULT_WARMUP_RATIO * steps) if settings.warmup_steps is None else settings.warmup_steps
    assert settings.lr is not None  # `open_job` fills in the default
    return Schedule(settings.lr, settings.schedule, warmup, steps)


def _eval_batches(
    job: Job[TrainSettings], batching: Batching, data: TokenizedData
) -> tuple[Objective, Sampler, int]:
    """The held-out data's objective and sampler, and how many of its steps make one evaluation."""
    objective, limit = objective_for(data, job.beta), job.settings.eval_sequences
    if limit:  # one step of a fixed shuffle: a fair sample, the same at any world size
        return objective, batching.shuffled(data, limit, seed=0), 1
    sampler = batching.in_order(data)
    return objective, sampler, sampler.steps_per_epoch
