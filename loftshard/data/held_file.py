"""A file of the token cache, which is read piece by piece."""

import os
import resource
import weakref
from pathlib import Path

from loftshard.base.errors import UserError

_OPEN: "weakref.WeakSet[HeldFile]" = weakref.WeakSet()


class HeldFile:
    """It stays open, so a run outlives the deletion of its cache.

    But of very many, only so many stay open as a quarter of the limit on open files. It is read with `pread` and not
    mapped: mapped pages would count as the process's memory until it held the whole file.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path.absolute(), None
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if most == resource.RLIM_INFINITY or len(_OPEN) < most // 4:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            _OPEN.add(self)

    def read(self, offset: int, size: int) -> bytes:
        try:
            if self._descriptor is None:
                with self._path.open("rb", buffering=0) as file:
                    raw = os.pread(file.fileno(), size, offset)
            else:
                raw = os.pread(self._descriptor, size, offset)
        except FileNotFoundError:
            raw = b""
        if len(raw) != size:
            raise UserError(
                "The token cache was cut or deleted while in use. Run again, and it will be rebuilt."
            )
        return raw
