"""A run's held-out data, which is read again from its files: whether it is still the same, and still held out."""

import os
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from loftshard.base.console import note
from loftshard.base.distributed import is_main_process
from loftshard.base.errors import UserError
from loftshard.data.settings import DataSettings
from loftshard.run.folder import Run
from loftshard.run.record import SETTINGS_NAME

if TYPE_CHECKING:
    from loftshard.data.sources import Sources

_STRAY_COPIES = 0.02  # of the held-out records. Two large data sets often share a few.


def held_out_sources(run: Run | None) -> "Sources":
    if run and run.record and (held_out := run.record.sources()[1:]):
        return held_out[0]
    if run:
        run.find_weights(0)  # It refuses what is no run.
    because = f": {run} has no held-out data" if run else ""
    raise UserError(f"`train eval` needs --data FILE, the data to evaluate on{because}.")


def check_held_out_is_unchanged(run: Run, shards: Path, trust_remote_code: bool) -> None:
    """A split of other records would hold some that were trained on."""
    from loftshard.data.tokenize.encode import ENCODER_VERSION

    assert run.record
    info, sources = run.record.info, held_out_sources(run)
    as_trained = replace(run.as_trained(run.record.dataset), trust_remote_code=trust_remote_code)
    fingerprint = sources.tokenize(shards, as_trained).fingerprint
    if (info.eval_fingerprint or fingerprint).startswith(fingerprint):  # The first release kept none.
        return
    problem = f"{', '.join(sources.names)} does not give the held-out tokens that {run} was evaluated on."
    if info.encoder_version < ENCODER_VERSION:
        problem += " Either it has changed, or this release labels it differently."
        # Even so, a whole file is the one that the run held out, and an untouched file splits as it did.
        if not run.record.inputs.eval_split or _are_older(sources, run.path / SETTINGS_NAME):
            if is_main_process():
                note(problem)
            return
    raise UserError(f"{problem} Restore the data as it was, or give --data FILE to score that.")


def _are_older(sources: "Sources", record: Path) -> bool:
    return all(
        os.path.isfile(name) and os.path.getmtime(name) <= record.stat().st_mtime for name in sources.names
    )


def check_not_trained_on(first: Run, held_out: "Sources", settings: DataSettings) -> None:
    """For a later stage. Records that an earlier one has learned would score too well, and best before any step."""
    from loftshard.data.split import count_copies

    for stage in _stages(first):
        assert stage.record
        sides = ((held_out, settings), (stage.record.sources()[0], stage.record.dataset))
        try:
            seen, total = count_copies(*(chain(*each.records(read, lambda _: None)) for each, read in sides))
        except UserError:  # That stage's data is gone. Any fault in the new one's is refused later.
            continue
        if seen > _STRAY_COPIES * total:
            raise UserError(
                f"{stage} was trained on {seen:,} of the {total:,} records that this run would hold out. Hold out "
                "others: give --eval-data new records, or repeat that run's own --eval-split and --seed on its data. "
                "Or train with no held-out data."
            )


def _stages(last: Run) -> list[Run]:
    """The run and those that it started from, as far as their records are still there."""
    stages: dict[str, Run] = {}
    run = last
    with suppress(UserError, OSError):
        while run.record and stages.setdefault(os.path.realpath(run.path), run) is run:
            run = Run(run.record.inputs.init_from or run.path)
    return list(stages.values())
