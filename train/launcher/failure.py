"""Why a rank ended, in words for the user."""

import signal
import traceback
from dataclasses import dataclass

from prep.distributed import PeerError
from prep.errors import UserError

MEMORY_REMEDY = (
    "These help: --recompute all, a smaller --micro-batch-size or --seq-len, --offload, --optimizer badam, "
    "or more ranks (`prep pack --world-size N`). `prep plan` says what fits."
)


class Interrupted(BaseException):
    """A signal came while there was nothing to save."""


@dataclass(frozen=True)
class Failure:
    """One rank's end. When one rank fails the others soon do too, and the lowest `weight` is the cause."""

    weight: int
    message: str


def failure_from_exception(error: Exception, process_rank: int) -> Failure:
    if isinstance(error, PeerError):
        return Failure(3, str(error))
    if isinstance(error, UserError):
        return Failure(1, str(error))
    text = str(error).lower()
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return Failure(1, f"Rank {process_rank} ran out of memory. {MEMORY_REMEDY}")
    if any(
        sign in text
        for sign in ("connection closed", "connection reset", "broken pipe", "remote process exited")
    ):
        return Failure(
            4, f"Rank {process_rank} lost its connection to another rank, which has probably died."
        )
    return Failure(2, f"Rank {process_rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")


def failure_from_exit(code: int, process_rank: int, log: str) -> Failure:
    """For a rank that left no word of its own."""
    if code == -signal.SIGKILL:
        return Failure(
            0,
            f"Rank {process_rank} was killed (SIGKILL). Continue with --resume. "
            f"If nobody killed it, the machine ran out of memory. {MEMORY_REMEDY}",
        )
    how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    last_lines = "".join(f"\n{line}" for line in log.splitlines()[-20:])
    # A collective library aborts when a peer fails, so an abort yields to another rank's own account.
    return Failure(3 if code == -signal.SIGABRT else 0, f"Rank {process_rank} {how}.{last_lines}")
