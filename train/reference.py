"""An objective's reference: its scores of each example under the model as the run starts, computed once and kept.

That model is the shards with their init, or with the weights of --init-from. Turning the adapter off would give
bare Q, which is neither. An example is scored in the micro-batch and the precision in which the run first meets it,
so that rounding cancels and DPO's first loss is ln 2.

`RUN/reference.safetensors` has each data set's `Batches.reference`, with NaN for the examples that no step has
needed yet. Only rank 0 touches it, and it does not depend on the world size.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from loftshard.base.console import Progress, note, quoted, warn
from loftshard.base.errors import FormatError, UserError
from loftshard.format.checksummed import CHECKSUM, open_checksummed, writing_checksummed
from loftshard.format.safetensors_io import TensorEntry
from loftshard.run.adapter import run_metadata
from train.batching import Batches
from train.run.folder import RunFolder
from train.zero.engine import Engine
from train.zero.partitions import Partitions

REFERENCE_NAME = "reference.safetensors"
_SAVE_SECONDS = 120


def unscored_steps(batches: Batches) -> list[int]:
    reference, mix = batches.reference, batches.sampler.data.mix
    with_new_examples = batches.sampler.steps_per_epoch * (mix.turns if mix else 1)
    steps = range(min(batches.steps, with_new_examples) if reference.size else 0)
    return [step for step in steps if np.isnan(reference[_examples(batches, step)]).any()]


def score_step(forward: Any, partitions: Partitions, batches: Batches, step: int) -> None:
    """Fill in the reference of one step's examples, on every rank, from the weights as they now are."""
    world, examples, reference = partitions.world, _examples(batches, step), batches.reference
    found = torch.zeros(len(examples), reference.shape[1], device=world.device)
    with partitions.model.without_eight_bit() if batches.held_out else nullcontext():
        for batch in batches.sampler.step(step).micro_batches:
            places = torch.from_numpy(np.searchsorted(examples, batch.examples))
            found[places] = batches.objective.scores(forward(batch), batch)
    if world.world_size > 1:
        torch.distributed.all_reduce(found)
    scores, known = found.cpu().numpy(), reference[examples]
    if not np.isfinite(scores).all():
        raise UserError(
            "The starting model's log-probabilities are not finite, so it cannot be the reference. "
            "Try --compute fp32, or start from a run that has not diverged."
        )
    reference[examples] = np.where(np.isnan(known), scores, known)


def compute_reference(
    partitions: Partitions,
    zero_config: dict[str, Any],
    data_sets: Sequence[Batches],
    interrupted: Callable[[], bool] = lambda: False,
    save: Callable[[], object] = lambda: None,
) -> bool:
    """Score the examples that lack a reference. Returns False if any rank was interrupted. No engine may be running."""
    world, work = (
        partitions.world,
        [(batches, step) for batches in data_sets for step in unscored_steps(batches)],
    )
    if not work:
        return True
    if world.is_main:
        count = sum(len(_examples(batches, step)) for batches, step in work)
        note(
            f"Computing the reference's log-probabilities of {count:,} pair(s), with the model as the run starts."
        )
    with ExitStack() as stack:
        engine = stack.enter_context(closing(Engine(partitions, zero_config)))
        forward = stack.enter_context(engine.evaluating())
        progress = stack.enter_context(Progress("Reference", len(work), "step", shown=world.is_main))
        saved_at, stops = time.monotonic(), 0.0
        for batches, step in progress.track(work):
            score_step(forward, partitions, batches, step)
            stops, is_due = world.sum(interrupted(), time.monotonic() - saved_at > _SAVE_SECONDS)
            if stops:
                break
            if is_due:
                save()
                saved_at = time.monotonic()
    save()
    return not stops


def keep_reference(
    partitions: Partitions,
    zero_config: dict[str, Any],
    data_sets: Sequence[Batches],
    out: RunFolder,
    interrupted: Callable[[], bool],
) -> bool:
    """Load the run's reference, and compute and save what it lacks. The model must be as the run starts."""
    if not any(each.reference.size for each in data_sets):
        return True
    partitions.restart_dropout()  # or the first step's model would not be the reference
    world, path, metadata = partitions.world, out.path / REFERENCE_NAME, {}
    with world.sync_errors():
        if world.is_main:
            metadata = run_metadata(partitions.folder.manifest.model_id, 0) | _origin(partitions, out)
            # An attempt that took no step does not bind the next one, which may start from another model.
            _load(path, data_sets, {} if out.has_work() else metadata)
    for batches in data_sets:
        shared = torch.from_numpy(batches.reference).to(world.device)
        world.broadcast(shared, 0)
        batches.reference[:] = shared.cpu().numpy()

    def save() -> None:
        with world.sync_errors():
            if world.is_main:
                entries = [TensorEntry(_name(p), "F32", p.reference.shape) for p in data_sets]
                with writing_checksummed(path, entries, metadata) as write:
                    for batches in data_sets:
                        write(torch.from_numpy(batches.reference))

    done = compute_reference(partitions, zero_config, data_sets, interrupted, save)
    if not done and world.is_main:
        note(
            f"Stopped and saved in the reference pass. Continue with: train --resume --out {quoted(out.path)}"
        )
    return done


def _name(batches: Batches) -> str:
    return f"{'held_out' if batches.held_out else 'train'}/{batches.sampler.data.fingerprint}"


def _examples(batches: Batches, step: int) -> np.ndarray:
    return np.sort(np.concatenate(batches.sampler.rows(step)))


def _origin(partitions: Partitions, out: RunFolder) -> dict[str, str]:
    """What decides the reference, besides the shards and the data."""
    checksum = b""
    if weights := out.find_weights(0):
        with weights.open("rb") as file:
            file.seek(-CHECKSUM.size_bytes, 2)
            checksum = file.read()
    options = partitions.model.options
    return {"start": checksum.hex(), "compute": options.eight_bit or str(options.dtype)}


def _load(path: Path, data_sets: Sequence[Batches], required_metadata: dict[str, str]) -> None:
    if not path.is_file():
        return
    try:
        file = open_checksummed(path, "It is computed again, from the weights that the run started with.")
    except FormatError as error:
        warn(str(error))
        return
    for batches in data_sets if required_metadata.items() <= file.metadata.items() else ():
        if _name(batches) in file.entries:
            batches.reference[:] = file.read(_name(batches)).numpy()
