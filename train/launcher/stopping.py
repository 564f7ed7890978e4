"""What asks a job to save and stop: a signal, or the closing of the pipe that it prints to."""

import errno
import os
import select
import signal
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from train.launcher.failure import Interrupted

STOPPED = 128 + signal.SIGTERM  # the status of a rank that was asked to stop, and did


def stop_signals() -> list[signal.Signals]:
    """Schedulers warn with SIGTERM, SIGUSR1 or SIGUSR2. Under `nohup`, SIGHUP stays ignored."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, *hangup]


class StopRequest:
    """Until `defer` is called there is nothing to save, and a signal ends the rank at once."""

    def __init__(self) -> None:
        self._received = self._deferred = False
        for number in stop_signals():
            signal.signal(number, self._receive)
        self._pipe = select.poll()
        mode = os.fstat(2).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            self._pipe.register(os.dup(2), select.POLLERR | select.POLLHUP)

    def __call__(self) -> bool:
        return self._received or bool(self._pipe.poll(0))

    def defer(self) -> None:
        self._deferred = True

    def _receive(self, *_: Any) -> None:
        first, self._received = not self._received, True
        if first and not self._deferred:
            raise Interrupted


@contextmanager
def ignoring_lost_output() -> Iterator[None]:
    """A message that cannot be printed, to a closed pipe or terminal or a full disk, must not cost any work."""
    streams = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = map(_LossyStream, streams)
    try:
        yield
    finally:
        sys.stdout, sys.stderr = streams


class _LossyStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, method: Callable[..., Any], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # It is gone for good, and would fail again at exit.
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), self._stream.fileno())
