"""The option that chooses among a run's weights. This module stays light, so that `--help` is quick."""

from pathlib import Path
from typing import Any, Literal

from loftshard.base.errors import UserError
from loftshard.base.options import Group, option

StepChoice = int | Literal["best", "last"] | None  # None is the best if there is one, or else the last.


def step_option(owner: str = "--run", **details: Any) -> Any:
    return option(
        None,
        f"The checkpoint of {owner} to use: a step's number, best for the lowest held-out loss, last, or 0 for "
        "the model as that run started. Default: best if the run has held-out losses, or else last.",
        group=Group.MODEL,
        metavar="N|best|last",
        **details,
    )


def check_step(step: StepChoice, run: Path | None, flag: str = "--step", owner: str = "--run") -> None:
    if step is not None and run is None:
        raise UserError(f"{flag} chooses one of a run's checkpoints. Add {owner} RUN, or leave {flag} out.")
