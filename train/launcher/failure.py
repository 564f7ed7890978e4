"""Why a rank ended, in words for the user."""

import signal
import traceback
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from loftshard.base.distributed import PeerError
from loftshard.base.errors import UserError

MEMORY_REMEDY = (
    "These help: --recompute all, --tiling on and --offload-activations all for long sequences, a smaller "
    "--micro-batch-size or --seq-len, --offload, --optimizer badam, "
    "or more ranks (--world-size N). `prep plan` says what fits."
)


class Interrupted(BaseException):
    """A signal came while there was nothing to save."""


class Priority(IntEnum):
    """When one rank fails the others soon do too. The failure with the lowest value is reported as the cause."""

    DIED = 0
    USER_ERROR = 1
    EXCEPTION = 2
    PEER_FAILED = 3
    CONNECTION_LOST = 4


@dataclass(frozen=True)
class Failure:
    priority: Priority
    message: str


def failure_path(launch_folder: Path, process_rank: int) -> Path:
    return launch_folder / f"failure-{process_rank}.json"


def failure_from_exception(error: Exception, process_rank: int) -> Failure:
    if isinstance(error, PeerError):
        return Failure(Priority.PEER_FAILED, str(error))
    if isinstance(error, UserError):
        return Failure(Priority.USER_ERROR, str(error))
    text = str(error).lower()
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return Failure(Priority.USER_ERROR, f"Rank {process_rank} ran out of memory. {MEMORY_REMEDY}")
    if any(
        sign in text
        for sign in ("connection closed", "connection reset", "broken pipe", "remote process exited")
    ):
        return Failure(
            Priority.CONNECTION_LOST,
            f"Rank {process_rank} lost its connection to another rank, which has probably died.",
        )
    return Failure(
        Priority.EXCEPTION,
        f"Rank {process_rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}",
    )


def failure_from_exit(code: int, process_rank: int, log: str) -> Failure:
    """For a rank that wrote no failure report."""
    if code == -signal.SIGKILL:
        return Failure(
            Priority.DIED,
            f"Rank {process_rank} was killed (SIGKILL). Continue with --resume. "
            f"If nobody killed it, the machine ran out of memory. {MEMORY_REMEDY}",
        )
    how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    last_lines = "".join(f"\n{line}" for line in log.splitlines()[-20:])
    # NCCL and gloo abort when a peer fails, so another rank's own report explains more than an abort.
    priority = Priority.PEER_FAILED if code == -signal.SIGABRT else Priority.DIED
    return Failure(priority, f"Rank {process_rank} {how}.{last_lines}")
