"""The trainer: set-up, the loop and the optimizer step, on one rank. AdamW and BAdam share all three.

A step is a function of its number: that fixes the batch, the learning rate, BAdam's block and the dropout seed.
So resuming needs only the weights and Adam's moments, and the world size does not change the result.
"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from loftshard.base.console import note
from loftshard.base.distributed import World
from loftshard.data.batch import Step
from loftshard.data.tokenize.encode import ENCODER_VERSION
from loftshard.data.tokenize.store import TokenizedData
from loftshard.objectives.rewards import RewardError, TrainerState
from loftshard.run.logs import StepMetrics
from loftshard.run.record import RUN_FORMAT_VERSIONS, RunInfo
from train.batching import Batching, summed
from train.data.sampler import Sampler
from train.data.sizes import BatchSize, Passes
from train.evaluate import evaluate
from train.job import TrainJob
from train.load import LoadRequest, PartitionedModel, load_partitioned
from train.memory.room import avoid_fragmentation, peak_memory_bytes
from train.memory.spending import Spending, slowdown, spend_memory
from train.optim import Schedule
from train.reference import keep_reference
from train.rollouts.batches import batches_for
from train.run.messages import print_closing, print_opening, saved_after_failure
from train.run.writer import RunWriter
from train.settings import TrainSettings
from train.untrained_tokens import row_lr_scales, untrained_token_rows
from train.zero.config import gathered_bytes
from train.zero.engine import BlockOptimizer, WeightDecay
from train.zero.loading import ShardLoader


class Trainer:
    """Every rank makes one, and calls the same methods in the same order.

    `train` runs a whole job in its run folder. `step` takes one optimizer step, and writes nothing.
    """

    def __init__(
        self,
        job: TrainJob,
        world: World,
        data: TokenizedData,
        eval_data: TokenizedData | None = None,
        loader: ShardLoader | None = None,
    ) -> None:
        avoid_fragmentation(world)
        self.job, self.world = job, world
        self.settings = settings = job.settings
        if world.is_main:
            note(data.description("Data"))
            if eval_data is not None:
                note(eval_data.description("Held-out data"))
        # A run that has taken a step keeps what its defaults came to. Only rank 0 need see its record.
        stored = world.broadcast_json(asdict(job.began) if world.is_main and job.began else None)
        began = RunInfo(**stored) if stored else None

        size = BatchSize.for_training(settings, data)
        if began and began.batch_size and began.packed_len:
            size = BatchSize(began.batch_size, began.packed_len)
        passes = Passes.of(settings, world, data, size)
        request = LoadRequest.of(job, [data] if eval_data is None else [data, eval_data])
        with world.sync_errors():
            batches_of = batches_for(job, request.data, settings.seed)
        zero = replace(
            request.zero, accumulates=passes.accumulates, max_grad_norm=settings.optimizer.max_grad_norm
        )
        loaded = load_partitioned(replace(request, zero=zero, trainable=settings.trainable), world, loader)
        batching = Batching.choose(settings, loaded.partitions, data, size)
        loaded = loaded.with_token_rows(
            began.token_rows if began else _untrained_rows(loaded, batching, data)
        )
        self.partitions, self.model = loaded.partitions, loaded.partitions.model
        self._zero_config = loaded.zero_config

        sampler = batching.sampler(data, size, settings.seed)
        self.schedule = Schedule.of(settings.schedule, sampler.steps_per_epoch)
        self.optimizer = _optimizer(settings, loaded, self.schedule.total_steps, began)
        if batching.shares_up_to:
            cost = partial(slowdown, settings, self.partitions, self.optimizer.plan, passes)
            batching = batching.widened(sampler, cost)
            sampler = batching.sampler(data, size, settings.seed)
        passes_at = partial(batching.passes, data, size)
        spending = spend_memory(settings, self.partitions, self.optimizer.plan, passes_at, sampler.step(0))
        if spending.scale > 1:
            batching = replace(batching, scale=spending.scale)
            sampler = batching.sampler(data, size, settings.seed)
        self.batches = batches_of(sampler, self.schedule.total_steps)
        self._held_out = None
        if eval_data is not None:
            self._held_out = batches_of(*_held_out_steps(settings, batching, eval_data), held_out=True)

        count = len(sampler.step(0).micro_batches)
        self.info = self._describe(size, passes_at(spending.scale).rows, count, batching.packing, spending)
        if began:
            self.info = replace(self.info, began_in_version=began.began_in_version)
        if world.is_main:
            print_opening(job, self.info, self.optimizer, self.batches, count, spending.scale > 1)
        self.global_step = 0  # the number, from 1, of the step under way or last taken
        self._stopping = False
        self._timed_from = time.perf_counter()

    def step(self, batch: Step | None = None, interrupted: Callable[[], bool] = lambda: False) -> StepMetrics:
        """Take the next optimizer step, on the sampler's batch unless one is given."""
        index, world, objective = self.global_step, self.world, self.batches.objective
        gathered_before, engine = self.partitions.link.gathered_bytes, self.optimizer.engine_for(index)
        batch, lr = batch or self.batches.step(index, engine), self.schedule.lr(index)
        self.global_step += 1
        if self.settings.trainable.lora_dropout:
            torch.manual_seed(hash((self.settings.seed, index, world.process_rank)) % 2**63)
        normalizer = objective.normalizer(batch)
        # ZeRO-3 averages the gradients over the ranks, and we want the mean over all their terms.
        scale, last = world.world_size / normalizer, len(batch.micro_batches) - 1
        # With one GPU to a rank, autograd's own thread gains nothing, and costs a short step 10%.
        with torch.autograd.set_multithreading_enabled(False):
            sums = [
                engine.forward_backward(micro_batch, self.batches.terms, scale, ends_step=i == last)
                for i, micro_batch in enumerate(batch.micro_batches)
            ]
        self.batches.prepare(index + 1)
        # The step's one host sync: the loss and any rank's request to stop travel with the gradient norm.
        own = summed(sums)
        grad_norm, (stops, *totals) = engine.update(lr, interrupted(), *own.values())
        means = {name: total / normalizer for name, total in zip(own, totals, strict=True)}
        self._stopping = stops > 0
        # The GPU is still updating the weights, so a step is timed from the end of the one before.
        began, self._timed_from = self._timed_from, time.perf_counter()
        speed = batch.token_count / (self._timed_from - began)
        gathered = self.partitions.link.gathered_bytes - gathered_before
        loss, peak = means.pop("loss"), peak_memory_bytes(world)
        details = objective.logged(means, batch)
        return StepMetrics(
            self.global_step, loss, lr, grad_norm, speed, peak, gathered, batch.sample, details=details
        )

    def train(self, interrupted: Callable[[], bool] = lambda: False) -> Path | None:
        """Train until the run is done or a rank is `interrupted`, and save. Returns its folder if it is done."""
        total, failure = self.schedule.total_steps, None
        with ExitStack() as stack:
            run = RunWriter(self.job, self.info, self.optimizer, stack)
            # Before a checkpoint is loaded, while the model is as the run starts.
            data_sets = [self.batches, self._held_out] if self._held_out else [self.batches]
            if not keep_reference(self.partitions, self._zero_config, data_sets, run.folder, interrupted):
                return None
            self.global_step = run.begin()
            try:
                self._loop(run, interrupted)
            except RewardError as error:  # Every rank has it, between two steps.
                failure = error
                if self.global_step:
                    self._check_last_update(run)
                    run.save_checkpoint(self.global_step)
            run.finish(self.global_step)
        if failure:
            self.world.barrier()  # A rank that ended now would end rank 0 while it writes.
            raise RewardError(f"{failure} {saved_after_failure(run, self.global_step)}") from failure
        if self.world.is_main:
            print_closing(run, self.global_step, total, self._is_done(run))
        return run.folder.path if self._is_done(run) else None

    def close(self) -> None:
        """Free the gradients and the optimizer state."""
        self.optimizer.close()

    def _loop(self, run: RunWriter, interrupted: Callable[[], bool]) -> None:
        self._stopping, just_saved = False, True
        self._evaluate_if_due(run, interrupted)  # before the first step, or one that a stop cut short
        run.logger.start()
        self._timed_from = time.perf_counter()
        while not (self._is_done(run) or self._stopping):
            metrics = self.step(interrupted=interrupted)
            step = metrics.step
            if not all(map(math.isfinite, (metrics.loss, metrics.grad_norm, *metrics.details.values()))):
                finding = f"The loss or its gradient is not finite at step {step} (loss {metrics.loss:.4g})"
                run.fail_diverged(finding, step - 1)
            run.logger.step(metrics)
            # An old checkpoint is deleted only once a step has shown that the newest one is good.
            if just_saved:
                run.prune_checkpoints()
            self._evaluate_if_due(run, interrupted)
            if ending := self._is_done(run) or self._stopping:
                self._check_last_update(run)
            if just_saved := ending or run.is_best(step) or _is_due(step, self.settings.output.save_every):
                run.save_checkpoint(step)
                self._timed_from = time.perf_counter()

    def _is_done(self, run: RunWriter) -> bool:
        ended = self.global_step == self.schedule.total_steps or run.out_of_patience
        return ended and not self._owes_evaluation(run)

    def _owes_evaluation(self, run: RunWriter) -> bool:
        step = self.global_step
        due = step in (0, self.schedule.total_steps) or _is_due(step, self.settings.held_out.eval_every)
        return due and self._held_out is not None and not run.has_evaluated(step)

    def _evaluate_if_due(self, run: RunWriter, interrupted: Callable[[], bool]) -> None:
        step = self.global_step
        if self._held_out is None or not self._owes_evaluation(run) or self._stopping:
            return
        engine = self.optimizer.engine_for(max(step - 1, 0))
        with self.model.without_eight_bit():
            evaluation = evaluate(
                engine, self._held_out, TrainerState(step, self.schedule.total_steps), interrupted
            )
        if evaluation:
            if not math.isfinite(evaluation.loss):
                run.fail_diverged(f"The held-out loss is not finite after step {step}", step)
            run.log_evaluation(step, evaluation)
        # A run stops where it was interrupted, so that resuming makes up the evaluation.
        self._stopping, self._timed_from = evaluation is None, time.perf_counter()

    def _check_last_update(self, run: RunWriter) -> None:
        """No later step will show whether the weights that are about to be saved still work."""
        index = self.global_step - 1
        batch = self.batches.sampler.step(index).micro_batches[0]
        with self.optimizer.engine_for(index).evaluating() as forward:
            (total,) = self.world.sum(forward(batch).sum())
        if not math.isfinite(total):
            run.fail_diverged(f"The loss is not finite after step {self.global_step}", self.global_step)

    def _describe(
        self, size: BatchSize, rows: int, passes: int, packing: bool, spending: Spending
    ) -> RunInfo:
        """For the run's record. A step has `passes` micro-batches of `rows` rows."""
        manifest, limit = self.job.folder.manifest, self.settings.held_out.eval_sequences or "all"
        savings, partitions = spending.savings, self.partitions
        kept = {name for name, parameter in partitions.parameters.items() if parameter in partitions.kept}
        gathers = self.world.world_size > 1 or self.settings.ranks.offload
        if gathers and partitions.shard_size == 1 and not self.settings.ranks.offload:
            kept |= {layer.packed_name for layer in manifest.layers}
        left_out, taken = self.job.overlap if self._held_out else (0, 0)
        return RunInfo(
            began_in_version=RUN_FORMAT_VERSIONS[-1],
            as_in_version_1=self.job.dataset.as_in_version_1,
            model_id=manifest.model_id,
            data_fingerprint=self.batches.sampler.data.fingerprint,
            encoder_version=ENCODER_VERSION,
            world_size=self.world.world_size,
            total_steps=self.schedule.total_steps,
            warmup_steps=self.schedule.warmup_steps,
            batch_size=size.rows,
            packed_len=size.packed_len,
            switch_every=self.optimizer.plan.switch_every,
            layers_per_block=self.optimizer.plan.layers_per_block,
            token_rows=self.partitions.token_rows,
            micro_batch_size=rows,
            packing=packing,
            dtype=str(self.model.options.dtype).removeprefix("torch."),
            recomputed_layers=savings.recomputed,
            tiled=savings.tiled,
            offloaded_layers=savings.offloaded,
            kept_gathered_layers=spending.kept.layers * gathers,
            gathered_bytes_per_step=gathered_bytes(manifest, kept if gathers else (), passes)[0],
            paths=self.model.paths.as_json(),
            eval_fingerprint=f"{self._held_out.sampler.data.fingerprint}/{limit}" if self._held_out else None,
            held_out_overlap=left_out,
            held_out_taken=taken,
        )


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _untrained_rows(
    loaded: PartitionedModel, batching: Batching, data: TokenizedData
) -> dict[str, list[int]]:
    labels = data.supervised_token_ids() if batching.world.is_main else []
    loaded.partitions.model.set_tiling(True)  # The sample may hold a very long example.
    return untrained_token_rows(
        loaded, labels, data.ids_among, batching.sample(data, 8).step(0).micro_batches
    )


def _optimizer(
    settings: TrainSettings, loaded: PartitionedModel, steps: int, began: RunInfo | None
) -> BlockOptimizer:
    """The model must be as the run starts."""
    chosen, decay = settings.optimizer, None
    if began and began.switch_every:
        chosen = replace(chosen, switch_every=began.switch_every, layers_per_block=began.layers_per_block)
    plan = loaded.trainable.plan(chosen, settings.seed, steps)
    if chosen.weight_decay:
        adapters = [name for name in loaded.trainable.names if name.endswith((".lora", ".rows"))]
        anchored = [] if began and began.began_in_version < 2 else adapters
        decay = WeightDecay(chosen.weight_decay, loaded.partitions, anchored)
    return BlockOptimizer(
        loaded.partitions, loaded.zero_config, plan, decay, row_lr_scales(loaded.partitions)
    )


def _held_out_steps(settings: TrainSettings, batching: Batching, data: TokenizedData) -> tuple[Sampler, int]:
    if limit := settings.held_out.eval_sequences:
        return batching.sample(data, limit), 1
    sampler = batching.in_order(data)
    return sampler, sampler.steps_per_epoch
