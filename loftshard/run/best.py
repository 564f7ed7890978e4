"""A run's best step: the one with the lowest held-out loss.

It is read off `eval.jsonl`, which a resumed run cuts back to its checkpoint, so there is no other state to keep.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from loftshard.run.info import recorded

EVAL_NAME = "eval.jsonl"


def held_out_losses(run: Path) -> dict[int, float]:
    """By step. Those from before a resumed run changed its held-out data cannot be compared, and are left out."""
    first, losses = recorded(run).get("first_compared_step") or 0, {}
    for line in (run / EVAL_NAME).read_bytes().splitlines() if (run / EVAL_NAME).is_file() else ():
        with suppress(ValueError, KeyError, TypeError, RecursionError):  # a line that a kill cut short
            row = json.loads(line)
            losses[int(row["step"])] = float(row["loss"])
    return {step: loss for step, loss in losses.items() if step >= first}


def best_step(losses: Mapping[int, float]) -> int | None:
    """The earliest of equals. Step 0 is no candidate: nothing was trained by then."""
    return min((step for step in sorted(losses) if step), key=losses.__getitem__, default=None)


def evaluations_since_best(losses: Mapping[int, float]) -> int:
    best = best_step(losses)
    return sum(step > best for step in losses) if best else 0
