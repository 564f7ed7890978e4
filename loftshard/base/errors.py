"""Errors that the user can mend. The command line shows them as one message, with no traceback."""

import errno
import importlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class UserError(Exception):
    """Bad input or a bad environment. The message names the cause and the remedy."""


class FormatError(UserError):
    """A stored folder or file is missing, cut, damaged or not the one expected."""


_REMEDIES = {
    errno.ENOSPC: "Free some disk space, or write to another disk.",
    errno.EDQUOT: "Free some of your quota, or write to another disk.",
    errno.EFBIG: "Raise the limit on file size, or write to another disk.",
    errno.EMFILE: "Raise the limit on open files, with `ulimit -n`.",
    errno.EROFS: "Write to another disk.",
    errno.EACCES: "Change its permissions, or choose another path.",
    errno.EPERM: "Change its permissions, or choose another path.",
    errno.ENOTDIR: "A part of that path is a file: choose another path.",
    errno.EEXIST: "Move it away, or choose another path.",
    errno.EISDIR: "Give the path of a file.",
    errno.ENAMETOOLONG: "Choose a shorter path.",
    errno.ELOOP: "A symbolic link in that path leads back to itself: remove it.",
    errno.EIO: "Check the disk, or the network that it is on.",
}


@contextmanager
def explain_os_errors() -> Iterator[None]:
    """Turn a full disk, a missing permission and their like into a `UserError`."""
    try:
        yield
    except OSError as error:
        if error.errno not in _REMEDIES:
            raise
        where = f"{error.filename}: " if error.filename else ""
        raise UserError(f"{where}{error.strerror}. {_REMEDIES[error.errno]}") from error
    except Exception as error:  # `tokenizers` and `safetensors` give the number only in Rust's words.
        found = None if isinstance(error, UserError) else re.search(r"\(os error (\d{1,3})\)", str(error))
        if not found or (number := int(found[1])) not in _REMEDIES:
            raise
        raise UserError(f"{os.strerror(number)}. {_REMEDIES[number]}") from error


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".")[:300] or type(error).__name__


def import_extra(module: str, extra: str, purpose: str, package: str = "") -> ModuleType:
    """Import an optional dependency, or say what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise UserError(
            f"{purpose} needs {package}, which is not installed. Run `pip install {package}`, "
            f"or `pip install '.[{extra}]'` in loftshard's folder."
        ) from error
