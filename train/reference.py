"""DPO's reference: each answer's log-probability under the model as the run starts, computed once and kept.

That model is the shards with their init, or with the weights of --init-from. Turning the adapter off would give
bare Q, which is neither. A pair is scored in the micro-batch and the precision in which the run first meets it,
so that rounding cancels and the first loss is ln 2.

`RUN/reference.safetensors` has a float32 [pairs, 2] for each data set, with NaN for the pairs that no step has
needed yet. Only rank 0 touches it, and it does not depend on the world size.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prep.console import Progress, note, quoted, warn
from prep.errors import FormatError, UserError
from prep.format.safetensors_io import TensorEntry
from train.data.sampler import Sampler
from train.objectives.dpo import DPO, answer_logprobs
from train.run.adapter import find_weights, run_metadata
from train.run.checksummed import CHECKSUM, open_checksummed, writing_checksummed
from train.run.folder import RunFolder, starting_point
from train.settings import TrainSettings
from train.zero.engine import Engine
from train.zero.partitions import Partitions

REFERENCE_NAME = "reference.safetensors"
_SAVE_SECONDS = 120


@dataclass(frozen=True)
class Pairs:
    """The pairs in the sampler's first `steps` steps, and the objective that needs their reference."""

    objective: DPO
    sampler: Sampler
    steps: int
    held_out: bool = False

    @property
    def name(self) -> str:
        return f"{'held_out' if self.held_out else 'train'}/{self.sampler.data.fingerprint}"

    def examples(self, step: int) -> np.ndarray:
        return np.sort(np.concatenate(self.sampler.rows(step)))

    def unscored_steps(self) -> list[int]:
        steps = range(min(self.steps, self.sampler.steps_per_epoch))
        return [step for step in steps if np.isnan(self.objective.reference[self.examples(step)]).any()]


def score_step(forward: Any, partitions: Partitions, pairs: Pairs, step: int) -> None:
    """Fill in the reference of one step's pairs, on every rank, from the weights as they now are."""
    world, examples, reference = partitions.world, pairs.examples(step), pairs.objective.reference
    found = torch.zeros(len(examples), 2, device=world.device)
    with partitions.model.without_fp8() if pairs.held_out else nullcontext():
        for batch in pairs.sampler.step(step).micro_batches:
            places = torch.from_numpy(np.searchsorted(examples, batch.examples))
            found[places] = answer_logprobs(forward(batch), batch)
    if world.world_size > 1:
        torch.distributed.all_reduce(found)
    scores, known = found.cpu().numpy(), reference[examples]
    if not np.isfinite(scores).all():
        raise UserError(
            "The starting model's log-probabilities are not finite, so it cannot be DPO's reference. "
            "Try --compute fp32, or start from a run that has not diverged."
        )
    reference[examples] = np.where(np.isnan(known), scores, known)


def compute_reference(
    partitions: Partitions,
    zero_config: dict[str, Any],
    data_sets: Sequence[Pairs],
    interrupted: Callable[[], bool] = lambda: False,
    save: Callable[[], object] = lambda: None,
) -> bool:
    """Score the pairs that lack a reference. Returns False if any rank was interrupted. No engine may be running."""
    world, work = partitions.world, [(pairs, step) for pairs in data_sets for step in pairs.unscored_steps()]
    if not work:
        return True
    if world.is_main:
        count = sum(len(pairs.examples(step)) for pairs, step in work)
        note(
            f"Computing the reference's log-probabilities of {count:,} pair(s), with the model as the run starts."
        )
    with ExitStack() as stack:
        engine = stack.enter_context(closing(Engine(partitions, zero_config)))
        forward = stack.enter_context(engine.evaluating())
        progress = stack.enter_context(Progress("Reference", len(work), "step", shown=world.is_main))
        saved_at, stops = time.monotonic(), 0.0
        for pairs, step in progress.track(work):
            score_step(forward, partitions, pairs, step)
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
    data_sets: Sequence[Pairs],
    settings: TrainSettings,
    interrupted: Callable[[], bool],
) -> bool:
    """Load the run's reference, and compute and save what it lacks. The model must be as the run starts."""
    assert settings.out
    partitions.restart_dropout()  # or the first step's model would not be the reference
    world, path, metadata = partitions.world, settings.out / REFERENCE_NAME, {}
    with world.sync_errors():
        if world.is_main:
            metadata = run_metadata(partitions.folder.manifest.model_id, 0) | _origin(partitions, settings)
            # An attempt that took no step does not bind the next one, which may start from another model.
            _load(path, data_sets, {} if RunFolder(settings.out).has_work() else metadata)
    for pairs in data_sets:
        shared = torch.from_numpy(pairs.objective.reference).to(world.device)
        world.broadcast(shared, 0)
        pairs.objective.reference[:] = shared.cpu().numpy()

    def save() -> None:
        with world.sync_errors():
            if world.is_main:
                entries = [TensorEntry(p.name, "F32", p.objective.reference.shape) for p in data_sets]
                with writing_checksummed(path, entries, metadata) as write:
                    for pairs in data_sets:
                        write(torch.from_numpy(pairs.objective.reference))

    done = compute_reference(partitions, zero_config, data_sets, interrupted, save)
    if not done and world.is_main:
        note(
            f"Stopped and saved in the reference pass. Continue with: train --resume --out {quoted(settings.out)}"
        )
    return done


def _origin(partitions: Partitions, settings: TrainSettings) -> dict[str, str]:
    """What decides the reference, besides the shards and the data."""
    run, step = starting_point(settings)
    checksum = b""
    if weights := run and find_weights(run, step):
        with weights.open("rb") as file:
            file.seek(-CHECKSUM.size_bytes, 2)
            checksum = file.read()
    options = partitions.model.options
    return {"start": checksum.hex(), "compute": "fp8" if options.fp8 else str(options.dtype)}


def _load(path: Path, data_sets: Sequence[Pairs], required_metadata: dict[str, str]) -> None:
    if not path.is_file():
        return
    try:
        file = open_checksummed(path, "It is computed again, from the weights that the run started with.")
    except FormatError as error:
        warn(str(error))
        return
    for pairs in data_sets if required_metadata.items() <= file.metadata.items() else ():
        if pairs.name in file.entries:
            pairs.objective.reference[:] = file.read(pairs.name).numpy()
