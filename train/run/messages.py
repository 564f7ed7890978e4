"""What `train` says as a run starts, and as it ends."""

from loftshard.base.console import note, quoted, size_text, warn
from loftshard.format.layout import round_up
from loftshard.run.logs import evaluations_since_best
from loftshard.run.record import RunInfo
from train.batching import Batches
from train.job import TrainJob
from train.run.writer import RunWriter
from train.untrained_tokens import token_names
from train.zero.config import gathered_bytes
from train.zero.engine import BlockOptimizer


def print_opening(
    job: TrainJob, info: RunInfo, optimizer: BlockOptimizer, batches: Batches, passes: int, enlarged: bool
) -> None:
    """`passes` is the number of micro-batches in a step. They are `enlarged` if the link is slow."""
    partitions, plan, sampler = optimizer.partitions, optimizer.plan, batches.sampler
    manifest, settings, held_out = partitions.folder.manifest, job.settings, job.settings.held_out
    trainable = sum(map(partitions.elements, {*plan.names}))
    in_16_bits = gathered_bytes(manifest, passes=passes)[1]
    tiled = ", with tiling" if info.tiled else ""
    offloaded = (
        f"The inputs of {info.offloaded_layers} wait in host memory. " if info.offloaded_layers else ""
    )
    kept = f"{info.kept_gathered_layers} layers stay gathered. " if info.kept_gathered_layers else ""
    fetches = info.world_size > 1 or settings.ranks.offload
    gathers = "A step all-gathers" if fetches else "On several ranks, a step would all-gather"
    note(
        f"{info.total_steps:,} steps ({sampler.steps_per_epoch:,} per epoch) on {info.world_size} "
        f"{partitions.world.device.type} rank(s) in {info.dtype}, with {trainable:,} trainable parameters.\n"
        f"Activation checkpointing on {info.recomputed_layers} of {len(manifest.layers)} layers{tiled}. {offloaded}"
        f"{kept}{gathers} {size_text(info.gathered_bytes_per_step)} of layer weights, "
        f"{info.gathered_bytes_per_step / in_16_bits:.2f}× as much as in 16 bits."
    )
    if partitions.shard_size == 1 < info.world_size:
        note("Each rank holds all the frozen weights, so only the adapter's traffic crosses between ranks.")
    elif partitions.shard_size < info.world_size:
        note(
            f"The frozen weights are partitioned over each {partitions.shard_size} neighbouring ranks. "
            "Only the adapter's traffic crosses between those groups."
        )
    if enlarged:
        note(
            f"Gathering is slow beside this GPU, so a micro-batch has up to {info.micro_batch_size} sequences, "
            f"and a step {passes} of those."
        )
    note(partitions.model.paths.text())
    if job.run and job.run is not job.out:
        note(f"Starting from the weights of {job.run} at its step {job.run.step_number(job.step)}.")
    data, steps = sampler.data, sampler.steps_per_epoch
    examples = data.counts.examples / steps
    note(
        batches.objective.description(examples)
        or f"A step has about {examples:,.0f} example(s) and {data.counts.tokens / steps:,.0f} tokens."
    )
    if info.token_rows:
        note(
            "The base model has not learned some tokens that the data needs, so their rows of the embedding or head "
            f"are trained too: {token_names(partitions)}."
        )
    if info.held_out_overlap:
        note(
            f"{info.held_out_overlap:,} record(s) of --eval-data are left out, since --data has them or their prompts."
        )
    if info.held_out_taken:
        note(
            f"--data has every record of --eval-data, so {info.held_out_taken:,} of them are held out, not trained on."
        )
    # A tiny data set's default is small on purpose.
    if info.batch_size and not data.counts.prompts and (settings.batch_size or steps > 100):
        _warn_of_idle_ranks(info.batch_size, info.world_size)
    # The first evaluation of trained weights is a best, and the last step ends the run anyway.
    if held_out.patience and (held_out.patience + 1) * held_out.eval_every >= info.total_steps:
        warn(
            f"--patience {held_out.patience} cannot stop a run of {info.total_steps:,} steps early, with an evaluation "
            f"every {held_out.eval_every:,}. Lower --eval-every."
        )
    if plan.switch_every and info.total_steps <= plan.switch_every * (len(plan.blocks) - 1):
        warn(
            f"BAdam needs {plan.switch_every * len(plan.blocks):,} steps to visit its {len(plan.blocks)} blocks, "
            "so some will not be trained. Lower --switch-every, raise --layers-per-block, or train longer."
        )


def print_closing(run: RunWriter, done: int, total: int, has_ended: bool) -> None:
    """After `done` of the `total` steps: why the run has ended or stopped, its best step, and the next command."""
    losses, objective = run.held_out_losses, run.settings.objective
    figure, score = f"held-out {objective.headline}", objective.score_text
    out = quoted(run.folder.path)
    best = run.folder.best_checkpoint()
    verdict = ""
    if best in losses and best != done:
        last = f", against {score(losses[done])} at the last" if done in losses else ""
        verdict = f"The best step is {best}, with a {figure} of {score(losses[best])}{last}. "
    if not has_ended:
        note(f"Stopped and saved after step {done} of {total}. {verdict}Continue with: {_resuming(run)}")
        return
    if done < total:
        note(
            f"Stopped early, after step {done} of {total}: {evaluations_since_best(losses)} evaluation(s) in a "
            f"row have not {objective.improved} the {figure}. To go on, use --resume with a higher --patience."
        )
    if reason := run.folder.why_no_better():
        warn(reason)
        return
    note(
        f"Done. {verdict}Next: train export --run {out} --out DIR\n"
        "Add --format peft for a small adapter, or gguf or compressed-tensors for a 4-bit model."
    )


def saved_after_failure(run: RunWriter, done: int) -> str:
    saved = f"The run is saved after step {done}" if done else "No step was taken"
    return f"{saved}. Mend that, and continue with: {_resuming(run)}"


def _resuming(run: RunWriter) -> str:
    return f"train --resume --out {quoted(run.folder.path)}{run.settings.objective.flags_to_repeat}"


def _warn_of_idle_ranks(batch_size: int, world_size: int) -> None:
    full = round_up(batch_size, world_size)
    if batch_size != full:
        when = "" if batch_size < world_size else " for part of each step"
        warn(
            f"--batch-size {batch_size} counts the sequences of all ranks together, so it leaves "
            f"{full - batch_size} of the {world_size} idle{when}. Use a multiple of {world_size}, such as {full}."
        )
