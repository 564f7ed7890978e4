"""A cache for Triton in which one process compiles a kernel, while the others that need it wait."""

from contextlib import suppress

from filelock import FileLock, Timeout
from triton.runtime.cache import FileCacheManager


class CompileOnce(FileCacheManager):
    """Triton makes one for each compilation. It calls `get_group` first, and `put_group` if that found nothing."""

    def get_group(self, filename):
        self._lock = FileLock(f"{self.cache_dir}.lock")
        with suppress(
            Timeout
        ):  # A compilation that raised holds its lock for as long as its traceback lives.
            self._lock.acquire(timeout=60)
        if group := super().get_group(filename):
            self._lock.release()
        return group

    def put_group(self, filename, group):
        try:
            return super().put_group(filename, group)
        finally:
            self._lock.release()
