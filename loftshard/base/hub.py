"""The Hugging Face hub: what a repository's id looks like, and why a download failed."""

import errno
import os
from collections.abc import Iterator

from loftshard.base.errors import first_line

_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


def is_hub_id(name: str) -> bool:
    """Whether a name has the form OWNER/NAME. It may be a local path as well."""
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return "/" in name


def why_download_failed(error: BaseException, repository: str, url_prefix: str = "") -> str | None:
    """The cause and its remedy, to follow a colon. None if the error is not one of a download."""
    from huggingface_hub import constants, errors

    for cause in _causes(error):
        if isinstance(cause, errors.GatedRepoError):
            page = f"{constants.ENDPOINT}/{url_prefix}{repository}"
            return f"it is gated. Accept its terms at {page}, then {_LOG_IN}."
        if isinstance(cause, errors.RevisionNotFoundError):
            return "it has no such revision. Check the branch, tag or commit."
        if isinstance(cause, errors.RepositoryNotFoundError):
            return f"it was not found on the Hugging Face hub. Check the name; if it is private, {_LOG_IN}."
        if isinstance(cause, errors.HFValidationError):
            return "that is not a valid Hugging Face id. Check the name."
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return "it is not in the cache, and HF_HUB_OFFLINE is set. Unset that, and run again."
        if isinstance(cause, errors.HfHubHTTPError):
            return _refusal(cause.response.status_code, cause.server_message)
        if fault := _disk_fault(cause):
            return (
                f"the cache {constants.HF_HUB_CACHE} cannot be written ({fault}). Set HF_HUB_CACHE to a "
                "writable folder with enough free disk space, or free some, and run again."
            )
        # By name, since the hub's HTTP library changes with its version.
        if isinstance(cause, ConnectionError | TimeoutError) or any(
            kind.__name__ == "TransportError" for kind in type(cause).__mro__
        ):
            return (
                f"the connection to {constants.ENDPOINT} failed ({first_line(cause)}). Check the network and any "
                "proxy, and run again: finished files are kept."
            )
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _refusal(status: int, message: str | None) -> str:
    answer = f"(HTTP {status}: {message})" if message else f"(HTTP {status})"
    if status in (401, 403):
        return f"the hub refused access {answer}. With a token that may read it, {_LOG_IN}."
    if status == 429:
        return f"the hub's rate limit was reached {answer}. Wait, or {_LOG_IN} for a higher limit."
    if status >= 500:
        return f"the hub has a fault of its own {answer}. Try again later."
    return f"the hub refused the request {answer}. Check the name and the revision."


def _disk_fault(error: BaseException) -> str | None:
    """Xet, which downloads large files, gives the system's error only as text."""
    for number in _DISK_FAULTS:
        if getattr(error, "errno", None) == number or f"(os error {number})" in str(error):
            return os.strerror(number)
    return None
